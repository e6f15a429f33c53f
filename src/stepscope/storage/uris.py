"""What users may write to name a run or a logdir."""

import os
import re
from pathlib import Path
from typing import TypeAlias
from urllib.parse import unquote

from stepscope.errors import StorageError
from stepscope.storage import sagemaker
from stepscope.storage.cache import CachedStore
from stepscope.storage.local import LocalStore
from stepscope.storage.store import Store

Uri: TypeAlias = str | os.PathLike[str]

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.:-]+)://")
_BUCKET_AS_PATH = re.compile(r"^(s3a?|gs|gcs|az|abfss?|oci|sagemaker):/(?!/)")


def as_text(uri: Uri) -> str:
    """With the slash put back that pathlib takes out of ``s3://``."""
    return _BUCKET_AS_PATH.sub(r"\1://", os.fspath(uri))


def open_store(uri: Uri) -> Store:
    """The store for a path, any fsspec URI or ``sagemaker://JOB``. No file is read yet."""
    text = as_text(uri)
    if not text:
        raise StorageError("Cannot open an empty path. Name a folder, or '.' for this one.")
    if scheme := _SCHEME.match(text):
        rest = text[scheme.end() :]
        if scheme[1].lower() == "sagemaker":
            return open_store(sagemaker.resolve(rest))
        if scheme[1].lower() != "file":
            from stepscope.storage.drivers import connect  # a local run never loads fsspec

            return connect(f"{scheme[1].lower()}://{rest.rstrip('/')}")
        text = re.sub(r"^localhost(?=/)|^/(?=[A-Za-z]:)", "", unquote(rest))
    return LocalStore(Path(text).expanduser())


def open_parent(uri: Uri) -> tuple[Store, str]:
    """The store that holds one file, and the file's name in it."""
    store = open_store(uri)
    if isinstance(store, LocalStore):
        return LocalStore(Path(store.uri).parent), Path(store.uri).name
    scheme, _, path = store.uri.partition("://")
    folder, _, name = path.rpartition("/")
    return open_store(f"{scheme}://{folder}"), name


def is_remote(uri: Uri) -> bool:
    """Whether it names something other than a folder. No driver is needed to tell."""
    scheme = _SCHEME.match(as_text(uri))
    return scheme is not None and scheme[1].lower() != "file"


def open_for_reading(uri: Uri) -> Store:
    store = open_store(uri)
    return store if isinstance(store, LocalStore) else CachedStore(store)
