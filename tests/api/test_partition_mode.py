"""`mode="partition"`, as far as it needs no GPU."""

import functools
import os
import threading
import time

import keras
import pytest
import tensorflow as tf
import torch

import coexist
from testkit import support


def test_one_process_and_a_thread_each_at_the_same_time(tmp_path):
    def meet(mine, theirs):
        (tmp_path / mine).touch()
        return support.eventually((tmp_path / theirs).exists), os.getpid(), threading.get_ident()

    first, second = coexist.launch(lambda: meet("a", "b"), lambda: meet("b", "a"), mode="partition")
    assert first[:2] == second[:2] and first[0] and first[2] != second[2]


def test_each_function_gets_its_own_kind_of_tensor_and_the_scripts_settings():
    def with_keras(x):
        return isinstance(x, tf.Tensor), keras.layers.Dense(1).compute_dtype

    def with_torch(x):
        return isinstance(x, torch.Tensor), torch.is_grad_enabled()

    keras.config.set_dtype_policy("mixed_float16")
    try:
        with torch.no_grad():
            jobs = functools.partial(with_keras, torch.ones(1)), functools.partial(with_torch, tf.ones(1))
            assert coexist.launch(*jobs, mode="partition") == ((True, "float16"), (True, False))
    finally:
        keras.config.set_dtype_policy("float32")


def test_the_first_failure_ends_the_rest():
    with pytest.raises(ZeroDivisionError):
        coexist.launch(lambda: time.sleep(600), lambda: 1 / 0, mode="partition")


def test_each_function_has_its_own_timeout():
    quick = coexist.task(int, timeout=0.3)
    assert coexist.launch(quick, lambda: time.sleep(0.6), mode="partition") == (0, None)
    with pytest.raises(TimeoutError, match=r"timeout=0\.3"):
        coexist.launch(int, coexist.task(lambda: time.sleep(600), timeout=0.3), mode="partition")


def test_every_setup_runs_once_and_first(config_file):
    config_file('mode = "partition"')

    def setup():
        os.environ["RUNS"] = os.environ.get("RUNS", "") + "x"

    read = coexist.task(lambda: os.environ["RUNS"], setup=setup)
    assert coexist.launch(read, read, lambda: os.environ["RUNS"]) == ("x",) * 3
    assert coexist.launch() == ()


def test_with_no_gpu_partition_only_checks_its_arguments():
    coexist.partition(tensorflow="900GiB", torch="cpu")
    assert not coexist.limits.allocators.grants
    with pytest.raises(coexist.ConfigError, match=r"`torch`: .*no unit"):
        coexist.partition(torch=2)
    with pytest.raises(coexist.ConfigError, match="Did you mean 'torch'"):
        coexist.partition(troch="1GiB")
    with pytest.raises(coexist.BudgetError, match="no allocator"):
        coexist.partition(caffe="1GiB")
