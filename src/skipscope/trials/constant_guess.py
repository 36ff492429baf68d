"""The best prediction that ignores the input. A network that does no better has learned nothing."""

from __future__ import annotations

import math
from collections.abc import Iterable
from itertools import islice

import torch
from torch import Tensor

from skipscope._utils._torch import step_without_hooks
from skipscope.capture import Batch
from skipscope.graph import Node, Value, ops
from skipscope.graph.signs import last_terms
from skipscope.trials.loss_graph import REPLAY_ERRORS, LossGraph, Numbers, predictions_behind
from skipscope.trials.objective_kind import rates_own_predictions

_MOST_BATCHES, _MOST_NUMBERS = 12, 2**24
_EXAMPLES_PER_CONSTANT = 50
"""With fewer examples for each class or position, a fitted constant would learn the sample by heart."""
_UNBOUNDED = 10
"""A loss that can fall by so many times its size is a surrogate, such as a policy's or a critic's."""
_NO_HEADROOM = 0.02
"""A loss without targets rewards collapse if it can fall no further than this below a constant's."""


class ConstantGuess:
    """Fitted to the first batches, under the user's own loss."""

    def __init__(self, losses: LossGraph, batches: Iterable[Batch]) -> None:
        self.losses = losses
        count = max(
            min(_MOST_NUMBERS // sum(math.prod(value.shape) for value in losses.values), _MOST_BATCHES), 1
        )
        self._sample: list[Numbers] = []
        labels, sampled = [], []
        for batch in islice(batches, count):
            labels.append(self._classes_in(batch))
            if (data := losses.data_of(batch)) is not None and math.isfinite(self._loss({}, data)):
                self._sample.append(data)
                sampled.append(labels[-1])
        self._sample = self._sample or [{}]
        classes = torch.cat(labels)
        self.examples_per_class = len(classes) / len(labels) / losses.classes if len(classes) else math.inf
        """How many a batch holds."""

        self._meet_data = predictions_behind(each for each in losses.terms if losses.data_behind([each]))
        free = [value for value in losses.predictions if value.requires_grad or value is losses.main]
        means = {value: self._mean(value, losses.predictions[value]) for value in free}  # a teacher's stay
        candidates = [means, {value: torch.zeros_like(mean) for value, mean in means.items()}]
        self._logs = _frequencies(classes, losses.classes).log() if len(classes) else None
        if self._logs is not None:
            shape = (-1, *[1] * (-1 - losses.class_axis))
            candidates.append(means | {losses.main: self._logs.view(shape).to(means[losses.main])})
        self.constants = min(candidates, key=self._mean_loss)
        if losses.is_small and self.examples_per_class * len(self._sample) >= _EXAMPLES_PER_CONSTANT:
            self.constants = min(self.constants, self._refined(), key=self._mean_loss)
        self.mean_loss = self._mean_loss(self.constants)
        self._entropy = 0.0 if self._logs is None else -float(self._logs[torch.cat(sampled or labels)].mean())
        self.loss_headroom = self._headroom()
        """How far the loss could fall below the guess's. None where its value does not measure progress."""

    def loss(self, batch: Batch) -> float:
        """Penalties have their present size. For a batch of other shapes, this is an estimate."""
        data = self.losses.data_of(batch)
        if data is not None and math.isfinite(value := self._loss(self.constants, data)):
            return value
        if self._logs is not None and self._entropy > 0 and len(classes := self._classes_in(batch)):
            return self.mean_loss * -float(self._logs[classes].mean()) / self._entropy
        return self.mean_loss

    def _classes_in(self, batch: Batch) -> Tensor:
        labels, classes = batch.labels, self.losses.classes
        if labels is None or labels.is_floating_point() or classes < 2 or not (labels < classes).all():
            return torch.empty(0, dtype=torch.long, device="cpu")
        return labels[labels >= 0].long().cpu()

    def _mean(self, value: Value, tensor: Tensor) -> Tensor:
        """Over the batch, and over positions too where there are few examples."""
        tensor = tensor.to(torch.promote_types(tensor.dtype, torch.float32)).nan_to_num(0, 0, 0)
        axes = [value.batch.axis if value.batch else 0]
        few = len(self._sample) * self.losses.graph.inputs < _EXAMPLES_PER_CONSTANT
        if value is self.losses.main and tensor.ndim > 2 and (few or self.examples_per_class < math.inf):
            axes = [axis for axis in range(tensor.ndim) if axis != tensor.ndim + self.losses.class_axis]
        return tensor.mean(axes, keepdim=True) if tensor.ndim else tensor

    def _expanded(self, constants: Numbers) -> dict[Value, Tensor]:
        """A layer that is called several times, as a discriminator is, gets one constant for them all."""
        by_layer: dict[object, Tensor] = {}
        expanded = {}
        for value, constant in constants.items():
            assert value.node
            weights = frozenset().union(*(each.parameters for each in value.node.inputs))
            constant = by_layer.setdefault(
                (weights or value, value.node.outputs.index(value), value.shape), constant
            )
            expanded[value] = constant.to(value.dtype).expand(value.shape).contiguous()
        return expanded

    @torch.no_grad()
    def _loss(self, constants: Numbers, data: Numbers) -> float:
        try:
            return float(self.losses({**self._expanded(constants), **data}))
        except REPLAY_ERRORS:  # such as a mask that selects another number of entries
            return math.nan

    def _mean_loss(self, constants: Numbers) -> float:
        mean = sum(self._loss(constants, data) for data in self._sample) / len(self._sample)
        return mean if math.isfinite(mean) else math.inf

    def _refined(self) -> dict[Value, Tensor]:
        """What meets no data stays. A flow's log-determinant would grow where no network can follow."""
        by_term = (predictions_behind([each]) for each in self.losses.terms)
        fitted = set[Value]().union(*(each for each in by_term if each & self._meet_data)) or self.constants
        constants = {
            value: each.clone().requires_grad_(value.requires_grad and value in fitted)
            for value, each in self.constants.items()
        }
        free = [each for each in constants.values() if each.requires_grad]
        unit = abs(self._mean_loss(self.constants))
        if not free or not 0 < unit < math.inf:
            return self.constants
        optimizer = torch.optim.LBFGS(
            free,
            max_iter=8,
            max_eval=16,
            tolerance_grad=0,
            tolerance_change=1e-4,
            line_search_fn="strong_wolfe",
        )

        def closure() -> Tensor:
            optimizer.zero_grad()
            expanded = self._expanded(constants)
            loss = torch.stack([self.losses({**expanded, **data}) for data in self._sample]).mean() / unit
            loss.backward(inputs=free)
            return loss.detach()

        try:
            step_without_hooks(optimizer, closure)
        except REPLAY_ERRORS:  # the search has left the loss's domain
            return self.constants
        return {value: each.detach() for value, each in constants.items()}

    def _headroom(self) -> float | None:
        losses = self.losses
        constant = self._loss(self.constants, {})
        if losses.is_random or rates_own_predictions(losses) or not math.isfinite(constant + self.mean_loss):
            return None
        if constant < -_NO_HEADROOM and not self._meet_data:  # a variational bound, which it only cheats
            return None
        floor = min(self._offset(), losses.floor()) if losses.is_small else 0.0
        size = max(abs(constant), 1.0)
        if floor < constant - _UNBOUNDED * size:
            return None
        headroom = min(self.mean_loss - floor, max(abs(self.mean_loss), 1.0))
        may_collapse = not losses.data or any(map(_subtracts_predictions, losses.nodes))
        return headroom if headroom > (_NO_HEADROOM * size if may_collapse else 0) else None

    @torch.no_grad()
    def _offset(self) -> float:
        """What is left of a sum of distances when all are zero, such as a Gaussian's normalising constant."""
        losses = self.losses
        terms = last_terms(list(losses.graph.loss_values))
        fitting = [each for each in terms if each.weighted and losses.data_behind([each])]
        if not (fitting and all(each.node and each.node.op in ops.DISTANCES for each in fitting)):
            return 0.0
        known = losses.run()
        return max(
            self._loss({}, {each: torch.zeros_like(known[each]) for each in terms if each in known}), 0
        )


def _subtracts_predictions(node: Node) -> bool:
    """Then both may become the same constant, whatever data the loss reads."""
    return node.op == "sub" and sum(each.weighted and each.requires_grad for each in node.inputs) == 2


def _frequencies(labels: Tensor, classes: int) -> Tensor:
    """Shrunk towards equal ones by as much as chance explains (Hausser and Strimmer, arXiv 0811.3579)."""
    seen = labels.bincount(minlength=classes) / len(labels)
    spread = (len(labels) - 1) * (seen - 1 / classes).square().sum()
    shrinkage = ((1 - seen.square().sum()) / spread).nan_to_num(1).clamp(1 / len(labels), 1)
    return torch.lerp(seen, torch.full_like(seen, 1 / classes), shrinkage)
