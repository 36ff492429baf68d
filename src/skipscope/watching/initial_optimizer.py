"""An optimiser as it was at first, on which remedies can be tried without touching the user's."""

from collections import OrderedDict
from collections.abc import Iterator

from torch import Tensor
from torch.optim import Optimizer

from skipscope._torch import tree_map_only
from skipscope.diagnosis.training_setup import rates_of
from skipscope.diagnosis.trial import updates_by_group
from skipscope.watching.weight_sample import is_plain


class InitialOptimizer:
    """An optimiser and its weights, as they were before its first step."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.copy = _detached_copy(optimizer)
        self.weights = {
            weight: weight.detach().to("cpu", copy=True)
            for group in optimizer.param_groups
            for weight in group["params"]
            if weight.requires_grad and is_plain(weight)
        }
        self.unit_updates: tuple[float, ...] | None = None
        """For each group, the size of its first step at a rate of 1."""

    def stepped(self, optimizer: Optimizer) -> None:
        groups = optimizer.param_groups[: len(self.copy.param_groups)]
        if self.unit_updates is None and any(rates := rates_of([optimizer])):
            self.unit_updates = updates_by_group(
                self.changes(), groups, [float(bool(each)) for each in rates[: len(groups)]]
            )

    def changes(self) -> Iterator[tuple[Tensor, Tensor]]:
        return ((now, before.to(now)) for now, before in self.weights.items())


def _detached_copy(optimizer: Optimizer) -> Optimizer:
    """With its own state and rates, and without what hooks, schedulers and scalers have attached to it."""
    copy = object.__new__(type(optimizer))
    for name, value in vars(optimizer).items():
        if name not in ("step", "grad_scale", "found_inf"):
            vars(copy)[name] = OrderedDict() if name.endswith("_hooks") else value
    copy.param_groups = [
        {key: list(value) if key == "params" else _cloned(value) for key, value in group.items()}
        for group in optimizer.param_groups
    ]
    copy.state = optimizer.state.copy()
    copy.state.update({weight: _cloned(state) for weight, state in optimizer.state.items()})
    return copy


def _cloned(tree: object) -> object:
    return tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), tree)
