"""The adapter of Hugging Face's transformers."""

import sys
from typing import Any

from coexist.adapter import LibraryAdapter


class Pipelines(LibraryAdapter):
    """A pipeline counts its calls, only to give advice on batching. That is no lost write."""

    def fingerprint(self, value: Any) -> object:
        # Its model is watched by itself, as is any that comes with a call.
        return () if isinstance(value, sys.modules[self.name].Pipeline) else None
