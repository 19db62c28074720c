"""An enum of NumPy scalars and a record array arrive exactly, or are refused."""

import enum, coexist, numpy as np


class Gain(np.float32, enum.Enum):
    HIGH = 1.5


records = np.arange(3.0).view(np.recarray)
for function in (lambda: float(Gain.HIGH + 1), lambda: records.tolist()):
    try:
        assert coexist.task(function)() == function()
    except coexist.TransferError:
        pass
