"""What is known of optimisers and schedulers by their kind."""

from collections.abc import Iterable
from typing import Any

from torch.optim import Optimizer

_FRAMEWORKS = {"accelerate", "lightning", "lightning_fabric", "pytorch_lightning"}
_WRAPPED_NAMES = "scheduler", "optimizer", "_optimizer"


def rates_of(optimizers: Iterable[Optimizer]) -> tuple[float, ...]:
    """The present rate of each parameter group. It is 0 for one that has none."""
    return tuple(float(group.get("lr") or 0.0) for each in optimizers for group in each.param_groups)


def stock_class(kind: type) -> type[Optimizer] | None:
    """The optimiser of PyTorch's whose step this class takes, unless it has a step of its own."""
    owner = next((each for each in kind.__mro__ if _has_own_step(each)), Optimizer)
    if not owner.__module__.startswith("torch.optim.") or owner is Optimizer:
        return None
    return next(each for each in kind.__mro__ if each.__module__.startswith("torch.optim."))


def unwrapped_optimizer(given: Any) -> Any:
    """Or scheduler. A framework's wrapper steps only when the state of that framework's loop lets it."""
    if _FRAMEWORKS.isdisjoint(each.__module__.partition(".")[0] for each in type(given).__mro__):
        return given
    inner = next((vars(given)[name] for name in _WRAPPED_NAMES if name in vars(given)), None)
    is_same_kind = inner is not None and isinstance(inner, Optimizer) == isinstance(given, Optimizer)
    return unwrapped_optimizer(inner) if is_same_kind else given


def _has_own_step(kind: type) -> bool:
    """PyTorch gives each class a wrapper of the step that it inherits."""
    step = vars(kind).get("step")
    return step is not None and step.__qualname__.rpartition(".")[0] == kind.__qualname__
