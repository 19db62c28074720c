"""Rich: a console that prints to the standard streams is copied without its locks."""

import sys
from typing import Any

from coexist.adapter import LibraryAdapter

# They belong to one process, and a new console has its own.
_LOCAL_FIELDS = ("_lock", "_record_buffer_lock", "_thread_locals", "_render_hooks", "_live", "_live_stack")


class Rich(LibraryAdapter):
    """Sends a `Console`, which scripts keep in a global. One that records its output is refused, as ever."""

    def reduce(self, value: Any) -> Any:
        if type(value) is not sys.modules[self.name].Console or value.record:
            return NotImplemented
        stream = next((name for name in ("stdout", "stderr") if value.file is getattr(sys, name)), None)
        if stream is None:
            return NotImplemented
        fields = {name: each for name, each in vars(value).items() if name not in _LOCAL_FIELDS}
        return _rebuild, (fields | {"_file": None, "stderr": stream == "stderr"}, value._theme_stack._entries[-1])


def _rebuild(fields: dict[str, Any], styles: dict[str, Any]) -> Any:
    from rich.console import Console
    from rich.theme import Theme

    console = Console(theme=Theme(styles))
    vars(console).update(fields)
    return console
