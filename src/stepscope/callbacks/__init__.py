"""Callbacks for the frameworks that own the training loop.

    model.fit(x, y, callbacks=[stepscope.callbacks.Keras("runs/a")])

Each takes what ``stepscope.start`` does, and records from the start of training to its end. Given
a ``Recorder`` instead, it records into that and leaves it open.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["Keras", "Lightning", "Transformers", "XGBoost"]

if TYPE_CHECKING:
    from stepscope.callbacks.keras import Keras
    from stepscope.callbacks.lightning import Lightning
    from stepscope.callbacks.transformers import Transformers
    from stepscope.callbacks.xgboost import XGBoost
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{name.lower()}"), name)
