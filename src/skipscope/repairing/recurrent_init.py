"""New weights for recurrent layers. Their inner signals cannot be observed, so the gains are fixed."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from skipscope.graph import Node
from skipscope.graph.layers import recurrent_cells
from skipscope.repairing.writable_weights import WritableWeight, writable

# For each gate in PyTorch's order: the gain on the input, and the bias. Half-open gates pass only a part of
# what the candidate holds, and its gain makes up for that. The gains are empirical.
_GATES = {
    "lstm": ((1.0, 0.0), (1.0, 1.0), (2.0, 0.0), (1.0, 0.0)),
    "gru": ((1.0, 0.0), (1.0, 0.0), (1.25, 0.0)),
    "rnn_tanh": ((0.9, 0.0),),
    "rnn_relu": ((1.2, 0.0),),
}
_HIDDEN_GAIN = 0.5
"""Under 1, so that the state is stable over any number of time steps."""


@dataclass(frozen=True)
class Recurrence:
    """One layer in one direction. A weight that may not be changed is None."""

    gates: tuple[tuple[float, float], ...]
    input_weight: WritableWeight | None
    hidden_weight: WritableWeight | None
    biases: tuple[WritableWeight | None, ...]

    def initialise(self, orthogonal: Callable[[int, int], Tensor]) -> Iterator[tuple[WritableWeight, str]]:
        """Set each weight, and say how."""
        gains, offsets = zip(*self.gates, strict=True)
        for weight, scales in ((self.input_weight, gains), (self.hidden_weight, [_HIDDEN_GAIN] * len(gains))):
            if weight:
                for block, scale in zip(weight.tensor.chunk(len(gains)), scales, strict=True):
                    rows, columns = block.shape
                    block.copy_(orthogonal(rows, columns) * scale * math.sqrt(max(rows / columns, 1)))
                weight.store()
                yield weight, "orthogonal in each gate"
        for bias in filter(None, self.biases):
            biases = torch.tensor(offsets) / len(self.biases)
            bias.tensor.copy_(biases.repeat_interleave(len(bias.tensor) // len(offsets)))
            bias.store()
            yield bias, "zero, but for an open forget gate" if any(offsets) else "zero"


def recurrences_at(node: Node, locked: Collection[str]) -> list[Recurrence]:
    return [
        Recurrence(
            _GATES[node.op.removesuffix("_cell")],
            writable(input_weight, locked),
            writable(hidden_weight, locked),
            tuple(writable(bias, locked) for bias in biases),
        )
        for input_weight, hidden_weight, biases in recurrent_cells(node)
    ]
