"""Folders in the layout of smdebug's profiler, with contents that a test chooses."""

import json

START = 1_800_000_000


def micros(seconds):
    return round((START + seconds) * 1e6)


def write_system(folder, seconds, readings, host="algo-1"):
    """``readings`` maps a type, a name and a dimension to a function of the time."""
    path = folder / f"system/incremental/2027011508/{START + int(seconds[0])}.{host}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = (
        {"Type": kind, "Name": name, "Dimension": dimension, "NodeId": host}
        | {"Value": value(second), "Timestamp": START + second + place * 1e-4}
        for second in seconds
        for place, ((kind, name, dimension), value) in enumerate(readings.items())
    )
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def write_timeline(folder, events, node="7-algo-1"):
    """Each event has a lane, a name, a start and a duration in seconds, and its args."""
    lanes = [*dict.fromkeys(event[0] for event in events)]
    origin = {"start_time_since_epoch_in_micros": micros(0)}
    rows = [{"name": "process_name", "ph": "M", "pid": 0, "args": origin}]
    rows += (
        {"name": "process_name", "ph": "M", "pid": number, "args": {"name": lane}}
        for number, lane in enumerate(lanes)
    )
    rows += (
        {"name": name, "ph": "X", "pid": lanes.index(lane), "args": {"pid": 7, **args}}
        | {"ts": round(start * 1e6), "dur": round(seconds * 1e6)}
        for lane, name, start, seconds, args in events
    )
    end = micros(max(event[2] + event[3] for event in events))
    path = folder / f"framework/pevents/2027011508/{end}_{node}_pythontimeline.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(rows))
    return path


def steps(numbers, seconds=lambda step: 0.01, mode="TRAIN", every=1.0):
    lane = f"Step:ModeKeys.{mode}"
    return [(lane, lane, n * every, seconds(n), {"step_num": str(n)}) for n in numbers]


def cpu(number, value):
    return {("cpu", f"cpu{number}", "CPUUtilization"): value}


def gpu(number, value, memory=50):
    name = f"gpu{number}"
    return {
        ("gpu", name, "GPUUtilization"): value,
        ("gpu", name, "GPUMemoryUtilization"): lambda second: memory,
    }


OTHERS = {
    ("memory", "MemoryUsedPercent", ""): lambda second: 6.18,
    ("i/o", "IOPS", ""): lambda second: 5,
    ("network", "ReceiveBytesPerSecond", "Algorithm"): lambda second: 2e6 * (1 + second % 2),
}
