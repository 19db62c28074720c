"""tqdm: a bar stays where it is drawn."""

from typing import Any

from coexist.adapter import LibraryAdapter


class Tqdm(LibraryAdapter):
    """Keeps a progress bar in the caller, so that any number of workers can advance it."""

    def stays_in_caller(self, value: Any) -> bool:
        from tqdm import tqdm

        return isinstance(value, tqdm) and hasattr(value, "fp")  # One that was never enabled has no file.
