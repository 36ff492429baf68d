"""The clipping of the gradients does not do what was meant. Only `watch` sees this.

- It comes before `GradScaler.unscale_`, so that almost nothing is left once the scale is taken out.
- It comes after the optimiser's step, or before the backward pass, and so has no effect.
- It is so tight that SGD hardly moves the weights, and the run does not learn.

These are calls of `clip_grad_norm_`, by the script or by its trainer.
"""

from skipscope.diagnosis.check import Check, Fault, Harm, Message, Stage
from skipscope.diagnosis.collectors.loop import OFTEN, Clipping, IdleClipping
from skipscope.diagnosis.collectors.optimization import Optimization
from skipscope.trials.result import TrialResult

CHECK = Check(__name__, Stage.MISTAKE, explains=("lr_too_low", "not_learning", "slow_learning"))
STILL_SCALED = Message(
    Harm.DEFINITE,
    "The gradients are clipped to {{ limit|spec('g') }} while GradScaler's factor of {{ scale|number }} is "
    "still in them, so the optimiser gets them clipped to {{ (limit / scale)|number }}.",
    "Call scaler.unscale_(optimizer) before the clipping.",
)
NO_EFFECT = Message(
    Harm.MILD,
    "The clipping has no effect, since it does not come between the backward pass and the optimiser's step.",
    "Move it to just before optimizer.step().",
)
TOO_TIGHT = Message(
    Harm.UNUSUAL,
    "Clipping to {{ limit|spec('g') }} shrinks the gradient {{ (1 / kept)|number }}-fold, and the steps with "
    "it, so the weights hardly move.",
    "Raise the limit to about {{ (limit / kept)|spec('.1g') }}, which is the gradient's usual norm.",
)

_TIGHT = 0.01
"""Both for the fraction of the gradient that is kept, and for a limit once the scale is taken out."""
_ONLY_MEASURES = 1000
"""A call with such a limit is made for the norm that it returns."""


@CHECK.rule
def still_scaled(clip: Clipping) -> Fault | None:
    """The limit may have been multiplied by the scale, as PyTorch's manual allows."""
    if (
        clip.scale is None
        or clip.steps < OFTEN
        or clip.limit / clip.scale >= _TIGHT
        or (clip.kept or 0) > 0.1
    ):
        return None
    return STILL_SCALED.at(None, clip.line, limit=clip.limit, scale=clip.scale)


@CHECK.rule
def no_effect(clip: IdleClipping) -> Fault | None:
    return NO_EFFECT.at(None, clip.line) if clip.steps >= OFTEN and clip.limit < _ONLY_MEASURES else None


@CHECK.rule
def too_tight(result: TrialResult, clip: Clipping, optimization: Optimization) -> Fault | None:
    """An optimiser with an `eps` divides by the gradient's size, which undoes the clipping."""
    if not clip.kept or clip.kept > _TIGHT or optimization.largest("eps"):
        return None
    is_slow = result.features.get("small_update")
    return TOO_TIGHT.at(None, clip.line, limit=clip.limit, kept=clip.kept) if is_slow else None
