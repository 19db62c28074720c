"""Workers in other virtual environments."""

import importlib.util
import json
import multiprocessing
import os
import re
import subprocess
import sys
import sysconfig
import zipfile

import ml_dtypes
import numpy as np
import pytest

import coexist
from testkit import environments, support


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    return environments.make(tmp_path_factory.mktemp("bare"), "numpy")


def importable(*names):
    return [name for name in names if importlib.util.find_spec(name)]


def test_tensorflow_and_torch_run_from_an_environment_each_for_a_caller_with_neither(apart, config_file):
    config_file("\n".join(f'[{name}]\npython = "{apart[name]}"' for name in ("tensorflow", "torch")))
    for name, python in apart.items():
        look = "import importlib.util as u; print(*(n for n in ('tensorflow', 'torch') if u.find_spec(n)))"
        assert subprocess.check_output([python, "-c", look], text=True).split() == [name][: name != "caller"]
    done = subprocess.run([apart["caller"], support.ROOT / "examples/environments.py"], capture_output=True, text=True)
    assert re.findall(r"from (.*)", done.stdout) == [str(apart[name].parents[1]) for name in ("tensorflow", "torch")]
    assert "Means: 49999.5 149999.5 249999.5" in done.stdout, done.stderr


def test_a_torch_environment_needs_no_ml_dtypes_of_its_own(apart):
    def halves():
        import torch

        return torch.full((2,), 0.5, dtype=torch.bfloat16)

    result = coexist.task(halves, python=apart["torch"])()
    assert result.dtype == ml_dtypes.bfloat16 and result.tolist() == [0.5, 0.5]


def test_it_sees_the_scripts_folders_and_none_of_the_callers_libraries(bare, user_module, monkeypatch):
    ours = [sysconfig.get_path("purelib"), sysconfig.get_path("stdlib")]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(ours))
    monkeypatch.setenv("PYTHONHOME", sys.base_prefix)
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{ours[0]}/nvidia/cudnn/lib:/opt/cuda/lib")
    mine = user_module("mine", "def twice(x): return 2 * x")
    with coexist.Worker("numpy", python=bare.parents[1]) as worker:
        assert worker.call(mine.twice, 2) == 4
        assert worker.call(importable, "pytest", "torch", "rich", "numpy", "mine") == ["numpy", "mine"]
        assert worker.call(lambda: np.__file__).startswith(str(bare.parents[1]))
        assert ours[0] not in worker.call(lambda: sys.path)
        variables = worker.call(lambda: dict(os.environ))
        with pytest.raises(coexist.TransferError, match=f"No module named 'pytest'\nInstall that for {bare}"):
            worker.call(lambda: pytest.__name__)
    assert not {"PYTHONPATH", "PYTHONHOME"} & variables.keys() and variables["LD_LIBRARY_PATH"] == "/opt/cuda/lib"
    assert variables["PATH"].startswith(str(bare.parent)) and variables["VIRTUAL_ENV"] == str(bare.parents[1])


def test_a_library_with_no_adapter_need_only_be_there(tmp_path):
    environments.make(tmp_path / "env", "numpy")
    (environments.packages(tmp_path / "env") / "only_there.py").write_text("")
    there = coexist.task(
        lambda: sys.modules["only_there"] and sys.prefix, framework="only_there", python=tmp_path / "env"
    )
    assert there() == str(tmp_path / "env")


def test_a_conda_environment_has_shared_memory_and_no_user_site(tmp_path, monkeypatch):
    python = environments.make(tmp_path / "conda", "numpy")
    (tmp_path / "conda/conda-meta").mkdir()
    # As conda-forge's Python is built.
    support.write(environments.packages(tmp_path / "conda") / "old.pth", "import os; vars(os).pop('memfd_create', 0)")
    monkeypatch.setenv("MPLBACKEND", "module://matplotlib_inline.backend_inline")

    def as_a_caller():
        return next(coexist.pipeline([100_000], np.ones)), dict(os.environ), hasattr(os, "memfd_create")

    array, variables, has_memfd = coexist.task(as_a_caller, python=python)()
    assert array.sum() == 100_000 and not has_memfd and variables["CONDA_PREFIX"] == str(tmp_path / "conda")
    assert (variables["PYTHONNOUSERSITE"], variables["MPLBACKEND"]) == ("1", "agg")


def test_editable_installs_are_importable_but_hide_none_of_its_own_packages(tmp_path):
    caller, other = (
        environments.make(tmp_path / "caller", "coexist-gpu"),
        environments.make(tmp_path / "other", "numpy"),
    )
    ours, theirs = map(environments.packages, (tmp_path / "caller", tmp_path / "other"))
    support.write(tmp_path / "src/both.py", "WHOSE = 'the checkout'")
    support.write(theirs / "both.py", "WHOSE = 'its own'")
    support.write(ours / "by_folder.pth", str(tmp_path / "src"))
    support.write(tmp_path / "flat/project/__init__.py", "def whose():\n import both\n return both.WHOSE")
    support.write(tmp_path / "flat/pyproject.toml", 'project = {name = "project", version = "1"}')
    subprocess.run([sys.executable, "-m", "pip", "--python", caller, "install", "-qe", tmp_path / "flat"], check=True)
    use = f"import coexist, project; print(project.whose(), coexist.task(project.whose, python='{other}')(), sep=', ')"
    assert subprocess.check_output([caller, "-c", use], cwd="/", text=True) == "the checkout, its own\n"


def test_a_framework_that_only_an_unimported_module_shows_gets_its_environment(tmp_path, config_file, monkeypatch):
    python = environments.make(tmp_path / "toy", "numpy")
    config_file(f'[toyflow]\npython = "{python}"')
    support.write(tmp_path / "models/__init__.py", "")
    support.write(tmp_path / "models/net.py", "import os.path\nfrom . import layers")
    support.write(tmp_path / "models/layers.py", "from . import net\nfrom toyflow import Tensor")
    monkeypatch.syspath_prepend(tmp_path)

    def build():
        from models import net

        return net and sys.prefix

    assert coexist.launch(build) == (str(tmp_path / "toy"),) and "models" not in sys.modules


def test_that_workers_own_children_can_import_coexist_and_its_adapters(bare):
    def square(x):
        import toyflow

        return toyflow.Tensor(x * x)

    def nest():
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            spawned = pool.apply(abs, [-2])
        return coexist.task(square)(spawned), coexist.task(lambda: sys.prefix)()

    assert coexist.task(nest, framework="numpy", python=bare)() == (4, str(bare.parents[1]))


def test_values_cross_between_numpy_1_and_2(tmp_path):
    python = environments.make(tmp_path / "old")
    subprocess.run([sys.executable, "-m", "pip", "--python", python, "install", "-q", "numpy==1.26.4"], check=True)
    values = [
        *(np.arange(n).astype(dtype) for n in (3, 100_000) for dtype in ("?", "i8", "f8", ">f4", "U3", "M8[s]", "O")),
        *(np.float32(0.1), np.True_, np.datetime64("2020-02-29"), np.str_("a"), np.longdouble(1) / 3),
        np.ones(2, [("a", "i2"), ("b", "f8")]),
        np.ones(2, [("a", "i2")])[0],
        np.rec.fromarrays([[1, 2], [0.5, 1]]),
        np.ma.masked_equal([1, 2], 2),
        np.arange(6).reshape(2, 3).T,
    ]
    shared, rng, legacy = coexist.empty(3, "i4"), np.random.default_rng(1), np.random.RandomState(1)
    with coexist.Worker("numpy", python=python) as worker:
        assert worker.call(lambda: np.__version__) == "1.26.4" and np.__version__ >= "2"
        for value in values:
            assert worker.call(lambda x: (x.dtype.str, x.tolist()), value) == (value.dtype.str, value.tolist())
            for back in (worker.call(lambda x: x, value), worker.call(lambda x: x, [value])[0]):
                assert (type(back), back.dtype, back.tolist()) == (type(value), value.dtype, value.tolist())
        assert worker.call(lambda f, g, kind: g(f(np.ones(2, kind), 1)), np.add, np.sum, np.float32) == 4
        assert worker.call(lambda: (np.add, np.dtype("f4"), np.bool_)) == (np.add, np.dtype("f4"), np.bool_)
        assert worker.call(lambda kind: np.ones(1, kind).dtype, np.bool_) == np.bool_
        assert worker.call(lambda: (rng.random(), rng.spawn(1)[0].random())) == (rng.random(), rng.spawn(1)[0].random())
        assert worker.call(lambda: (legacy.randn(), legacy)[1]).randn() == legacy.randn(2)[1]
        assert worker.call(lambda given: np.linalg.svd(given.U), np.linalg.svd(np.eye(2))).S.tolist() == [1, 1]
        with pytest.raises(coexist.TransferError, match="No module named 'ml_dtypes'"):
            worker.call(len, np.ones(1, ml_dtypes.bfloat16))
        worker.call(lambda: shared.fill(7))
    assert shared.tolist() == [7, 7, 7]


def test_what_is_missing_is_reported_before_any_function_runs(bare, tmp_path):
    def needs_torch():
        import torch

        return torch

    with pytest.raises(coexist.ConfigError, match="cannot import torch"):
        coexist.launch((tmp_path / "ran").touch, coexist.task(needs_torch, python=bare))
    assert not (tmp_path / "ran").exists()

    python = environments.make(tmp_path / "empty")
    with pytest.raises(coexist.ConfigError, match="cannot import numpy"):
        coexist.Worker("numpy", python=python)
    support.write(environments.packages(tmp_path / "empty") / "numpy.py", "__version__ = '1.26.0'")
    with pytest.raises(coexist.ConfigError, match=r"has NumPy 1\.26\.0"):
        coexist.Worker("numpy", python=python)
    support.write(environments.packages(tmp_path / "empty") / "older.pth", "import sys; sys.version_info = (3, 9, 0)")
    with pytest.raises(coexist.ConfigError, match=r"is Python 3\.9, and this is"):
        coexist.Worker("numpy", python=python)
    with pytest.raises(coexist.ConfigError, match="does not run as a Python"):
        coexist.Worker("numpy", python="/bin/true")


def wheel(folder, source):
    folder.mkdir()
    path = folder / "toyflow-1.0-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("toyflow.py", source)
        archive.writestr("toyflow-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: toyflow\nVersion: 1.0\n")
        archive.writestr(
            "toyflow-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        archive.writestr("toyflow-1.0.dist-info/RECORD", "")
    return path


@pytest.mark.slow
def test_env_add_builds_checks_and_records(tmp_path):
    # The adapter without its framework, as a user has it.
    for name in ("toyflow_adapter.py", "toyflow_adapters-1.0.dist-info"):
        (tmp_path / name).symlink_to(support.TESTS / "toyflow" / name)
    variables = {"XDG_CONFIG_HOME": tmp_path / "config", "XDG_DATA_HOME": tmp_path / "my data", "PYTHONPATH": tmp_path}

    def run(*arguments, code=0):
        command = [sys.executable, *arguments]
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, cwd=tmp_path)
        assert done.returncode == code, done.stdout + done.stderr
        return done

    add, before = ("-mcoexist", "env", "add", "toyflow"), "# Mine.\nwait = 5\n\n[ToyFlow]  # Small.\ntimeout = 60\n"
    file = support.write(tmp_path / "config/coexist/config.toml", before)
    folder = tmp_path / f"my data/coexist/envs/toyflow-py3.{sys.version_info[1]}"
    assert "Name them after it" in run(*add, code=1).stderr
    assert "has files in it" in run(*add, "x", "--path", tmp_path, code=1).stderr and file.exists()
    assert "pip could not install" in run(*add, "./missing.whl", code=1).stderr and not folder.exists()
    broken = run(*add, wheel(tmp_path / "broken", "raise ImportError('no libtoy')"), code=1).stderr
    assert "no libtoy" in broken and "not recorded" in broken and file.read_text() == before

    (environments.packages(folder) / "toyflow.py").write_text((support.TESTS / "toyflow/toyflow.py").read_text())
    done = run(*add, "toyflow", "--json")
    assert re.findall(r"\[(\d)/4\]", done.stderr) == list("1234")
    assert json.loads(done.stdout)["python"] == str(folder / "bin/python")
    assert file.read_text() == before.replace("Small.\n", f'Small.\npython = "{folder}/bin/python"\n')
    use = "import coexist, sys\ndef f():\n import toyflow\n return sys.prefix\nprint(*coexist.launch(f))"
    assert run("-c", use).stdout == f"{folder}\n"

    # One that was built elsewhere is added to, and not replaced by a new one in the usual place.
    moved = folder.rename(tmp_path / "moved")
    assert f"in place of {folder}" in run(*add, "toyflow", "--path", moved).stderr
    assert f"Using the environment in {moved}" in run(*add[:-1], "toyflow==1.0").stderr and not folder.exists()


def test_env_add_cleans_up_when_it_is_terminated(tmp_path):
    (tmp_path / "mine").mkdir()
    command = [sys.executable, "-mcoexist", "env", "add", "six", "six", "--path", tmp_path / "mine"]
    with subprocess.Popen(command, env=os.environ | {"XDG_CONFIG_HOME": tmp_path}) as adding:
        assert support.eventually((tmp_path / "mine/built-by-coexist").exists, 60)
        adding.terminate()
    assert adding.returncode == 143 and os.listdir(tmp_path) == ["mine"] and not os.listdir(tmp_path / "mine")
    assert "cannot be written" in support.python(*command[1:], check=False).stderr


@pytest.mark.parametrize(
    "framework, cuda, requirement",
    [
        ("tensorflow", 13, "tensorflow[and-cuda]"),
        ("torch", 13, "torch"),
        ("torch", 12, "torch<2.11"),
        ("cupy", 12, "cupy-cuda12x[ctk]"),
        ("jax", 13, "jax[cuda13]"),
    ],
)
def test_each_framework_names_its_gpu_build(framework, cuda, requirement):
    assert coexist.registry.adapter_for(framework).requirements(cuda) == (requirement,)
