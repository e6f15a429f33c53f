"""Event files written with TensorBoard's own classes."""

import time

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter


def append(folder, *events, name="events.out.tfevents.1.host"):
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / name).open("ab") as file:
        for event in events:
            RecordWriter(file).write(event.SerializeToString())
    return folder / name


def event(step, tag="loss", wall_time=None, **value):
    wall_time = time.time() if wall_time is None else wall_time
    return Event(step=step, wall_time=wall_time, summary={"value": [{"tag": tag, **value}]})


def scalars(steps, tag="loss", offset=0):
    return [event(step, tag, simple_value=step + offset) for step in steps]


def image(step, data=b"a picture"):
    return event(step, "image", image={"width": 2, "height": 2, "encoded_image_string": data})


def line(steps, offset=0):
    return {step: step + offset for step in steps}


def trace(logdir, name, data, session="2030_01_02_03_04_05"):
    path = logdir / "plugins" / "profile" / session / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(data)
