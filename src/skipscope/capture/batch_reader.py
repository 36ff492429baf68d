"""Turns a DataLoader's items into calls of the user's model and loss, all in the same way."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from inspect import Parameter
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from skipscope.capture.batch import Batch
from skipscope.capture.loaders import LABEL_KEYS, first_item, split_item
from skipscope.capture.loss import Loss
from skipscope.capture.modules import unwrapped
from skipscope.capture.own_pass import record
from skipscope.capture.state.loader_state import unwrapped_loader
from skipscope.capture.state.preserve import preserved
from skipscope.errors import InputError, ModelError


@dataclass
class BatchReader:
    """`first` decides the way, and `read` follows it."""

    model: nn.Module
    loss: Loss | None
    batch_axis: int | None
    stacked: int | None = None
    """The batch size of a DataLoader that stacks its examples, and so puts them along axis 0."""
    labels_argument: str | int | None = None
    """The keyword or the position under which the model takes the labels, if it does."""
    keeps_names: bool = False
    """The loss takes strings as they are, and not numbered."""
    classes: dict[str, int] = field(default_factory=dict)
    parameters: Mapping[str, Parameter] = field(init=False)

    def __post_init__(self) -> None:
        try:
            self.parameters = inspect.signature(unwrapped(self.model).forward).parameters
        except (AttributeError, TypeError, ValueError):  # no module, or one in TorchScript
            self.parameters = inspect.signature(lambda *args, **kwargs: None).parameters

    def only(self, inputs: Any, labels: Any) -> Batch:
        """As `Batch.of`, but the model is given the labels in the same cases as in a diagnosis."""
        inputs = unwrapped_loader(inputs)
        is_loaded = isinstance(inputs, DataLoader) and labels is None
        if isinstance(inputs, DataLoader):
            inputs, loaded = self.split(first_item(inputs))
            labels = loaded if is_loaded else labels
        batch = Batch.of(inputs, labels, self.batch_axis)
        if batch.targets is not None and (is_loaded or (not self.loss and _labels_repeat_tokens(batch))):
            self.labels_argument = self._labels_argument(batch)
        return self._with_labels(batch)

    def first(self, inputs: Any, labels: Any, *, offer_labels: bool) -> Batch:
        """With `offer_labels`, the model is given them if it has a use for them.

        So it is where they repeat its tokens, since those are meant for a model that shifts them itself.
        """
        batch = self._batch(inputs, labels)
        if self.batch_axis is None and not batch.listed and batch.count == self.stacked:
            self.batch_axis, batch = 0, replace(batch, axis=0)
        if (found := batch.non_finite()) and found[0] == "inputs":  # which `bad_data` will report
            batch = batch.map(lambda tensor: tensor.nan_to_num(0, 0, 0))
        if batch.targets is not None and (offer_labels or (not self.loss and _labels_repeat_tokens(batch))):
            self.labels_argument = self._labels_argument(batch)
        if self.loss and _are_names(labels) and not self._runs(self._with_labels(batch), InputError):
            self.keeps_names = True
            batch = replace(batch, labels=None, targets=labels)
        return self._with_labels(batch)

    def read(self, item: Any) -> Batch:
        return item if isinstance(item, Batch) else self._with_labels(self._batch(*self.split(item)))

    def split(self, item: Any) -> tuple[Any, Any]:
        """The inputs and the targets. Whatever `forward` has no argument for is a target."""
        inputs, targets = split_item(item)
        kinds = {each.kind for each in self.parameters.values()}
        if isinstance(item, Mapping) and targets is None and Parameter.VAR_KEYWORD not in kinds:
            others = {key: value for key, value in item.items() if key not in self.parameters}
            if 0 < len(others) < len(item):
                inputs = {key: value for key, value in item.items() if key not in others}
                return inputs, others if len(others) > 1 else others.popitem()[1]
        if isinstance(inputs, tuple) and Parameter.VAR_POSITIONAL not in kinds and self.loss:
            count = len(self.parameters)
            if targets is not None and 0 < count < len(inputs):
                return inputs[:count], (*inputs[count:], targets)
        return inputs, targets

    def _batch(self, inputs: Any, labels: Any) -> Batch:
        if _are_names(labels):
            if self.keeps_names:
                return replace(Batch.unchecked(inputs, None, self.batch_axis), targets=labels)
            for name in sorted(set(labels) - self.classes.keys()):
                self.classes[name] = len(self.classes)
            labels = torch.tensor([self.classes[name] for name in labels])
        batch = Batch.unchecked(inputs, labels, self.batch_axis)
        if self.loss and batch.labels is not None and batch.count not in batch.labels.shape[:2]:
            return replace(batch, labels=None)  # such as one for each graph, where the inputs are nodes
        return batch

    def _labels_argument(self, batch: Batch) -> str | int | None:
        """Where `forward` takes the labels, if it must have them or makes a loss of them."""
        variable = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD
        free = [each for each in self.parameters.values() if each.kind not in variable][len(batch.args) :]
        position = len(batch.args) if batch.args and free else None
        if position and free[0].default is Parameter.empty:
            return position
        keywords = (key for key in LABEL_KEYS if key in self.parameters and key not in batch.kwargs)
        passes_on = batch.kwargs and any(
            each.kind == Parameter.VAR_KEYWORD for each in self.parameters.values()
        )
        unnamed = LABEL_KEYS[0] if passes_on and LABEL_KEYS[0] not in batch.kwargs else position
        self.labels_argument = next(keywords, unnamed)
        if self.labels_argument is None or self.loss:
            return None
        return self.labels_argument if self._runs(self._with_labels(batch), ModelError) else None

    def _runs(self, batch: Batch, refusal: type[Exception]) -> bool:
        """Whether the batch gives a loss."""
        with preserved(self.model, batch.objects, self.loss):
            try:
                return bool(record(self.model, batch, loss=self.loss).loss_values)
            except refusal:
                return False

    def _with_labels(self, batch: Batch) -> Batch:
        if self.labels_argument is None:
            return batch
        if isinstance(self.labels_argument, str):
            return replace(batch, kwargs={**batch.kwargs, self.labels_argument: batch.targets})
        return replace(batch, args=(*batch.args, batch.targets))


def _labels_repeat_tokens(batch: Batch) -> bool:
    """Negative labels mark the positions that do not count."""
    tokens, labels = batch.tensors[0], batch.labels
    if labels is None or labels.shape != tokens.shape or tokens.ndim < 2 or tokens.is_floating_point():
        return False
    return bool(((labels.to(tokens.device) == tokens) | (labels.to(tokens.device) < 0)).all())


def _are_names(labels: Any) -> bool:
    return isinstance(labels, list | tuple) and bool(labels) and all(isinstance(each, str) for each in labels)
