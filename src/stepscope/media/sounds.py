"""Samples as a WAV file."""

import io
import wave
from typing import Any

import numpy as np

from stepscope.media.arrays import as_array
from stepscope.records import AudioData


def wav(samples: Any, sample_rate: int) -> AudioData:
    """Samples beyond -1 and 1 are clipped, and a NaN is silence."""
    array = np.atleast_1d(as_array(samples).squeeze())
    if array.ndim != 1:
        raise ValueError(f"audio must have one channel, and this has shape {array.shape}")
    if not sample_rate > 0:
        raise ValueError(f"the sample rate must be positive, not {sample_rate}")
    pcm = (np.nan_to_num(array * 1.0).clip(-1, 1) * 32767).astype("<i2")
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, sample_rate, len(pcm), "NONE", ""))
        sound.writeframes(pcm.tobytes())
    return AudioData((file.getvalue(),), sample_rate, 1, len(pcm))
