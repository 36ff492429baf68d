"""Different inputs come to look the same.

- The angle between them falls with depth, to a third or less and under 15°.
- The head reads a part of the signal that is the same for all inputs, such as a recurrent state after long
  padding.
- In a watched run, the angle at a layer falls from over 15° to under 1°, and the loss is no better than that
  of a constant guess.
- In a watched run, the embeddings of a contrastive or a self-distilled loss come within 2° of each other, or
  shrink to a point. Such a loss may then look excellent.
"""

import math

from skipscope.diagnosis.check import EDIT, NEW_WEIGHTS, Check, Fault, Harm, Message, Part, Stage
from skipscope.diagnosis.collectors.loop import LayerTrends
from skipscope.diagnosis.collectors.measured_pass import Signals
from skipscope.diagnosis.collectors.network import Network, std_between_inputs
from skipscope.diagnosis.collectors.response import Response
from skipscope.diagnosis.collectors.risk import WEAK_SIGNAL
from skipscope.diagnosis.collectors.suspicion import Blame
from skipscope.diagnosis.collectors.trial import FIRST_TRIAL
from skipscope.diagnosis.rules.loop.diverging import LOWER_RATE, RECOVERED
from skipscope.graph import ops
from skipscope.graph.topology import indexing_before
from skipscope.measurement import mean_angle
from skipscope.results.records import Fix, Sample
from skipscope.trials.objective_kind import ObjectiveKind

CHECK = Check(
    __name__, Stage.DEGREE, explains=("chaos", "rank_collapse", "vanishing_gradients"), is_repairable=True
)
PICKED_ALIKE = Message(
    Harm.DEGREE,
    "The part of {{ row|layer }} that the head reads is the same for all inputs: their mean angle is "
    "{{ angle|degrees }} there, and {{ row.angle|degrees }} over the whole signal.",
    "Read a position that has seen the input: a recurrent state at the last real token, and not after the "
    "padding. Or pool over the positions.",
)
ANGLE_FALLS = Message(
    Harm.DEGREE,
    "Inputs become {{ 'indistinguishable' if is_identical else 'hard to tell apart' }} at {{ row|layer }}: "
    "the mean angle falls from {{ start|degrees }} to {{ row.angle|degrees }}. {% if is_recurrent %}Each "
    "recurrent layer passes on only a part of its input, and adds the same biases to all."
    "{% elif kept is not none %}Each layer keeps {{ kept|percent }} of the variance between inputs, but adds "
    "the same offset to all.{% else %}Each activation turns them a little further towards one common "
    "direction.{% endif %}",
    "{{ 'shrink the branches' if has_skips else 'add skip connections, x+f(x)' }}.",
)
BECOMING_ALIKE = Message(
    Harm.MILD,
    "Inputs are becoming indistinguishable at {{ row|name }}: the mean angle between them has fallen from "
    "{{ before|degrees }} to {{ now|degrees }}." + RECOVERED,
    f"{LOWER_RATE} or the weight decay.",
)
EMBEDDINGS_ALIKE = Message(
    Harm.MILD,
    "The embeddings have collapsed at {{ row|name }}: {% if shrinkage %}they lie "
    "{{ shrinkage|spec(',.0f') }} times closer together than they did{% else %}the mean angle between them "
    "is only {{ now|degrees }}{% endif %}."
    "{{ ' One output for all inputs minimises this loss, so a low loss shows nothing.' if is_rewarded }}"
    + RECOVERED,
    "{% if is_rewarded %}Check what keeps them apart: a stopped gradient on the targets, a predictor with a "
    "batch norm in it, centred targets, or a term that pushes different inputs apart.{% else %}Lower the "
    "learning rate, normalise the embeddings, or choose easier negatives.{% endif %}",
    (EDIT, Fix(kind="add_norm")),
)

_OPEN_ANGLE, _ALIKE_EMBEDDINGS, _SHRUNK = math.radians(15), math.radians(2), 100
_FALL, _STEEP_FALL = 3, 10
_NARROW_ANGLE, _COLLAPSED_ANGLE, _IDENTICAL_ANGLE = math.radians(15), math.radians(1), 0.02
"""Where a fall counts, where it is complete, and where inputs are called indistinguishable."""
_ERASED_ANGLE = math.radians(0.05)
"""Adam may yet part inputs that are this close, but SGD does not. It counts whatever the risk score says."""
_NEAR_THE_END = 1.5
"""A collapse is placed no later than where the angle is within this factor of its last value."""
_LOSSY_LAYER = 0.8
"""If each layer keeps less of the variance, that explains a collapse better than the activations do."""
_CHAOTIC = 20


@CHECK.rule
def picked_features_alike(network: Network, signals: Signals) -> Fault | None:
    """The head reads a part of a sound signal, and that part is the same for all inputs."""
    value, row = network.features, network.body[-1]
    if not ((indexing := indexing_before(value)) and value.batch and value in signals.numbers):
        return None
    angle = mean_angle(value.batch.split(signals.numbers[value]))
    return (
        PICKED_ALIKE.at(row, indexing, angle=angle)
        if angle < _ERASED_ANGLE and row.angle > _COLLAPSED_ANGLE
        else None
    )


@CHECK.rule
def angle_falls(network: Network, blame: Blame | None, response: Response | None) -> Fault | None:
    first, last = network.body[0], network.body[-1]
    # A stack of recurrent layers is one row, so by the first row the angle may already have fallen.
    start = (network.profile.input_angle if first.op in ops.RECURRENT else None) or first.angle
    limit = max(min(_COLLAPSED_ANGLE, start / _STEEP_FALL), _NEAR_THE_END * last.angle)
    row = network.first_in_body(lambda row: row.angle <= limit)
    is_erased = last.angle < min(_ERASED_ANGLE, start / _STEEP_FALL) and last.rms > 0
    # Pooling, and chaos, narrow the angle of a signal that still tells the inputs apart.
    has_other_cause = (response and (response.nlc or 0) > _CHAOTIC) or "pool" in row.op or row.op == "mean"
    is_to_blame = blame and (blame.dominated_by(*WEAK_SIGNAL) or not has_other_cause)
    if not (is_erased or (is_to_blame and last.angle <= min(_NARROW_ANGLE, start / _FALL))):
        return None
    ratio = (std_between_inputs(row) / (std_between_inputs(first) or 1)) ** 2
    kept = network.factor_per_layer(first, row, ratio)
    return ANGLE_FALLS.at(
        row,
        start=start,
        kept=kept if kept < _LOSSY_LAYER else None,
        is_identical=row.angle < _IDENTICAL_ANGLE,
        is_recurrent=row.op in ops.RECURRENT,
        has_skips=network.has_skips,
    ).with_fixes(NEW_WEIGHTS, network.fix_of_design)


@CHECK.rule
def embeddings_collapse(trends: LayerTrends) -> Fault | None:
    last = next((each for each in reversed(trends.samples) if each.angle is not None), None)
    if last is None or last.angle is None or not trends.kind.learns_embeddings or _may_be_alike(trends):
        return None
    shrinkage = _shrinkage(trends, last)
    if not (last.angle <= _ALIKE_EMBEDDINGS or shrinkage >= _SHRUNK):
        return None
    return EMBEDDINGS_ALIKE.at(
        last.layer,
        Part.LOSS,
        Part.BACKWARD,
        now=last.angle,
        shrinkage=last.angle > _ALIKE_EMBEDDINGS and shrinkage,
        is_rewarded=not trends.kind.must_beat_constant,
    )


@CHECK.rule
def inputs_become_alike(trends: LayerTrends) -> Fault | None:
    """Values, and policies, may rightly be much the same for all inputs.

    So may a GAN's samples be in angle, if the data lie far from zero. They must have drawn together too.
    """
    is_adversarial = trends.kind is ObjectiveKind.ADVERSARIAL
    is_harmful = trends.kind.must_beat_constant or is_adversarial
    for each in trends.samples if is_harmful and not _may_be_alike(trends) else ():
        widest = trends.widest_angles.get(each.layer, 0.0)
        has_narrowed = each.angle is not None and each.angle < _COLLAPSED_ANGLE < _OPEN_ANGLE < widest
        if has_narrowed and not (is_adversarial and each.angle and _shrinkage(trends, each) < _SHRUNK):
            return BECOMING_ALIKE.at(each.layer, Part.OPTIMIZER, before=widest, now=each.angle)
    return None


def _shrinkage(trends: LayerTrends, sample: Sample) -> float:
    """How many times closer together the inputs lie than they did at their furthest."""
    spread = (sample.angle or 0) * (sample.rms or 0)
    return trends.widest_spreads.get(sample.layer, 0.0) / (spread or math.inf)


def _may_be_alike(trends: LayerTrends) -> bool:
    """Early on, a sound network may give all inputs the mean target. Later, the loss may tell them apart."""
    return trends.samples[0].step < 2 * FIRST_TRIAL or trends.beats_constant
