"""Finding what trains a model. smdebug's hook is never told, and most rules need to know."""

import gc
from collections import Counter

from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from stepscope.frameworks.torch.wrappers import bare_optimizer


def trainers_of(model: nn.Module) -> tuple[list[Optimizer], GradScaler | None]:
    """Its optimizers and the process's loss scaler, unless there is doubt about which they are."""
    # By type alone, as isinstance() would wake every lazy module and proxy in the process.
    found = [each for each in gc.get_objects() if issubclass(type(each), Optimizer | GradScaler)]
    scalers = [each for each in found if isinstance(each, GradScaler) and each.is_enabled()]
    own = {id(parameter) for parameter in model.parameters()}
    held = {
        optimizer: own & {id(p) for group in optimizer.param_groups for p in group["params"]}
        for each in found
        if isinstance(each, Optimizer) and (optimizer := bare_optimizer(each))
    }
    holders = Counter(parameter for parameters in held.values() for parameter in parameters)
    optimizers = [each for each, ids in held.items() if ids and max(holders[i] for i in ids) == 1]
    return optimizers, scalers[0] if len(scalers) == 1 else None
