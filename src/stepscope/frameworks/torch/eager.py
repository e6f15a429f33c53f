"""Whether torch is simply running code."""

import torch


def is_eager() -> bool:
    """False while torch is tracing or transforming code, where a hook must add nothing."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )
