"""What a tag's name says about its values."""

import re
from functools import lru_cache

_LOSSES = {"loss", "losses", "nll", "xent"}
# Numbers about a loss that are not themselves one: "loss_scale", "best_loss", "loss/weight".
_NOT_LOSSES = {
    "best", "coef", "coefficient", "count", "factor", "grad", "lambda", "lowest", "max", "min",
    "ms", "ratio", "scale", "scaler", "seconds", "std", "time", "var", "weight",
}  # fmt: skip
_HELD_OUT = {"dev", "eval", "evaluation", "test", "val", "valid", "validation"}


@lru_cache(maxsize=4096)
def is_loss(tag: str) -> bool:
    words = _words(tag)
    named = any(word in _LOSSES or word.endswith("loss") for word in words - {"gloss"})
    return named and not words & _NOT_LOSSES


@lru_cache(maxsize=4096)
def is_held_out(tag: str) -> bool:
    """Whether the tag is measured on validation or test data."""
    return bool(_words(tag) & _HELD_OUT)


def _words(tag: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", tag)}
