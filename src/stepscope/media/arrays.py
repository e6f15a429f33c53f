"""Any framework's tensor as a NumPy array, without importing the framework."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def as_array(value: Any) -> NDArray[Any]:
    """Real numbers, perhaps without a copy. Narrow floats become float32, never float16."""
    if hasattr(value, "detach"):  # torch
        value = value.detach().to_dense().cpu()
        if value.is_floating_point() and value.element_size() < 4:
            value = value.float()
        # Tensor.numpy() would forbid, for good, any resizing of the tensor's storage.
        array = np.from_dlpack(value.resolve_conj().resolve_neg())
    else:
        array = np.asarray(value)
    if array.dtype == np.float16 or array.dtype.name.startswith(("bfloat", "float8")):
        return array.astype(np.float32)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"expected real numbers, not an array of {array.dtype.name}")
    return array
