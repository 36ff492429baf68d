"""Extra passes of a watched model on a part of its first batch."""

import torch

from skipscope.capture import preserved, record
from skipscope.capture.modules import joined, members
from skipscope.errors import SkipscopeError
from skipscope.graph import Node
from skipscope.graph.layers import dropout, uses_batch_statistics
from skipscope.measurement.sampler import Sampler
from skipscope.records import Sample
from skipscope.watching.replay import Replay
from skipscope.watching.side_passes import unnoticed

_LAYERS, _EXAMPLES = 8, 16
"""A sample takes so many rows of each kind, on so many examples."""


class LayerSampling:
    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        self.weight_names = {
            id(weight): joined(member.path, name)
            for member in members(replay.model)
            for name, weight in member.module.named_parameters(recurse=False)
        }
        with unnoticed(replay, with_loss=False):
            self._sampler = self._new_sampler()

    def _new_sampler(self) -> Sampler:
        model, batch = self._replay.model, self._replay.setup(with_loss=False).batch
        if batch.count > _EXAMPLES and not batch.listed:
            try:
                return Sampler(model, batch.select(torch.arange(_EXAMPLES)), _LAYERS)
            except SkipscopeError:  # its examples belong together, as a graph's nodes do
                pass
        return Sampler(model, batch, _LAYERS)

    def measure(self, step: int) -> list[Sample]:
        with unnoticed(self._replay, with_loss=False):
            return self._sampler.measure(step)[0]

    def layers_with_modes(self) -> list[str]:
        """Those that act otherwise in train mode than in eval mode."""
        model, batch = self._sampler.model, self._sampler.batch
        with unnoticed(self._replay, with_loss=False), preserved(model, batch.objects):
            graph = record(model.train(), batch, varied=False)
        return list(
            dict.fromkeys(each.name or each.module or each.op for each in graph.nodes if _has_modes(each))
        )


def _has_modes(node: Node) -> bool:
    layer = dropout(node)
    return bool(layer and layer.rate) or (
        uses_batch_statistics(node) and node.arg(1, "running_mean") is not None
    )
