"""TensorFlow's functions, modules, tensors and settings in a worker."""

import numpy as np
import pytest
import tensorflow as tf

import coexist
from testkit.isolation import isolation_warnings

SCALE = tf.Variable(2.0)
DATASET = tf.data.Dataset.range(3)


@tf.function(input_signature=[tf.TensorSpec([None])])
def scaled(x):
    if tf.reduce_sum(x) > 0:  # AutoGraph needs the source for this.
        return x * SCALE
    return x


class Accumulator(tf.Module):
    def __init__(self):
        self.total = tf.Variable(0.0)
        self.traces = 0

    @tf.function
    def add(self, x):
        self.traces += 1
        return self.total.assign_add(x)


@pytest.fixture
def worker():
    with coexist.Worker("tensorflow") as started:
        yield started


def test_a_tf_function_that_was_called_is_sent_with_current_values(worker):
    for scale in (2.0, 5.0):
        SCALE.assign(scale)
        assert worker.call(scaled, tf.ones(1)) == worker.call(lambda: scaled([1.0])) == scaled([1.0]).numpy() == scale


def test_a_variable_that_changes_and_a_tensor_on_a_tape_are_named(worker):
    total, x = tf.Variable([1.0]), tf.ones(2)
    with isolation_warnings() as messages:
        worker.call(lambda total, x: total * x, total, x)
        assert not messages
        worker.call(lambda total: total.assign_add([1]) is None, total)
        with tf.GradientTape() as tape:
            tape.watch(x)
            worker.call(lambda x: x * x, x)
    assert len(messages) == 2
    assert "`total`" in messages[0]
    assert "needs a gradient" in messages[1]


def test_a_module_is_sent_after_use_and_is_traced_once_behind_a_proxy(worker):
    local, one = Accumulator(), tf.constant(1.0)
    local.add(one)
    with pytest.warns(UserWarning, match="changed the weights of a Accumulator"):
        assert worker.call(local.add, one) == 2
    assert worker.call(lambda: local).total.numpy() == 1
    remote = worker.create(Accumulator)
    assert [remote.add(one) for _ in range(3)] == [1, 2, 3]
    assert remote.traces == 1


def test_variables_ragged_and_sparse_tensors_arrive_as_themselves(worker):
    variable = tf.Variable([1], trainable=False, name="step")
    ragged, sparse = tf.ragged.constant([[1], [2, 3]]), tf.sparse.from_dense([0, 4])

    def inspect():
        variable.assign_add([1])
        return (
            variable,
            variable.trainable,
            variable.name,
            ragged.to_list(),
            tf.sparse.to_dense(sparse).numpy()[1],
        )

    assert worker.call(inspect) == ([2], False, "step:0", [[1], [2, 3]], 4)
    assert variable.numpy() == 1


def test_a_dataset_is_refused_by_name():
    with pytest.raises(coexist.TransferError, match=r"global DATASET, a .*Dataset\. .*Build it inside the function"):
        coexist.launch(lambda: list(DATASET))


def test_an_error_from_a_session_keeps_its_type(worker):
    def run():
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            session.run(tf.compat.v1.placeholder(tf.float32))

    with pytest.raises(tf.errors.InvalidArgumentError, match="must feed a value"):
        worker.call(run)


def test_seeds_repeat_with_the_script_and_differ_between_workers():
    def run(seed):
        tf.random.set_seed(seed)
        return coexist.launch(*[lambda: float(tf.random.uniform(()))] * 2)

    assert run(1) == run(1)
    assert len({*run(1), *run(None), *run(None)}) == 6


def test_settings_reach_the_worker_and_reading_them_starts_nothing(script):
    script("""
        import keras, pytest, tensorflow as tf, coexist
        from tensorflow.python.eager import context
        from tensorflow.python.framework import config

        def state():
            return (
                tf.config.threading.get_intra_op_parallelism_threads(),
                tf.config.threading.get_inter_op_parallelism_threads(),
                config.is_op_determinism_enabled(), tf.config.experimental.tensor_float_32_execution_enabled(),
                tf.config.functions_run_eagerly(), tf.get_logger().level, keras.config.floatx(),
                keras.layers.Dense(1).dtype_policy.name, keras.config.image_data_format(),
                tf.config.get_soft_device_placement(), tf.config.optimizer.get_jit(),
                tf.constant([1.0]).astype("int32").dtype.name,
            )

        coexist.launch(tf.executing_eagerly)
        assert context.context()._physical_devices is None

        tf.config.threading.set_intra_op_parallelism_threads(3)
        tf.config.threading.set_inter_op_parallelism_threads(5)
        tf.config.experimental.enable_op_determinism()
        tf.config.experimental.enable_tensor_float_32_execution(False)
        tf.config.run_functions_eagerly(True)
        tf.config.set_soft_device_placement(False)
        tf.config.optimizer.set_jit("autoclustering")
        tf.experimental.numpy.experimental_enable_numpy_behavior()
        tf.get_logger().setLevel("ERROR")
        keras.utils.set_random_seed(1)
        keras.config.set_floatx("float64")
        keras.config.set_image_data_format("channels_first")
        keras.mixed_precision.set_global_policy("mixed_float16")

        [there] = coexist.launch(state)
        assert there == state(), (there, state())
    """)


def test_graph_mode_scripts_work(script):
    script("""
        import numpy as np, tensorflow.compat.v1 as tf, coexist
        tf.disable_eager_execution()

        def run():
            x = tf.placeholder(tf.float32)
            with tf.Session() as session:
                return session.run(x * 2, {x: 21})

        assert coexist.launch(run) == (42,)
    """)


def test_a_variable_made_from_an_argument_is_never_overwritten(worker):
    variable = worker.create(tf.Variable, tf.ones(100_000))
    for _ in range(3):
        worker.call(tf.size, tf.zeros(100_000))
    assert np.all(variable.numpy() == 1)


def test_a_summary_for_the_scripts_writer_gets_a_warning(worker, tmp_path):
    def write():
        return bool(tf.summary.scalar("loss", 0.5, step=1))

    def write_in_a_graph():
        return bool(tf.function(lambda: tf.summary.scalar("loss", 0.5), autograph=False)())

    def write_to_its_own():
        with tf.summary.create_file_writer(str(tmp_path)).as_default():
            return write()

    with tf.summary.create_file_writer(str(tmp_path)).as_default(step=1):
        with isolation_warnings() as found:
            assert worker.call(lambda: int(tf.constant(1))) == 1
            assert worker.call(write_to_its_own)
            with tf.summary.record_if(False):
                assert not worker.call(write)
        assert not found
        for function in (write, write_in_a_graph):
            with pytest.warns(coexist.IsolationWarning, match="Create a writer inside the function"):
                assert not worker.call(function)
    with isolation_warnings() as found:
        assert not worker.call(lambda: write())
    assert not found
