"""A refusal names the fix that works."""

import pytest

import coexist
import toyflow
from testkit.support import MiB


def test_a_cell_that_runs_again_is_told_to_shut_its_earlier_worker_down(simgpu):
    simgpu()
    with coexist.Worker("toyflow", memory="5GiB") as earlier:
        with pytest.raises(coexist.BudgetError, match=r"cell runs again, call its `shutdown\(\)` first"):
            coexist.Worker("toyflow", memory="5GiB")
        with pytest.raises(coexist.OutOfMemory, match=r"`shutdown\(\)` first"):
            coexist.task(toyflow.allocate)(5000 * MiB)
        with pytest.raises(coexist.OutOfMemory) as caught:
            coexist.task(toyflow.allocate, memory="64MiB")(128 * MiB)
        assert "shutdown" not in str(caught.value)
        earlier.shutdown()
        coexist.Worker("toyflow", memory="5GiB").shutdown()
