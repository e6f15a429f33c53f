"""What users may write to name a run or a logdir."""

import os
import re
from pathlib import Path
from typing import TypeAlias
from urllib.parse import unquote, urlsplit

from stepscope.errors import StorageError
from stepscope.storage.local import LocalStore

Uri: TypeAlias = str | os.PathLike[str]

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")


def open_store(uri: Uri) -> LocalStore:
    """The store for a path or a ``file://`` URI. Nothing is read yet."""
    text = os.fspath(uri)
    if not text:
        raise StorageError("Cannot open an empty path. Name a folder, or '.' for this one.")
    if scheme := _SCHEME.match(text):
        if scheme[1].lower() != "file":
            raise StorageError(f"Cannot open {text}: only local folders are supported.")
        text = re.sub(r"^/(?=[A-Za-z]:)", "", unquote(urlsplit(text).path))
    return LocalStore(Path(text).expanduser())
