"""What a code object names, and its pickle. Both are worked out once."""

import dis
import functools
import linecache
import marshal
import os
import pickle
import re
import weakref
from collections.abc import Iterator
from importlib.util import resolve_name
from types import CodeType

from coexist.ipc.connection import Constant
from coexist.pickling.values import Call

_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")

# By identity, because code objects from different files can compare equal.
_facts: dict[int, "CodeFacts"] = {}


class CodeFacts:
    """About a code object together with those nested in it."""

    def __init__(self, code: CodeType) -> None:
        key, facts = id(code), _facts
        self._code = weakref.ref(code, lambda _: facts.pop(key, None))
        #: The globals that it reads, in order.
        self.globals: dict[str, None] = {}
        #: The globals that it updates with `+=` or the like.
        self.augmented: set[str] = set()
        #: Every name that may be that of an attribute.
        self.names: dict[str, None] = {}
        #: For code that calls `globals` or `eval`: the words in its strings, which may name globals.
        self.words: set[str] | None = None
        #: Whether it deletes a global, or changes a variable of a function around it.
        self.unbinds = False
        self.sets_attributes = False
        self._outer = set(code.co_freevars)
        self._imports: list[str] = []
        self._read(code)

    @functools.cached_property
    def constant(self) -> Constant:
        code = self._code()
        assert code is not None
        # A notebook cell's source is in no file, yet tracebacks, AutoGraph and TorchScript read it.
        source = [] if os.path.isfile(code.co_filename) else linecache.getlines(code.co_filename)
        return Constant(pickle.dumps(Call(_load, marshal.dumps(code), source)))

    def imports(self, package: str | None) -> Iterator[str]:
        """The modules that its import statements may load."""
        for name in self._imports:
            try:
                yield resolve_name(name, package)
            except ImportError:
                continue

    def _read(self, code: CodeType) -> None:
        self.names.update(dict.fromkeys(code.co_names))
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        self.sets_attributes |= any(step.opname == "STORE_ATTR" or step.argval == "setattr" for step in steps)
        for index, step in enumerate(steps):
            changes_outer = step.opname in ("STORE_DEREF", "DELETE_DEREF") and step.argval in self._outer
            self.unbinds |= changes_outer or step.opname == "DELETE_GLOBAL"
            if step.opname in _LOADS and step.argval != "__name__":
                self.globals[step.argval] = None
            elif step.opname == "STORE_GLOBAL" and steps[index - 1].opname == "BINARY_OP":
                if steps[index - 1].argrepr.endswith("="):
                    self.augmented.add(step.argval)
            elif step.opname == "IMPORT_NAME":
                module = "." * steps[index - 2].argval + step.argval
                prefix = module if module.endswith(".") else module + "."
                self._imports += [module, *(prefix + name for name in steps[index - 1].argval or ())]
        if not {"globals", "eval", "exec"}.isdisjoint(step.argval for step in steps if step.opname in _LOADS):
            strings = " ".join(constant for constant in code.co_consts if isinstance(constant, str))
            self.words = (self.words or set()) | set(re.findall(r"\w+", strings))
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                self._read(constant)
            elif isinstance(constant, str) and "getattr" in code.co_names:
                self.names[constant] = None


def facts_of(code: CodeType) -> CodeFacts:
    facts = _facts.get(id(code))
    if facts is None:
        facts = _facts[id(code)] = CodeFacts(code)
    return facts


def _load(data: bytes, source: list[str]) -> CodeType:
    # `marshal` keeps the file name, which cloudpickle replaces.
    code: CodeType = marshal.loads(data)
    if source:
        linecache.cache[code.co_filename] = (sum(map(len, source)), None, source, code.co_filename)
    return code
