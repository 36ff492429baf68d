"""Further passes of a model, on changed inputs or in another mode, that show what depends on what."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from skipscope.capture import Batch, Loss, record
from skipscope.diagnosis.training_setup import TrainingSetup
from skipscope.global_state import reseed
from skipscope.graph import Graph, Value
from skipscope.measurement.angles import root_mean_square as rms

_ROUNDING, _MOST_ROUNDING = 100, 0.05
"""Rounding errors may add up to so many units of the last place, though in half precision not past 5%."""


class Passes:
    """Each pass draws the same random numbers. The values to `keep` are those of the measured graph."""

    def __init__(self, setup: TrainingSetup, graph: Graph, seed: int = 0) -> None:
        self.setup, self.batch, self.seed = setup, replace(setup.batch, axis=graph.batch_axis), seed

    def record(
        self,
        keep: Iterable[Value] = (),
        batch: Batch | None = None,
        *,
        grad: bool = False,
        loss: Loss | None = None,
    ) -> Graph:
        """Preserve the set-up first."""
        reseed(self.seed)
        keys = {value.node.key for value in keep if value.node}
        return record(self.setup.model, batch or self.batch, grad=grad, varied=False, loss=loss, keep=keys)

    def probe(self, keep: Iterable[Value], batch: Batch | None = None, *, eval_mode: bool = True) -> Graph:
        """With random weights in place of any zeros, which would hide all that comes before them."""
        model, generator = self.setup.model, torch.Generator().manual_seed(0)
        with self.setup.preserved():
            if eval_mode:
                model.eval()
            for weight in model.parameters():
                if weight.is_floating_point() and weight.ndim > 1 and weight.numel() and not weight.any():
                    drawn = torch.randn(weight.shape, generator=generator, device="cpu")
                    weight.data = drawn.to(weight) / weight[0].numel() ** 0.5
            return self.record(keep, batch)

    def numbers(self, values: list[Value], batch: Batch, *, eval_mode: bool = True) -> dict[Value, Tensor]:
        """What these values hold in a probe. Those that it does not make alike are left out."""
        nodes = {node.key: node for node in self.probe(values, batch, eval_mode=eval_mode).recorded}
        found = {}
        for value in values:
            if (
                value.node
                and (twin := nodes.get(value.node.key))
                and len(twin.outputs) == len(value.node.outputs)
            ):
                tensor = twin.outputs[value.node.outputs.index(value)].tensor
                if tensor is not None and tensor.shape == value.shape:
                    found[value] = tensor
        return found


def has_changed(before: Tensor, after: Tensor, least: float = 0.0) -> bool:
    """By more than `least`, and by more than rounding explains."""
    rounding = min(_ROUNDING * torch.finfo(before.dtype).eps, _MOST_ROUNDING) * rms(before)
    return rms(after - before) > max(least, rounding)
