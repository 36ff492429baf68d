"""What a recorded pass shows of a critic: a model that scores another's outputs, as a discriminator does."""

from collections import defaultdict
from collections.abc import Container, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from skipscope.graph import Node, Value, ops
from skipscope.graph.nodes import ancestors
from skipscope.replay import budget
from skipscope.replay.program import Program
from skipscope.replay.recording import Recording
from skipscope.replay.replay import Replay
from skipscope.trials.loss_graph import predictions_behind

_UNDECIDED = 0.5
"""A score that lies between the usual labels, and inside a hinge's margins."""


class FirstStep(NamedTuple):
    recordings: Sequence[Recording] = ()
    own: frozenset[int] = frozenset()
    """The ids of the weights that the run trains."""
    sense: int = 1
    """-1 if its steps raise the loss."""


def weights_behind(recording: Recording) -> set[int]:
    """The ids of those that it reads, and of the models that have made its data."""
    read = set(recording.whole.inputs)
    found = {key for key, value in recording.weights.items() if value in read}
    return found.union(*(origin.weights for each in read for origin in each.origins))


def weights_downstream(recording: Recording, own: Container[int]) -> set[int]:
    """The ids of the other weights through which the gradient passes on its way to the `own` ones."""
    ids = {value: key for key, value in recording.weights.items()}
    carrying, found = {value for value, key in ids.items() if key in own}, set()
    for node in (each for each in recording.whole.nodes if not carrying.isdisjoint(each.inputs)):
        carrying.update(each for each in node.outputs if each.requires_grad)
        if node.outputs[0].requires_grad:
            found |= _weights_of(node, ids)
    return {key for key in found if key not in own}


class ScorePulls:
    """Whether a step's loss raises a critic's scores (1) or lowers them (-1), by the weights of their layer.

    It is 0 where some go each way.
    """

    def __init__(self, step: FirstStep, critic: Container[int], maker: frozenset[int]) -> None:
        """`critic` and `maker` are the ids of the two models' weights."""
        self.node: Node | None = None
        """The operation that takes the loss of the scores."""
        self.is_one_each = True
        """Whether each example gets a single score from a layer."""
        pulls: dict[bool, dict[frozenset[int], list[Tensor]]] = defaultdict(lambda: defaultdict(list))
        for recording in (each for each in step.recordings if each.has_loss):
            ids = {value: key for key, value in recording.weights.items()}
            for score, gradient in self._gradients(recording).items():
                assert score.node
                if layer := frozenset(key for key in _weights_of(score.node, ids) if key in critic):
                    made = _made_rows(score, {value for value, key in ids.items() if key in maker}, maker)
                    pulls[True][layer].append(-step.sense * gradient[made].flatten())
                    pulls[False][layer].append(-step.sense * gradient[~made].flatten())
                    self.is_one_each &= gradient.numel() == len(gradient)
        self.on_made, self.on_others = (
            {layer: _common_sign(torch.cat(each)) for layer, each in pulls[side].items()}
            for side in (True, False)
        )

    @torch.enable_grad()
    def _gradients(self, recording: Recording) -> dict[Value, Tensor]:
        """The scores were not kept, so all get the same one."""
        predictions = predictions_behind(recording.whole.results)
        tail = Program.leading_to(recording.whole.results, predictions)
        self.node = next(
            (each for each in tail.nodes if ops.is_loss(each.op)), recording.whole.results[0].node
        )
        given = [each for each in tail.inputs if each not in predictions]
        if tail.hidden_node or tail.bytes > budget.PROBES or any(each.tensor is None for each in given):
            return {}
        scores = {
            each: torch.full(
                each.shape, _UNDECIDED, dtype=each.dtype, device="cpu", requires_grad=each.requires_grad
            )
            for each in predictions
        }
        known = {each: each.tensor for each in given if each.tensor is not None} | scores
        (loss,) = Replay({value: each.clone() for value, each in known.items()}).run(tail)
        free = {value: each for value, each in scores.items() if each.requires_grad and value.shape}
        found = torch.autograd.grad(loss, list(free.values()), materialize_grads=True)
        return dict(zip(free, found, strict=True))


def _weights_of(node: Node, ids: dict[Value, int]) -> set[int]:
    """A layer may compute its weight first, as a spectral norm does."""
    return {ids[each] for each in ancestors(each for each in node.inputs if not each.varies) if each in ids}


def _made_rows(score: Value, weights: set[Value], maker: frozenset[int]) -> Tensor:
    """Which examples the maker has made. Those may be joined with real ones for one call."""

    def is_made(value: Value) -> bool:
        behind = ancestors([value])
        origins = (origin for each in behind for origin in each.origins)
        return not weights.isdisjoint(behind) or any(each.weights & maker for each in origins)

    count = score.shape[0]
    for node in (each.node for each in ancestors([score]) if each.node and each.node.op == "cat"):
        sizes = [each.shape[0] for each in node.inputs]
        if sum(sizes) == node.outputs[0].shape[0] == count and any(made := list(map(is_made, node.inputs))):
            return torch.tensor(made, device="cpu").repeat_interleave(torch.tensor(sizes, device="cpu"))
    return torch.full((count,), is_made(score), device="cpu")


def _common_sign(pulls: Tensor) -> int:
    return int((pulls > 0).any()) - int((pulls < 0).any())
