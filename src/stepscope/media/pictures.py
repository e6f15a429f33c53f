"""Arrays and figures as PNG and GIF files."""

import io
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stepscope.media.arrays import as_array
from stepscope.records import ImageData

Pixels: TypeAlias = NDArray[np.uint8]
"""Height, width, and three or four channels."""


def as_pixels(value: Any, dataformats: str, columns: int = 8) -> Pixels:
    if hasattr(value, "getbands"):  # Pillow
        return np.asarray(value.convert("RGBA" if value.has_transparency_data else "RGB"))
    array, axes = as_array(value), dataformats.upper()
    if (
        len(axes) != array.ndim
        or len(set(axes)) != len(axes)
        or not {*"HW"} <= {*axes} <= {*"NHWC"}
    ):
        raise ValueError(f"an array of shape {array.shape} is not in the format {dataformats!r}")
    missing = [axis for axis in "NHWC" if axis not in axes]
    array = array.reshape(*array.shape, *[1] * len(missing))
    batch = array.transpose([[*axes, *missing].index(axis) for axis in "NHWC"])
    if batch.shape[-1] not in (1, 3, 4) or not batch.size:
        raise ValueError(
            f"an image needs pixels and 1, 3 or 4 channels; as {dataformats} this has "
            f"{batch.shape[-1]} channels and {batch.size} values"
        )
    if batch.dtype != np.uint8:
        with np.errstate(all="ignore"):
            batch = np.nan_to_num(batch.astype(np.float32) * 255).clip(0, 255).astype(np.uint8)
    return _grid(batch.repeat(3, axis=-1) if batch.shape[-1] == 1 else batch, columns)


def _grid(batch: NDArray[np.uint8], columns: int) -> Pixels:
    count, height, width, channels = batch.shape
    columns = min(count, columns)
    padded = np.pad(batch, [(0, -count % columns), (0, 0), (0, 0), (0, 0)])
    rows = padded.reshape(-1, columns, height, width, channels)
    return rows.swapaxes(1, 2).reshape(-1, columns * width, channels)


def image(
    pixels: Pixels, boxes: Any = None, labels: Sequence[str] | None = None, rescale: float = 1
) -> ImageData:
    from PIL import Image, ImageDraw

    picture = Image.fromarray(pixels)
    if boxes is not None:
        corners = as_array(boxes)[:, :4].tolist()
        pen = ImageDraw.Draw(picture)
        for index, (left, top, right, bottom) in enumerate(corners):
            outline = [(left, top), (left, bottom), (right, bottom), (right, top), (left, top)]
            pen.line(outline, "red", 2)
            if labels is not None and len(labels) == len(corners) and (label := str(labels[index])):
                pen.rectangle(pen.textbbox((left, bottom), label, anchor="lb"), "red")
                pen.text((left, bottom), label, "black", anchor="lb")
    height, width, channels = pixels.shape
    if rescale != 1:
        size = (int(width * rescale), int(height * rescale))
        picture = picture.resize(size, Image.Resampling.LANCZOS)
    picture.save(file := io.BytesIO(), "PNG")
    return ImageData((file.getvalue(),), width, height, channels)


def animation(clips: Any, fps: float) -> ImageData:
    from PIL import Image

    array = as_array(clips)
    if array.ndim != 5:
        raise ValueError(f"a video has the axes N, T, C, H and W, and this has shape {array.shape}")
    columns = 1 << ((len(array) - 1).bit_length() + 1) // 2  # a power of two, near the square root
    frames = [as_pixels(batch, "NCHW", columns) for batch in array.swapaxes(0, 1)]
    first, *rest = map(Image.fromarray, frames)
    first.save(
        file := io.BytesIO(), "GIF", save_all=True, append_images=rest, duration=1000 / fps, loop=0
    )
    return ImageData((file.getvalue(),), *first.size, frames[0].shape[-1])


def render(figures: Any, *, close: bool) -> Pixels:
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    drawn = []
    for figure in figures if isinstance(figures, list | tuple) else [figures]:
        own_canvas, canvas = figure.canvas, FigureCanvasAgg(figure)
        canvas.draw()
        drawn.append(np.array(canvas.buffer_rgba())[..., :3])
        figure.set_canvas(own_canvas)
        if close and (pyplot := sys.modules.get("matplotlib.pyplot")):
            pyplot.close(figure)
    return _grid(np.stack(drawn), 8)
