"""New weights for recurrent layers. Their inner signals cannot be observed, so the gains are fixed."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from skipscope.graph import Node, Value
from skipscope.graph.layers import recurrent_cells, recurrent_depth
from skipscope.initialisation.writable_weights import WritableWeight, writable

Gates = tuple[tuple[float, float], ...]
"""For each gate in PyTorch's order: the gain on the input, and the bias."""

# Half-open gates pass only a part of what the candidate holds, and its gain makes up for that. The gains are
# empirical.
_REMEMBERING: dict[str, Gates] = {
    "lstm": ((1.0, 0.0), (1.0, 1.0), (2.0, 0.0), (1.0, 0.0)),
    "gru": ((1.0, 0.0), (1.0, 0.0), (1.25, 0.0)),
    "rnn_tanh": ((0.9, 0.0),),
    "rnn_relu": ((1.2, 0.0),),
}
# Each layer that remembers also blurs its input over time, so in a deep stack only the first starts out so.
_PASSING: dict[str, Gates] = {
    "lstm": ((0.5, 3.0), (0.5, -3.0), (1.3, 0.0), (0.5, 3.0)),
    "gru": ((0.5, 0.0), (0.5, -3.0), (1.15, 0.0)),
    "rnn_tanh": ((1.05, 0.0),),
    "rnn_relu": ((1.4, 0.0),),
}
_HIDDEN_GAIN, _PASSING_HIDDEN_GAIN = 0.5, 0.1
"""Under 1, so that the state is stable over any number of time steps."""
_DEEP_STACK = 3


@dataclass(frozen=True)
class Recurrence:
    """One layer in one direction. A weight that may not be changed is None."""

    kind: str
    passes_on: bool
    """It starts as a layer without memory, which hands each input to the next."""
    input_weight: WritableWeight | None
    hidden_weight: WritableWeight | None
    biases: tuple[WritableWeight | None, ...]

    def initialise(self, orthogonal: Callable[[int, int], Tensor]) -> Iterator[tuple[WritableWeight, str]]:
        """Set each weight, and say how."""
        gains, offsets = zip(*(_PASSING if self.passes_on else _REMEMBERING)[self.kind], strict=True)
        hidden_gains = [_PASSING_HIDDEN_GAIN if self.passes_on else _HIDDEN_GAIN] * len(gains)
        for weight, scales in ((self.input_weight, gains), (self.hidden_weight, hidden_gains)):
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
            purpose = "gates that pass each input on" if self.passes_on else "an open forget gate"
            yield bias, f"zero, but for {purpose}" if any(offsets) else "zero"


def recurrences_in(nodes: list[Node], locked: Collection[str]) -> list[Recurrence]:
    below = _layers_below(nodes)
    is_deep = any(count + (recurrent_depth(node) or 1) >= _DEEP_STACK for node, count in below.items())
    found = []
    for node, count in below.items():
        cells = recurrent_cells(node)
        directions = len(cells) // (recurrent_depth(node) or 1)
        found += [
            Recurrence(
                node.op.removesuffix("_cell"),
                is_deep and count + index // directions > 0,
                writable(input_weight, locked),
                writable(hidden_weight, locked),
                tuple(writable(bias, locked) for bias in biases),
            )
            for index, (input_weight, hidden_weight, biases) in enumerate(cells)
        ]
    return found


def _layers_below(nodes: list[Node]) -> dict[Node, int]:
    """For the first call of each recurrent operator, how many recurrent layers its input has been through."""
    passed: dict[Value, int] = {}
    first_calls: dict[Value, tuple[Node, int]] = {}
    for node in nodes:
        count = max((passed.get(value, 0) for value in node.inputs), default=0)
        if cells := recurrent_cells(node):
            _, count = first_calls.setdefault(cells[0].input_weight, (node, passed.get(node.inputs[0], 0)))
            count += recurrent_depth(node) or 1
        passed.update(dict.fromkeys(node.outputs, count))
    return dict(first_calls.values())
