"""The adapter for `mimetypes.add_type`."""

import sys
from collections.abc import Mapping
from typing import Any

from coexist.adapter import LibraryAdapter


class MimeTypes(LibraryAdapter):
    """Sends the table of types, once the script has had the module build it."""

    def settings_key(self) -> object:
        database = sys.modules["mimetypes"]._db
        # Comparing the whole table would slow each call. This misses only a known extension that gets a known type.
        return database and (len(database.types_map[True]), len(database.types_map_inv[True]))

    def read_settings(self) -> dict[str, Any]:
        mimetypes = sys.modules["mimetypes"]
        return {"types": dict(mimetypes.types_map)} if mimetypes.inited else {}

    def apply_settings(self, changed: Mapping[str, Any]) -> None:
        for extension, kind in (changed.get("types") or {}).items():
            sys.modules["mimetypes"].add_type(kind, extension)
