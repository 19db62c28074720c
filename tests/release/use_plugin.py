"""Uses the third-party adapter in each way that a script can, and prints what happened as JSON."""

import json
import os
import sys
import warnings

import numpy as np

import coexist

found = {}
warnings.simplefilter("error")


def error_of(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except coexist.Error as error:
        return type(error).__name__


def state():
    import plugflow

    variables = [os.environ.get(name) for name in ("CAP_FROM_ADAPTER", "FROM_ADAPTER")]
    return [plugflow.grant, plugflow.settings, plugflow.seed, variables]


def make_values():
    import plugflow

    return plugflow.Tensor([1, 2]), plugflow.Shape(2, 3)


def fill():
    import plugflow

    raise plugflow.Full


def use_library():
    import colorsys

    return colorsys


def describe_plan(plan):
    [placement] = plan.placements
    [gpu] = placement.gpus
    return {
        "mode": plan.mode,
        "request.name": placement.request.name,
        "request.budgets": list(placement.request.budgets),
        "caps": dict(placement.caps),
        "reserved": placement.reserved,
        "slabs": placement.slabs,
        "guard": placement.guard,
        "gpu": [gpu.index, gpu.uuid, gpu.name, gpu.total, gpu.free, gpu.exclusive],
    }


found["plan"] = describe_plan(coexist.plan(coexist.task(use_library, memory="1GiB")))
found["own context"] = error_of(coexist.plan, coexist.task(int, framework=("plugflow", "plugsolo")))

with coexist.Worker("pf", memory="1GiB", allow_growth=True) as worker:
    found["budget"] = worker.call(state)
    tensor, shape = worker.call(make_values)
    found["values without the framework"] = [type(tensor).__name__, tensor.tolist(), shape, "plugflow" in sys.modules]
    found["out of memory"] = error_of(worker.call, fill)

with coexist.Worker("json") as worker:
    found["guest"] = worker.call(state)[0]

import plugflow  # noqa: E402

plugflow.settings["precision"] = "double"
plugflow.seed = 7


def layer():
    return sorted(plugflow.registered)


def train(model):
    model.weight += 1
    return model


plugflow.register(layer, "layer")
channel = coexist.Channel()
with (
    coexist.Worker("plugflow", memory="1GiB") as writer,
    coexist.Worker("plugflow", memory="1GiB", env={"PLUGFLOW_PRECISION": "half"}) as reader,
):
    found["settings and seed"] = writer.call(state)
    found["env wins over a setting"] = reader.call(state)[1]
    found["registration"] = writer.call(layer)
    found["model"] = writer.call(train, plugflow.Model(1)).weight
    found["tensor"] = writer.call(
        lambda tensor: (type(tensor).__name__, tensor.values.tolist()), plugflow.Tensor([3, 4])
    )
    found["tensor in a model"] = type(writer.call(lambda: plugflow.Model(plugflow.Tensor([1]))).weight).__name__

    def receive():
        tensor = channel.get()
        return [tensor.address is not None, tensor.values[-3:].tolist()]

    received = reader.submit(receive)
    writer.call(lambda: channel.put(plugflow.upload(np.arange(100_000))))
    found["channel on the GPU"] = received.result()

found["immutable"] = not coexist.convert(plugflow.Tensor([5]), "numpy").flags.writeable
found["convert"] = coexist.convert(np.arange(2), "pf").values.tolist()
found["no such dtype"] = error_of(coexist.convert, np.zeros(1, "complex64"), "pf")

plugflow.register(None, "late")
found["partition too late"] = error_of(coexist.partition, plugflow="1GiB")
del plugflow.registered["late"]
found["partition"] = [coexist.partition(pf="cpu"), plugflow.grant, plugflow.is_gpu_hidden]
print(json.dumps(found))
