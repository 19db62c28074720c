"""A sweep's usual handler catches an oversized trial."""

import coexist, torch


@coexist.task(memory="1GiB")
def trial():
    torch.empty(2 << 30, dtype=torch.uint8, device="cuda")


try:
    trial()
except torch.OutOfMemoryError as error:
    assert isinstance(error, coexist.OutOfMemory)
else:
    raise AssertionError("it fitted")
