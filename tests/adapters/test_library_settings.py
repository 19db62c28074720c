"""The settings of common libraries in a worker. Each test is a script, since it changes its whole process."""

import textwrap

import pytest

from testkit import support

PRELUDE = """
import sys, warnings
import coexist

warnings.simplefilter("error", coexist.IsolationWarning)
worker = coexist.Worker("numpy")

def same(function, *args):
    "Check the function in a warm worker, twice since the second call may be cached, and return its result."
    expected = function(*args)
    for _ in range(2):
        found = worker.call(function, *args)
        assert found == expected, (found, expected)
    return expected
"""


@pytest.fixture
def check(script, tmp_path):
    return lambda source: script(PRELUDE + textwrap.dedent(source), cwd=tmp_path)


def test_the_standard_library(check):
    check("""
        import contextvars, copy, copyreg, csv, decimal, fractions, gc, locale, os, resource, socket, sqlite3, time

        def switches():
            mask = os.umask(0)
            os.umask(mask)
            return (
                mask, socket.getdefaulttimeout(), sys.get_int_max_str_digits(), gc.isenabled(), gc.get_threshold(),
                time.strftime("%H %Z", time.localtime(0)), locale.setlocale(locale.LC_TIME), csv.field_size_limit(),
                resource.getrlimit(resource.RLIMIT_MSGQUEUE), str(decimal.Decimal(2) / 3), sorted(csv.list_dialects()),
                decimal.getcontext().traps[decimal.FloatOperation],
            )

        before = same(switches)
        os.umask(0o027)
        socket.setdefaulttimeout(500)
        sys.set_int_max_str_digits(0)
        gc.disable()
        gc.set_threshold(5000)
        os.environ["TZ"] = "XYZ-3"
        time.tzset()
        locale.setlocale(locale.LC_TIME, "C.UTF-8")
        csv.field_size_limit(10**7)
        resource.setrlimit(resource.RLIMIT_MSGQUEUE, (7, 7))
        decimal.setcontext(decimal.Context(prec=3, rounding=decimal.ROUND_DOWN, traps=[decimal.FloatOperation]))
        csv.register_dialect("pipes", delimiter="|")
        after = same(switches)
        assert all(old != new for old, new in zip(before, after))
        assert coexist.task(switches)() == after
        socket.setdefaulttimeout(None)
        csv.unregister_dialect("pipes")
        with decimal.localcontext(prec=5):
            same(switches)

        copyreg.pickle(memoryview, lambda view: (bytes, (view.tobytes(),)))
        assert same(lambda: copy.copy(memoryview(b"ab"))) == b"ab"
        sqlite3.register_adapter(fractions.Fraction, float)
        assert same(lambda: sqlite3.connect(":memory:").execute("select ?", [fractions.Fraction(1, 2)]).fetchall())

        phase = contextvars.ContextVar("phase", default="none")
        token = phase.set("train")
        assert same(lambda: phase.get()) == "train"
        assert coexist.launch(lambda: phase.get(), lambda: phase.get(), mode="partition") == ("train", "train")
        phase.reset(token)
        assert same(lambda: phase.get()) == "none"
    """)


def test_numpy_pandas_and_matplotlib(check):
    check("""
        import matplotlib, matplotlib.style, numpy as np, pandas as pd, pytest

        def divide(x):
            return x / 0

        with np.errstate(divide="ignore"):
            assert same(divide, np.ones(1)) == np.inf
        with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
            worker.call(divide, np.ones(1))
        np.set_printoptions(formatter={"float": lambda x: f"<{x:.1f}>"})
        assert same(lambda: str(np.ones(1))) == "[<1.0>]"

        unit = "m"
        pd.options.display.float_format = lambda x: f"{x:.0f}{unit}"
        pd.set_option("display.max_rows", None)
        matplotlib.use("svg")
        matplotlib.style.use("ggplot")
        assert not worker.call(lambda: {"pandas", "matplotlib"} & sys.modules.keys())

        def show():
            import pandas
            return pandas.Series([2.0]).to_string(index=False), pandas.get_option("display.max_rows")

        assert same(show) == ("2m", None)
        unit = "km"
        assert same(show) == ("2km", None)

        @pd.api.extensions.register_series_accessor("twice")
        class Twice:
            def __init__(self, series):
                self.total = 2 * series.sum()

        assert same(lambda: pd.Series([1, 2]).twice.total) == 6

        def style():
            return matplotlib.get_backend(), *map(matplotlib.rcParams.get, ["axes.prop_cycle", "axes.facecolor"])

        assert same(style)[0] == "svg"
        with matplotlib.rc_context({"axes.facecolor": "red"}):
            assert same(style)[2] == "red"
        same(style)
    """)


def test_sklearn_and_joblib(check):
    check("""
        import joblib, sklearn

        def state():
            from sklearn import get_config
            parallel = joblib.Parallel()
            return get_config()["assume_finite"], parallel.n_jobs, type(parallel._backend).__name__

        with sklearn.config_context(assume_finite=True), joblib.parallel_config("threading", n_jobs=3):
            assert same(state) == (True, 3, "ThreadingBackend")
            assert coexist.launch(state, state, mode="partition") == (state(), state())
        assert same(state) == (False, 1, "LokyBackend")
    """)


def test_absl_and_gin(check, tmp_path):
    support.write(tmp_path / "model.py", "from absl import flags\nDEPTH = flags.DEFINE_integer('depth', 1, '')")
    check("""
        import gin, model
        from absl import flags

        FLAGS = flags.FLAGS
        NAMES = flags.DEFINE_list("names", [], "")
        FLAGS(["train", "--names=a,b", "--depth=4"])
        assert same(lambda: (NAMES.value, FLAGS.depth, FLAGS["names"].present)) == (["a", "b"], 4, 1)
        assert same(lambda: __import__("mo" + "del").DEPTH.value) == 4
        FLAGS.depth = 5
        assert same(lambda: FLAGS.flag_values_dict()["depth"]) == 5

        @gin.configurable
        class Optimizer:
            def __init__(self, rate=0.1):
                self.rate = rate

        @gin.configurable
        def train(optimizer=gin.REQUIRED, steps=1):
            return optimizer.rate, steps

        gin.constant("STEPS", 7)
        gin.parse_config([
            "RATE = 0.5", "Optimizer.rate = %RATE", "train.optimizer = @Optimizer()", "train.steps = %STEPS",
            "test/train.steps = None",
        ])
        assert same(train) == (0.5, 7)
        with gin.config_scope("test"):
            assert same(train) == (0.5, None)
        assert same(lambda: gin.query_parameter("test/train.steps")) is None
        gin.clear_config()
        assert same(lambda: Optimizer().rate) == 0.1
    """)


def test_omegaconf_hydra_and_yaml(check):
    check("""
        import dataclasses, hydra, re, yaml
        from hydra.core.config_store import ConfigStore
        from hydra.core.hydra_config import HydraConfig
        from omegaconf import OmegaConf

        def register():
            OmegaConf.register_new_resolver("half", lambda value: value / 2)

        @dataclasses.dataclass
        class Config:
            width: float = "${half:4}"
            job: str = "${hydra:job.name}"

        @hydra.main(config_name="config", version_base=None)
        def main(config):
            assert same(lambda config: (config.width, config.job), config) == (2, "script")
            same(lambda: HydraConfig.get().runtime.output_dir)
            assert same(lambda: hydra.compose("config", ["width=3"]).width) == 3

        register()
        ConfigStore.instance().store("config", Config)
        main()
        with coexist.Worker(setup=register) as other:
            assert other.call(lambda: OmegaConf.create({"x": "${half:1}"}).x) == 0.5

        yaml.SafeLoader.add_constructor("!upper", lambda loader, node: node.value.upper())
        yaml.SafeLoader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"\\d+e-\\d+$"), list("123456789"))
        yaml.add_representer(range, lambda dumper, value: dumper.represent_list(list(value)))
        assert same(lambda: (yaml.safe_load("[!upper a, 1e-3]"), yaml.dump(range(1)))) == (["A", 0.001], "- 0\\n")
    """)


@pytest.mark.slow
def test_mlflow(check):
    check("""
        import os
        os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_ALLOW_FILE_STORE="true")
        import mlflow

        def log():
            mlflow.log_metric("loss", 0.5)
            with mlflow.start_run(nested=True) as child:
                pass
            with mlflow.start_run() as other:
                pass
            return [each.data.tags.get("mlflow.parentRunId") for each in (child, other)]

        def fit():
            from sklearn.dummy import DummyRegressor
            DummyRegressor(strategy="median").fit([[0], [1]], [0, 1])

        mlflow.set_tracking_uri(f"file://{os.getcwd()}/runs")
        mlflow.set_experiment("trials")
        with mlflow.start_run() as run:
            mlflow.sklearn.autolog(log_models=False, log_datasets=False, log_post_training_metrics=False)
            worker.call(fit)
            assert mlflow.get_run(run.info.run_id).data.params["strategy"] == "median"
            assert worker.call(log) == [run.info.run_id, None]
            worker.shutdown()
            found = mlflow.get_run(run.info.run_id)
            assert (found.data.metrics["loss"], found.info.status) == (0.5, "RUNNING")
    """)
