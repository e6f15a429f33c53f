"""Small Chrome traces for tests."""

import json

import stepscope

EPOCH_US = 1_800_000_000_000_000


def span(name, ts, dur, cat="cpu_op", pid=1, tid=1, **args):
    event = {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur}
    return event | {"args": args}


def write_trace(path, events, **header):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({**header, "traceEvents": events}))
    return path


def trace_of(folder, events, **header):
    return stepscope.read_trace(write_trace(folder / "trace.json", events, **header))


def figures(frame):
    """``kernels()`` or ``operators()`` as a dict of count, total and self time by name."""
    return {name: tuple(rest) for name, *rest in frame.itertuples(index=False)}
