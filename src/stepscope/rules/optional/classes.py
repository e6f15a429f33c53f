"""Saved labels and predictions, as the numbers of classes."""

import numpy as np
from numpy.typing import NDArray

from stepscope.rules.optional.tensors import values
from stepscope.rules.stored import SavedTensor


def labels_of(tensor: SavedTensor, *, one_hot: bool) -> NDArray[np.int64]:
    """Negative ones, such as PyTorch's -100, stand for no label."""
    array = values(tensor)
    if one_hot:
        return np.ravel(array.argmax(-1))
    if not np.all(np.isfinite(array) & (array == array.round())):
        raise ValueError(f"{tensor.name} holds values that are not the numbers of classes")
    return array.astype(np.int64).ravel()


def predictions_of(tensor: SavedTensor, count: int) -> NDArray[np.int64]:
    """From classes, the probability or logit of class 1, or a score for each class."""
    array = values(tensor)
    if array.size == count:
        if np.all((array == array.round()) & (array >= 0)):
            return array.astype(np.int64).ravel()
        is_probability = np.all((array >= 0) & (array <= 1))
        return (array.ravel() > (0.5 if is_probability else 0)).astype(np.int64)
    for axis in (-1, 1)[: array.ndim]:  # PyTorch puts the classes of a dense prediction second
        if array.size == count * array.shape[axis]:
            return np.ravel(array.argmax(axis))
    raise ValueError(f"{tensor.name} has the shape {array.shape}, which fits no {count} labels")
