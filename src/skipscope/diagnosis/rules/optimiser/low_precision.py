"""Weights in half precision lose the optimiser's `eps`, or its updates.

- In float16, the usual `eps` of 1e-8 is zero, so Adam divides by zero.
- In float16 or bfloat16, most updates are so small that they round to nothing.
"""

import torch

from skipscope.diagnosis.check import Check, Fault, Harm, Message, Part, Stage
from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.optimization import Optimization
from skipscope.trials.result import TrialResult

CHECK = Check(__name__, Stage.MISTAKE, explains_all=True)
_USE_AUTOCAST = "Keep the weights in float32, and compute in half precision under torch.autocast."
LOST_EPS = Message(
    Harm.FATAL,
    "The weights are float16, in which the optimiser's eps of {{ eps|spec('g') }} is zero. Small gradients "
    "square to zero too, so the first step divides by zero.",
    f"{_USE_AUTOCAST} Or raise eps to 1e-4.",
)
LOST_UPDATES = Message(
    Harm.DEFINITE,
    "{{ unchanged|percent }} of the weights that had a gradient never changed{{ in_trial }}: they are in "
    "half precision, where updates this small round to nothing.",
    _USE_AUTOCAST,
)

_MOSTLY_UNCHANGED = 0.5
"""A fraction of the weights. Below it, bfloat16 trains about as well as float32."""


@CHECK.rule
def eps_is_lost(optimization: Optimization, network: Network) -> Fault | None:
    given = (each.settings.get("eps") for each in optimization.groups if each.trains_float16)
    eps = next(
        (each for each in given if isinstance(each, float) and each and not torch.tensor(each).half()), None
    )
    return LOST_EPS.at(network.first_row, Part.CAST, Part.OPTIMIZER, eps=eps) if eps else None


@CHECK.rule
def updates_are_lost(result: TrialResult, network: Network) -> Fault | None:
    if result.unchanged < _MOSTLY_UNCHANGED:
        return None
    return LOST_UPDATES.at(network.first_row, Part.CAST, Part.OPTIMIZER, unchanged=result.unchanged)
