"""Up to torch 2.9, setting a GPU's memory fraction makes that GPU current and gives it a context."""

import pytest


@pytest.mark.parametrize("chosen", [None, 2])
def test_a_cap_on_four_gpus_leaves_the_current_one_and_no_other_context(simgpu, script, chosen):
    simgpu(4096, 4096, 4096, 4096)
    script(f"""
        import pytest, torch, coexist
        from testkit import gpu_work
        from coexist import driver

        coexist.partition(torch="64MiB")
        if {chosen}:
            torch.cuda.set_device({chosen})
        assert torch.empty(1, device="cuda").device.index == {chosen or 0}
        assert [device for device in range(4) if driver.has_primary_context(device)] == [{chosen or 0}]
        for device in range(4):
            gpu_work.allocate("torch", 32, device)
            with pytest.raises(torch.OutOfMemoryError):
                gpu_work.allocate("torch", 128, device)
    """)


def test_a_worker_on_several_gpus_starts_on_the_first(simgpu, script):
    simgpu(4096, 4096, 4096)
    script("""
        import torch, coexist

        def where():
            return torch.empty(1, device="cuda").device.index, sum(map(coexist.driver.has_primary_context, range(3)))

        assert coexist.task(where, memory="64MiB", device="all")() == (0, 1)
    """)
