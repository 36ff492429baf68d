"""A cheap look at eval mode, on a few inputs. Where it is plainly sound, the checks need no whole pass."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from skipscope.diagnosis.collectors.measured_pass import Signals
from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.passes import Passes, has_changed
from skipscope.diagnosis.facts import collector
from skipscope.errors import ModelError
from skipscope.graph import Value
from skipscope.graph.topology import may_index_examples
from skipscope.measurement.angles import root_mean_square as rms

_BATCHES = [2, 1, 3], [3, 1, 4]
"""They share their second example with the measured batch, but neither its neighbours nor the two ends."""
_SHARED = 1
CHANGED = 1e-3
"""An output has changed if it moves by this fraction of its spread over the examples."""


@dataclass(frozen=True)
class EvalScreen:
    """It exists only if eval mode gives an example the same output twice, beside different others."""

    difference: float | None
    """How far one example's features lie from those in training, relative to the spread between examples."""


@collector
def eval_screen(passes: Passes, network: Network, measured: Signals) -> EvalScreen | None:
    output, features = network.graph.output, network.features
    if not (output.batch and features.batch and _can_be_cut(passes)):
        return None
    trained = {value: value.batch.split(each) for value, each in measured.numbers.items() if value.batch}
    runs = [trained[output]] if output in trained else []
    with passes.probing(eval_mode=True):
        for examples in _BATCHES:
            if (found := _run(passes, [output, features], examples)) is None:
                break
            if any(_agree(earlier, found[output]) for earlier in runs):
                return EvalScreen(
                    _difference(trained[features], found[features]) if features in trained else None
                )
            runs.append(found[output])
    return None


def _difference(trained: Tensor, evaluated: Tensor) -> float:
    return rms(trained[_SHARED] - evaluated[_SHARED]) / (rms(trained - trained.mean(0)) or 1)


def _agree(first: Tensor, second: Tensor) -> bool:
    """Whether the shared example is the same in both, and the others, which were replaced, are not."""
    least = CHANGED * rms(second - second.mean(0))
    follows_inputs = least > 0 and has_changed(first[: len(second)], second, least)
    return follows_inputs and not has_changed(first[_SHARED], second[_SHARED], least)


def _can_be_cut(passes: Passes) -> bool:
    """Whether every index stays valid in a smaller batch, which a graph's edges or a list of boxes do not."""
    batch = passes.batch
    if batch.listed or batch.count <= max(map(max, _BATCHES)):
        return False
    is_per_example = all(batch.axis_in(each) or batch.is_mask(each) for each in batch.tensors)
    return is_per_example and not any(map(may_index_examples, passes.graph.recorded))


def _run(passes: Passes, values: list[Value], examples: list[int]) -> dict[Value, Tensor] | None:
    """Each value with the examples first."""
    try:
        found = passes.run(
            values, passes.batch.select(torch.tensor(examples, device="cpu")), other_noise=True
        )
    except ModelError:
        return None
    if not found.keys() >= set(values):
        return None
    return {
        value: replace(value.batch, count=len(examples)).split(tensor)
        for value, tensor in found.items()
        if value.batch
    }
