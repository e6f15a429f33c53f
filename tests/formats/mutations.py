"""Event files that are nearly right, with good checksums, so that they reach the decoder."""

import struct

from tensorboard.compat.proto.event_pb2 import Event

from stepscope.formats.framing import frame
from stepscope.formats.scanning import EventScanner

_SCALARS = {"plugin_data": {"plugin_name": "scalars"}}
_VALUES = [
    {"simple_value": 1.5},
    {"simple_value": -1, "node_name": "node"},
    {"tensor": {"dtype": 1, "float_val": [2.5]}, "metadata": _SCALARS},
    {"tensor": {"dtype": 1, "float_val": [2.5]}},
    {"tensor": {"dtype": 2, "double_val": [0.1]}, "metadata": _SCALARS},
    {
        "tensor": {"dtype": 1, "tensor_shape": {}, "tensor_content": struct.pack("<f", 3)},
        "metadata": _SCALARS | {"data_class": 1},
    },
    {"histo": {"num": 1, "bucket": [1], "bucket_limit": [1]}},
]


def event_file(random):
    data = b"".join(frame(_mutated(_event(random), random)) for _ in range(random.randint(1, 8)))
    return _mutated(data, random)


def as_scanned(data):
    """All that is found, in a form in which NaN equals NaN."""
    events = EventScanner().scan(data)
    scalars = [(tag, [each.tolist() for each in x]) for tag, x in events.scalars.items()]
    return repr(vars(events) | {"scalars": scalars, "damage": sorted(events.damage)})


def _event(random):
    values = [
        {"tag": random.choice(["", "a", "b", "é" * 70]), **random.choice(_VALUES)}
        for _ in range(random.randint(0, 3))
    ]
    step = random.choice([0, 1, 300, 2**63 - 1, -1])
    event = Event(wall_time=random.choice([0, 1e9, 2e9]), step=step, summary={"value": values})
    return event.SerializeToString()


def _mutated(data, random):
    data = bytearray(data)
    while data and random.random() < 0.35:
        at = random.randrange(len(data))
        new = random.choice([b"", b"\x80", b"\xff" * 9, bytes([data[at] ^ 1]), random.randbytes(2)])
        data[at : at + random.choice([0, 1, 1, 1, len(data)])] = new
    return bytes(data)
