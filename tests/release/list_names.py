"""Prints coexist's public names, their signatures, and the members of what its calls return, as JSON."""

import concurrent.futures
import dataclasses
import importlib.metadata
import inspect
import json
import operator
import pickle

import coexist
import coexist.adapter

ADAPTER_NAMES = "Adapter Exported Grant address_of aligned_copy aligned_empty dtype_named no_such_dtype"
found = {}


def add_signature(name, function):
    """A new parameter with a default changes no key, and nor does a name that no caller can use."""
    parameters = inspect.signature(function).parameters.values()
    required = []
    for index, each in enumerate(parameters):
        default = "" if each.default is each.empty else f" = {each.default!r}"
        if each.kind is each.VAR_POSITIONAL:
            found[f"{name}(*)"] = f"from position {index}"
        elif each.kind is each.VAR_KEYWORD:
            if name not in ("task", "Worker"):  # Their options are tried one by one.
                found[f"{name}(**)"] = "any keyword"
        else:
            key = str(index) if each.kind is each.POSITIONAL_ONLY else each.name
            place = "keyword" if each.kind is each.KEYWORD_ONLY else f"position {index}"
            found[f"{name}({key})"] = place + default
            if not default:
                required.append(key)
    found[f"{name} requires"] = required


def add_class(name, cls):
    for member, value in inspect.getmembers(cls):
        if member.startswith("_"):
            continue
        if inspect.isfunction(value):
            add_signature(f"{name}.{member}", value.__get__(object()))
        else:
            found[f"{name}.{member}"] = "attribute" if inspect.isdatadescriptor(value) else repr(value)


def add_members(name, value, members):
    for member in members.split():
        try:
            item = operator.attrgetter(member)(value)
        except AttributeError:
            continue
        if inspect.ismethod(item):
            add_signature(f"{name}.{member}", item)
        else:
            kinds = (bool, int, float, str, tuple, dict, type(None), object)
            found[f"{name}.{member}"] = next(kind.__name__ for kind in kinds if isinstance(item, kind))


def add_package():
    for name in coexist.__all__:
        value = getattr(coexist, name)
        found[f"coexist.{name}"] = "class" if isinstance(value, type) else "function"
        if isinstance(value, type):
            found[f"{name}.__module__"] = value.__module__
        if isinstance(value, type) and issubclass(value, BaseException):
            found[f"{name} bases"] = [base.__name__ for base in value.__mro__[1:]]
            found[f"{name} pickled"] = repr(pickle.loads(pickle.dumps(value("text"))))
        else:
            add_signature(name, value)
    found["RemoteError.type_name"] = coexist.RemoteError.type_name
    found["Worker is an Executor"] = issubclass(coexist.Worker, concurrent.futures.Executor)


def add_adapter_module():
    module = coexist.adapter
    for name in ADAPTER_NAMES.split():
        value = getattr(module, name)
        add_signature(f"adapter.{name}", value)
        if isinstance(value, type):
            add_class(f"adapter.{name}", value)
    found["adapter.ALIGNMENT"] = module.ALIGNMENT
    found["adapter.DLPACK_DTYPES"] = sorted(module.DLPACK_DTYPES)
    found["adapter.keep_off_gpu"] = module.keep_off_gpu.get()
    found["adapter.TransferError"] = module.TransferError is coexist.TransferError
    add_members("adapter", module, "Array NEWEST_CUDA")
    add_members("adapter.Exported()", module.Exported(object(), 0), "capsule device __dlpack__ __dlpack_device__")
    found["adapter.Grant is a dataclass"] = dataclasses.is_dataclass(module.Grant)
    found["adapter.Grant is hashable"] = module.Grant((1,)) in {module.Grant((1,))}

    minimal = type("Minimal", (module.Adapter,), {"name": "minimal", "modules": ("minimal",)})()
    for name, hook in inspect.getmembers(minimal, inspect.ismethod):
        if not name.startswith("_") and name not in ("optional", "is_at_least"):
            try:
                result = repr(hook(*[None] * len(found[f"adapter.Adapter.{name} requires"])))
            except NotImplementedError:
                result = "raises NotImplementedError"
            found[f"adapter.Adapter.{name} by default"] = result


def add_built_in_adapters():
    for entry in importlib.metadata.distribution("coexist-gpu").entry_points.select(group="coexist.adapters"):
        cls = entry.load()
        found[f"entry point {entry.name}"] = [entry.value, cls.name, list(cls.aliases), list(cls.modules)]


def add_returned_objects():
    task = coexist.task(abs, framework="numpy")
    add_members("task()", task, "__wrapped__ __name__ options options.framework options.timeout options.engine")
    add_members("plan()", coexist.plan(task), "mode reasons warnings placements")
    with coexist.Channel() as channel:
        add_members("Channel()", channel, "put get close capacity __iter__")
    with coexist.Worker("numpy") as worker:
        add_members("Worker()", worker, "call submit create map shutdown pid")
        future = worker.submit(abs, -1)
        found["submit() is a Future"] = isinstance(future, concurrent.futures.Future)
        add_members("submit()", future, "result exception cancel cancelled running done add_done_callback")
        proxy = worker.create(dict, a=1)
        proxy["b"] = 2
        found["create() as a dict"] = [proxy["a"], "b" in proxy, len(proxy), proxy.get("b"), worker.call(list, proxy)]
        found["create() hides attributes"] = [name for name in dir(type(proxy)) if not name.startswith("_")]
    with coexist.pipeline([-1, -2], task) as results:
        found["pipeline() results"] = [len(results), next(results), *results]
        add_members("pipeline()", results, "close stats plan.mode plan.reasons plan.placements")
    stats = results.stats()
    add_members("stats()", stats, "bottleneck.name")
    add_members("stats()[]", stats[1], "name items busy starved blocked waiting host_bytes gpu_bytes detour")
    found["stats()[] as a tuple"] = list(stats[1]._fields[:8])


add_package()
add_adapter_module()
add_built_in_adapters()
add_returned_objects()
print(json.dumps(found))
