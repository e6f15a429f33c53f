"""Google's ``cloud_accelerator_diagnostics``, on ``stepscope.vertex``.

As there, nothing raises: a failure is logged, and the result is ``None``.
"""

from stepscope.compat.cloud_accelerator_diagnostics import tensorboard, uploader

__all__ = ["tensorboard", "uploader"]
