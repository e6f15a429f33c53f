"""Callbacks for the frameworks that own the training loop.

    model.fit(x, y, callbacks=[stepscope.callbacks.Keras("runs/a")])

Each takes what ``stepscope.start`` does, and records from the start of training to its end. Given
a ``Recorder`` instead, it records into that and leaves it open.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stepscope.callbacks.keras import Keras as Keras
    from stepscope.callbacks.lightning import Lightning as Lightning
    from stepscope.callbacks.transformers import Transformers as Transformers
    from stepscope.callbacks.xgboost import XGBoost as XGBoost
else:
    _NAMES = ("Keras", "Lightning", "Transformers", "XGBoost")

    def __getattr__(name: str) -> object:
        if name not in _NAMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{name.lower()}"), name)
