"""The numbers that reach the first weights are far from unit scale.

- They are too large, as raw pixels are.
- One feature is so large that it hides the others.
- They hardly vary between examples.
"""

from torch import Tensor

from skipscope.diagnosis.check import Check, Fault, Harm, Message, Part, Stage
from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.risk import Risk
from skipscope.graph import Node
from skipscope.graph.layers import learned_weight, recurrent_cells
from skipscope.measurement.angles import root_mean_square as rms
from skipscope.trials.result import TrialResult

CHECK = Check(
    __name__,
    Stage.MISTAKE,
    after="label_leak",
    explains=(
        "unbalanced_loss",
        "oversized_head",
        "exploding_activations",
        "saturated_units",
        "vanishing_activations",
        "token_collapse",
        "collapse",
        "chaos",
        "rank_collapse",
        "vanishing_gradients",
        "slow_learning",
    ),
    is_repairable=True,
)
_STANDARDISE = "Standardise the inputs, each feature to a mean of 0 and a standard deviation of 1."
LARGE = Message(
    Harm.UNUSUAL,
    "The inputs reach {{ row|layer }} at a scale of {{ size|number }}, where its weights expect about 1."
    "{% if feature is not none %} Feature {{ feature }} is at {{ largest|number }}, and hides the "
    "others.{% endif %}",
    _STANDARDISE,
)
SMALL = Message(
    Harm.UNUSUAL,
    "The inputs vary by only ±{{ std|number }} at {{ row|layer }}, where its weights expect about 1.",
    _STANDARDISE,
)

_LARGE, _HUGE = 5, 50
_SMALL, _TINY = 0.02, 1e-3
"""Past the first of each pair, the inputs' scale explains a failure. Past the second, it foretells one."""
_EXTREME = 500
"""With larger inputs, a network that learns does so far less than it could."""
_ROUNDING = 1e-6


@CHECK.rule
def far_from_unit_scale(network: Network, risk: Risk, result: TrialResult | None) -> Fault | None:
    """Of several inputs, the first that foretells trouble."""
    layers = (node for node in network.graph.rows if learned_weight(node) or recurrent_cells(node))
    found = [
        fault
        for node in layers
        for value in node.inputs
        if value.signal and not value.weighted and value.batch and value.tensor is not None
        if (fault := _fault_of(network, risk, node, value.batch.split(value.tensor).float()))
    ]
    return min(found, key=lambda each: each.harm == Harm.UNUSUAL, default=None)


def _fault_of(network: Network, risk: Risk, node: Node, inputs: Tensor) -> Fault | None:
    size, std, is_at_risk = rms(inputs), rms(inputs - inputs.mean(0)), risk.verdict != "healthy"
    row, places = network.rows[node], (Part.LOADER, node)
    if size <= _LARGE:
        if not _ROUNDING * size < std < _SMALL:  # or else all examples share this input, such as the time
            return None
        return SMALL.at(row, *places, std=std).with_harm(Harm.SUSPECT, std < _TINY and is_at_risk)
    features, saturates = network.body[-1].rms, bool(network.saturated_row or recurrent_cells(node))
    columns = inputs.flatten(0, -2).square().mean(0).sqrt() if inputs.ndim in (2, 3) else inputs.new_ones(1)
    feature = int(columns.argmax()) if columns.max() > _HUGE * columns.median() else None
    is_suspect = (
        feature is not None
        or (size > _HUGE and (features > _LARGE or saturates or std < size / _LARGE))
        or (is_at_risk and (saturates or _LARGE < features < _LARGE * size))
    )
    fault = LARGE.at(row, *places, size=size, feature=feature, largest=float(columns.max()))
    return fault.with_harm(Harm.DEFINITE if size > _EXTREME else Harm.SUSPECT, is_suspect)
