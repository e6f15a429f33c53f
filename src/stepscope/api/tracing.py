"""``stepscope.read_trace`` and ``stepscope.read_traces``."""

from stepscope.errors import FormatError, NotFoundError, StorageError
from stepscope.read.traces import Trace, TraceContents, Traces, find_traces, traces_in
from stepscope.storage.local import LocalStore
from stepscope.storage.store import Store
from stepscope.storage.uris import Uri, open_for_reading, open_parent


def read_trace(path: Uri) -> Trace:
    """Read a trace from PyTorch, JAX, TensorFlow, Horovod or smdebug, or a folder's only one."""
    store, paths = _locate(path)
    if len(paths) > 1:
        raise StorageError(
            f"Cannot read {store.uri} as one trace: it holds {len(paths)}. "
            f"Name one, such as {store.uri}/{paths[0]}, or use read_traces."
        )
    return Trace(TraceContents(store, paths[0]))


def read_traces(uri: Uri) -> Traces:
    """Read every trace in a run or a folder. One that cannot be read costs only a note."""
    traces = traces_in(*_locate(uri))
    if not traces:
        raise FormatError(traces.notes[0])
    return traces


def _locate(uri: Uri) -> tuple[Store, list[str]]:
    """The traces in a folder, or the one file that ``uri`` names."""
    store = open_for_reading(uri)
    try:
        is_file = isinstance(store, LocalStore) and store.root.is_file()
        paths = None if is_file else find_traces(store)
    except NotFoundError:  # in a bucket, that is also how a file looks when it is listed
        paths = None
    if paths is None:
        parent, name = open_parent(uri)
        if isinstance(parent, LocalStore) and not parent.entry(name):
            raise NotFoundError(f"Cannot open {store.uri}: there is no such file or folder.")
        return parent, [name]
    if not paths:
        raise NotFoundError(f"Cannot open {store.uri}: there are no traces in it.")
    return store, paths
