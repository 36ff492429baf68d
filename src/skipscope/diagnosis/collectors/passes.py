"""Further passes of a model, on changed inputs or in another mode, that show what depends on what."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from skipscope._utils._torch import eagerly
from skipscope._utils.global_state import on_callers_device, own_generator, reseed
from skipscope.capture import Batch, Loss, Observer, SavedState, record
from skipscope.capture.modules import Member, device_of, members, unwrapped
from skipscope.capture.outputs import tensors_in
from skipscope.errors import wrap_user_errors
from skipscope.graph import Graph, Value
from skipscope.measurement.angles import root_mean_square as rms
from skipscope.measurement.loss import implied_loss
from skipscope.trials.training_setup import TrainingSetup

_ROUNDING, _MOST_ROUNDING = 100, 0.05
"""Rounding errors may add up to so many units of the last place, though in half precision not past 5%."""


@dataclass(frozen=True)
class Objective:
    """There is a loss."""

    loss: Loss | None
    """The user's, or the one that the labels imply. None if the model returns its own."""

    @classmethod
    def of(cls, setup: TrainingSetup, graph: Graph) -> "Objective | None":
        loss = setup.loss if graph.loss_values else implied_loss(graph, setup.batch.labels)
        return cls(loss) if loss or graph.loss_values else None


class Passes:
    """Each pass draws the random numbers of the measured one, whose graph holds the values to keep."""

    def __init__(self, setup: TrainingSetup, graph: Graph, state: SavedState) -> None:
        self.setup, self.graph, self._state = setup, graph, state
        self.batch = replace(setup.batch, axis=graph.batch_axis)

    def preserved(self) -> AbstractContextManager[None]:
        """Put the model back as it was at the measured pass. These blocks do not nest."""
        return self._state.restored()

    def record(
        self,
        keep: Iterable[Value] = (),
        batch: Batch | None = None,
        *,
        grad: bool = False,
        loss: Loss | None = None,
        observer: Observer | None = None,
    ) -> Graph:
        """Call it inside `preserved`."""
        keys = {value.node.key for value in keep if value.node}
        options: dict[str, Any] = {"grad": grad, "loss": loss, "observer": observer, "keep": keys}
        return record(self.setup.model, batch or self.batch, varied=False, every_output=True, **options)

    @contextmanager
    def probing(self, *, eval_mode: bool) -> Iterator[None]:
        """With random weights in place of any zeros, which would hide all that comes before them."""
        generator = torch.Generator().manual_seed(0)
        with self.preserved():
            if eval_mode:
                self.setup.model.eval()
            for weight in self.zero_weights:
                drawn = torch.randn(weight.shape, generator=generator, device="cpu")
                weight.data = drawn.to(weight) / weight[0].numel() ** 0.5
            yield

    @cached_property
    def members(self) -> list[Member]:
        return members(unwrapped(self.setup.model))

    @cached_property
    def zero_weights(self) -> list[Tensor]:
        matrices = (
            each for each in self.setup.model.parameters() if each.is_floating_point() and each.ndim > 1
        )
        return [each for each in matrices if each.numel() and not each[-1].any() and not each.any()]

    def numbers(
        self, values: list[Value], batch: Batch, *, eval_mode: bool = True, other_noise: bool = False
    ) -> dict[Value, Tensor]:
        """What these values hold while `probing`. Those that the pass does not make alike are left out."""
        with self.probing(eval_mode=eval_mode):
            return self.run(values, batch, other_noise=other_noise)

    def run(self, values: list[Value], batch: Batch, *, other_noise: bool = False) -> dict[Value, Tensor]:
        """As `numbers`, inside `preserved` or `probing`."""
        if other_noise:
            reseed(int(torch.randint(2**31, (), generator=own_generator(), device="cpu")))
        visible = all(value in self._visible or self._is_returned(value) for value in values)
        found = self._run_with_hooks(values, batch) if visible else self._run_recorded(values, batch)
        resized = batch.count != self.graph.inputs
        return {
            value: tensor
            for value, tensor in found.items()
            if tensor.is_floating_point() == value.dtype.is_floating_point
            if tensor.shape == value.shape or (resized and _has_shape_for(tensor, value, batch.count))
        }

    def _run_recorded(self, values: list[Value], batch: Batch) -> dict[Value, Tensor]:
        nodes = {node.key: node for node in self.record(values, batch).recorded}
        found = {}
        for value in values:
            twin = nodes.get(value.node.key) if value.node else None
            if value.node and twin and len(twin.outputs) == len(value.node.outputs):
                found[value] = twin.outputs[value.node.outputs.index(value)].tensor
        return {value: tensor for value, tensor in found.items() if tensor is not None}

    @torch.no_grad()
    def _run_with_hooks(self, values: list[Value], batch: Batch) -> dict[Value, Tensor]:
        """Several times as fast as a record, for a small model."""
        model, found = unwrapped(self.setup.model), dict[Value, Tensor]()

        def keep(value: Value, result: Any) -> None:
            tensor = (
                result[0] if isinstance(result, tuple) and result else result
            )  # as from a recurrent layer
            if isinstance(tensor, Tensor):
                found[value] = tensor.clone()

        def hook(value: Value) -> RemovableHandle:
            module, is_input = self._visible[value]
            if is_input:
                return module.register_forward_pre_hook(lambda _, args: keep(value, args))
            return module.register_forward_hook(lambda _, __, result: keep(value, result))

        batch = self.setup.prepared(batch, self.graph)
        with (
            ExitStack() as hooks,
            wrap_user_errors("The model failed", "Check that it runs twice."),
            eagerly(),
            on_callers_device(device_of(model)),
        ):
            for value in self._visible.keys() & values:
                hooks.enter_context(hook(value))
            returned = dict(tensors_in(model(*batch.args, **batch.kwargs)))
        for value in filter(self._is_returned, values):
            keep(value, returned.get(self.graph.output_name))
        return found

    def _is_returned(self, value: Value) -> bool:
        return value is self.graph.output and self.graph.output_name.startswith("output")

    @cached_property
    def _visible(self) -> dict[Value, tuple[nn.Module, bool]]:
        """The input (True) and the result (False) of each module that runs a single operation, once."""
        nodes = [node for node in self.graph.recorded if node.outputs[0].varies]
        counts = Counter(node.module for node in nodes)
        modules = {each.path: each.module for each in self.members}
        visible = {}
        for node in nodes:
            module = modules.get(node.module)
            if (
                module is not None
                and node.ends_leaf
                and counts[node.module] == 1
                and not isinstance(module, torch.jit.ScriptModule)
            ):
                if len(inputs := [each for each in node.inputs if each.varies]) == 1:
                    visible[inputs[0]] = module, True
                visible[node.outputs[0]] = module, False
        return visible


def _has_shape_for(tensor: Tensor, value: Value, count: int) -> bool:
    return value.batch is not None and tensor.shape == value.batch.resized(value.shape, count)


def has_changed(before: Tensor, after: Tensor, least: float = 0.0) -> bool:
    """By more than `least`, and by more than rounding explains."""
    rounding = min(_ROUNDING * torch.finfo(before.dtype).eps, _MOST_ROUNDING) * rms(before)
    return rms(after - before) > max(least, rounding)
