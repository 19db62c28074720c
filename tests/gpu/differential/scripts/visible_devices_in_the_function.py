"""CUDA_VISIBLE_DEVICES on a function's first line is honoured, or a warning says that it is not."""

import os, warnings, coexist, torch


def size_of(index):
    os.environ["CUDA_VISIBLE_DEVICES"] = index
    return torch.cuda.mem_get_info()[1] >> 20


with warnings.catch_warnings(record=True) as seen:
    warnings.simplefilter("always")
    sizes = [coexist.task(size_of)(index) for index in "01"]
assert sizes == [8192, 4096] or any("CUDA_VISIBLE_DEVICES" in str(each.message) for each in seen)
