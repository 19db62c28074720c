"""The planner is a pure function, so these need no process and no GPU."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import coexist
from coexist.broker import planner, requests
from coexist.broker.claims import GpuClaim
from coexist.broker.devices import Gpu, Inventory
from coexist.broker.nvml import GpuProcess
from coexist.config import Config
from coexist.config.options import Options
from testkit.support import MiB


def make_gpu(index, total, used=0, **more):
    processes = (GpuProcess(1, used * MiB, "other"),) if used else ()
    return Gpu(index, f"GPU-{index}", "Card", total * MiB, (total - used) * MiB, holders=processes, **more)


def request(framework="torch", name="f", config=None, **options):
    parsed = Options.parse({"framework": framework, **options})
    return requests.make(name, parsed.framework or (), parsed, config or Config())


def plan(wanted, *gpus, mode="auto"):
    return planner.plan(wanted, Inventory(gpus), [], Config(), mode)


def gpu_indices(made):
    return [[gpu.index for gpu in placement.gpus] for placement in made.placements]


def test_the_three_kinds_of_budget():
    wanted = [request(memory="1001MiB"), request(memory="25%"), request("tf", per_process_gpu_memory_fraction=0.1)]
    placements = plan(wanted, make_gpu(0, 8192)).placements
    assert [cap // MiB for each in placements for [cap] in each.caps.values()] == [1000, 1472, 818]
    assert [each.reserved[0] // MiB for each in placements] == [1512, 1984, 1330]


def test_two_halves_fit_on_a_gpu_that_is_nearly_idle():
    assert gpu_indices(plan([request(memory="50%")] * 2, make_gpu(0, 8191, used=5))) == [[0], [0]]


def test_a_launch_stays_together_when_it_fits_and_spreads_when_not():
    gpus = make_gpu(0, 4096), make_gpu(1, 8192), make_gpu(2, 16384)
    assert gpu_indices(plan([request(memory="2GiB")] * 2, *gpus)) == [[1], [1]]
    assert gpu_indices(plan([request(memory="2GiB"), request(memory="15GiB")], *gpus)) == [[0], [2]]
    assert gpu_indices(plan([request(memory="2GiB"), request()], *gpus)) == [[2], [2]]
    assert gpu_indices(plan([request(), request(device=0), request("numpy"), request(device="cpu")], *gpus)) == [
        [0],
        [0],
        [],
        [],
    ]


def test_what_can_never_fit_is_refused_with_the_sum():
    with pytest.raises(coexist.BudgetError) as caught:
        plan([request(name="a", memory="4GiB"), request(name="b", memory="3GiB")], make_gpu(0, 8192, used=4000))
    assert str(caught.value).startswith(
        "This can never fit. 4,096 MiB for a + 3,072 MiB for b + 2 x 512 MiB of context = 8,192 MiB, "
        "but GPU 0 (Card) offers 7,936 MiB of its 8,192 MiB"
    )
    with pytest.raises(coexist.BudgetError, match="no more than the 512 MiB that its context takes"):
        plan([request(memory="5%")], make_gpu(0, 8192))


def test_a_refusal_gives_the_cause_then_each_holder_once_then_the_fix():
    processes = (GpuProcess(10, 4300 * MiB, "python"), GpuProcess(20, 2300 * MiB, "other"))
    gpu = Gpu(0, "GPU-0", "Card", 8192 * MiB, 1592 * MiB, holders=processes)
    claims = [GpuClaim("encoder", "GPU-0", 4608 * MiB, pid=10), GpuClaim("late", "GPU-0", 600 * MiB, is_waiting=True)]
    with pytest.raises(coexist.BudgetError) as caught:
        planner.plan([request(name="train", memory="2GiB")], Inventory((gpu,)), claims, Config(), "auto")
    assert str(caught.value).splitlines() == [
        "This does not fit now. 2,048 MiB for train + 1 x 512 MiB of context = 2,560 MiB, "
        "but GPU 0 (Card) offers 556 MiB of its 8,192 MiB (`reserve` is 256 MiB).",
        "GPU 0 (Card) has 1,592 MiB free of 8,192 MiB:",
        "- encoder has reserved 4,608 MiB, and its process (pid 10) uses 4,300 MiB",
        "- late is ahead in the queue for 600 MiB",
        "- other (pid 20) uses 2,300 MiB",
        "Lower `memory`, or choose another `device`.",
    ]


def test_sharing_a_process_saves_a_context():
    wanted = [request(memory="4GiB"), request("tf", memory="3GiB")]
    [shared] = plan(wanted, make_gpu(0, 8192), mode="partition").placements
    assert shared.reserved == (7680 * MiB,)


def test_only_an_exclusive_gpu_makes_auto_partition():
    wanted, exclusive = [request(), request("tf"), request(None)], make_gpu(0, 8192, exclusive=True)
    assert plan(wanted, make_gpu(0, 8192)).mode == plan(wanted[1:], exclusive).mode == "isolate"
    assert plan(wanted, exclusive).mode == "partition"
    assert gpu_indices(plan(wanted[:2], exclusive, make_gpu(1, 8192, exclusive=True))) == [[0], [1]]
    with pytest.raises(coexist.BudgetError, match=r"(?s)exclusive-process.*other \(pid 1\)"):
        plan(wanted, make_gpu(0, 8192, used=300, exclusive=True))
    with pytest.raises(coexist.BudgetError, match="Nor can they share a process"):
        plan([request("tf"), request("caffe")], exclusive)


@pytest.mark.parametrize(
    "other, message",
    [
        ({"framework": "pycuda"}, "context of its own"),
        ({"framework": "sqlite3"}, "context of its own"),
        ({"python": "/bin/sh"}, "differ in `python`"),
        ({"env": {"A": "1"}}, "differ in `env`"),
        ({"device": "cpu"}, "differ in `device`"),
        ({"framework": None, "memory": "1GiB"}, "must name its framework"),
    ],
)
def test_what_cannot_share_a_process(other, message):
    with pytest.raises(coexist.ConfigError, match=message):
        plan([request("tf"), request(**other)], mode="partition")


@pytest.mark.parametrize(
    "options, message",
    [
        ({"framework": ("tf", "caffe")}, "context of its own"),
        ({"framework": "numpy", "memory": "1GiB"}, "gets no GPU"),
        ({"allow_growth": True}, "means nothing to torch"),
        ({"memory": {"cupy": "1GiB"}}, "not among the frameworks"),
        ({"device": -1}, "not a GPU's index"),
        ({"env": {"CUDA_VISIBLE_DEVICES": "1"}}, "Choose the GPU with `device`"),
        (
            {
                "framework": ("tf", "jax"),
                "config": Config(tables={"jax": Options(device=(0,)), "tensorflow": Options(device=(1,))}),
            },
            "different values of `device`",
        ),
    ],
)
def test_options_that_contradict_each_other(options, message):
    with pytest.raises(coexist.ConfigError, match=message):
        request(**options)


def test_with_no_gpu_budgets_are_ignored():
    made = plan([request(memory="900GiB", device=7)])
    assert gpu_indices(made) == [[]] and "budgets are ignored" in str(made)


@given(
    st.lists(st.tuples(st.integers(2000, 30_000), st.integers(0, 2000)), min_size=1, max_size=3),
    st.lists(st.none() | st.integers(MiB, 9000 * MiB) | st.floats(0.01, 1), min_size=1, max_size=5),
    st.sampled_from(["isolate", "partition"]),
)
def test_a_plan_never_promises_more_than_is_free(sizes, budgets, mode):
    gpus = [make_gpu(index, *size) for index, size in enumerate(sizes)]
    try:
        made = plan([request(memory=budget) for budget in budgets], *gpus, mode=mode)
    except coexist.BudgetError as error:
        assert any(budgets) and "MiB" in str(error)
        return
    for gpu in gpus:
        here = [placement for placement in made.placements if placement.gpus == (gpu,)]
        caps = [cap for placement in here for [cap] in placement.caps.values()]
        assert sum(placement.reserved[0] for placement in here) <= min(gpu.free, gpu.total - 256 * MiB)
        assert all(cap > 0 and cap % (2 * MiB) == 0 for cap in caps) and sum(caps) <= gpu.free
