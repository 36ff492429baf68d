"""The log-odds that a whole run fails, from its first steps. They are a logistic regression on:

gain, lead: How far the loss lies below a constant guess's in the last third; the same, only where it does.
fall: How much the loss fell in that third.
length: The planned steps over the trial's.
small_update: How far the typical weight matrix has changed by less than 5%.
small_angle, risk: How far the features' angle lies below one radian, and the risk score, after the trial.
"""

import math
from dataclasses import dataclass, field
from statistics import fmean, stdev

import torch

from skipscope.diagnosis.evidence import Evidence
from skipscope.diagnosis.loss_graph import rolled
from skipscope.diagnosis.scores import FAILING_LOGIT, log_odds
from skipscope.diagnosis.training_setup import DEFAULT_STEPS
from skipscope.records import Verdict

FAINT_GAIN = 0.02
"""A gain this small is about as large as its own noise, in a trial's last steps."""
_UNEVEN = 0.9
"""Classes are of uneven size if their entropy is under this fraction of the most that it can be."""
CLEAR_GAIN = 0.3
"""Hardly any run fails once it has gained this much."""
_LONGEST = 30
"""Few of the survey's runs are more times a trial's length, so a longer run earns no more credit."""
_EARLY = 0.1
"""The fraction of a run that it may spend on reaching a constant guess."""
_BRISK_FALL = 0.2
"""Of the logarithm of the loss, from one third of a trial to the next."""
_FEW_PER_CLASS = 20
"""With fewer examples of each class, a sound run need not have beaten a constant guess."""
LEAST_TRAVEL, _GENTLE_UPDATE, _DESTRUCTIVE_UPDATE = 0.01, 0.1, 0.5
"""Relative to the weights: the least that a whole run must move them, and two sizes of one step."""
_AT_RISK = FAILING_LOGIT / 4


@dataclass
class LossCurve:
    """The losses of a trial so far, beside those of a constant guess."""

    room: float
    """How far the loss could fall below the guess's."""
    losses: list[float]
    constants: list[float] = field(default_factory=list)

    def gain(self, thirds_ago: int = 0) -> float:
        """The fraction of `room` by which the loss beat the guess's, in the last third of the steps."""
        gains = [
            (constant - loss) / self.room for constant, loss in zip(self.constants, self.losses, strict=True)
        ]
        width = max(len(gains) // 3, 1)
        return fmean(gains[max(len(gains) - (thirds_ago + 1) * width, 0) :][:width])

    @property
    def is_clear(self) -> bool:
        return self.gain() > CLEAR_GAIN

    @property
    def is_tied(self) -> bool:
        """Whether the gain is faint, and within two of its standard errors."""
        gains = [constant - loss for constant, loss in zip(self.constants, self.losses, strict=True)]
        last = gains[-max(len(gains) // 3, 2) :]
        error = stdev(last) / math.sqrt(len(last)) / self.room if len(last) > 1 else 0.0
        return self.gain() < min(2 * error, 2 * FAINT_GAIN)

    @property
    def has_stalled(self) -> bool:
        """Whether the loss has stopped falling, and has not beaten the guess's."""
        return self.gain() < FAINT_GAIN and self.gain() - self.gain(1) < FAINT_GAIN

    @property
    def has_risen(self) -> bool:
        return max(self.losses) > self.losses[0] + max(abs(self.losses[0]), self.room) / 2

    @property
    def is_catching_up(self) -> bool:
        """Whether the loss falls fast enough to pass the guess's in two more thirds."""
        gain, pace = self.gain(), self.gain() - self.gain(1)
        return not self.has_risen and pace > 2 * FAINT_GAIN and 2 * FAINT_GAIN - 2 * pace < gain < FAINT_GAIN


def features(curve: LossCurve, end: Evidence, update: float) -> dict[str, float]:
    """`end` describes the trained weights, and `update` is their typical change, relative to their size."""
    gain = math.asinh(curve.gain() / FAINT_GAIN)
    before, after = (max(1 - curve.gain(thirds_ago), 1e-3) for thirds_ago in (1, 0))
    return {
        "gain": max(gain, -4),
        "lead": max(gain, 0),
        "fall": min(max(math.log(before / after), -1), 1),
        "length": math.log(min(max(end.setup.schedule.steps / len(curve.losses), 1), _LONGEST)),
        "small_update": 0 if end.trained else min(max(-math.log10(update or 1e-9) - 1.3, 0), 3),
        "small_angle": min(max(-math.log10(end.body[-1].angle or 1e-9), 0), 2) if end.body[-1].finite else 2,
        "risk": math.asinh((end.risk.score if end.response else 0) / 2),
    }


def score(curve: LossCurve, found: dict[str, float]) -> float:
    """It is never on the healthy side unless the guess was beaten."""
    odds = log_odds("forecast", found)
    return odds if curve.gain() > 0 else max(odds, _AT_RISK)


def verdict_by_steps(start: Evidence, first_update: float) -> Verdict | None:
    """Where the loss measures no progress, only steps of an absurd size tell anything."""
    travel = first_update * start.setup.schedule.steps
    return "at_risk" if travel < LEAST_TRAVEL or first_update > _DESTRUCTIVE_UPDATE else None


def is_too_early(
    start: Evidence, end: Evidence, curve: LossCurve, found: dict[str, float], first_update: float
) -> bool:
    """Whether a sound run would have done no better in so few steps."""
    if start.risk.verdict != "healthy" or curve.has_risen or verdict_by_steps(start, first_update):
        return False
    guess = start.constant_guess
    few_examples = guess is not None and guess.examples_per_class * len(curve.losses) < _FEW_PER_CLASS
    if few_examples and first_update < _GENTLE_UPDATE and end.risk.verdict == "healthy":
        return True
    if found["fall"] > _BRISK_FALL and end.risk.verdict == "healthy" and _use_of_inputs(end, curve) > 1 / 2:
        return True  # the outputs already follow the targets, and only their scale or offset is still wrong
    is_fine_tuning = start.trained and first_update < _GENTLE_UPDATE / 10
    is_long = found["length"] > math.log(_LONGEST / 2) and end.risk.verdict == "healthy"
    return is_fine_tuning or (is_long and (_will_catch_up(end, curve) or _starts_late(end, curve, found)))


def _will_catch_up(end: Evidence, curve: LossCurve) -> bool:
    """Whether the loss, at its present pace, reaches the guess's early in the run. It may start far above."""
    pace, steps = (curve.gain() - curve.gain(1)) / (len(curve.losses) / 3), end.setup.schedule.steps
    least = FAINT_GAIN if steps < DEFAULT_STEPS else FAINT_GAIN / 4
    falls_steadily = curve.gain(2) < curve.gain(1) < curve.gain() - least
    return falls_steadily and -curve.gain() < pace * steps * _EARLY


def _starts_late(end: Evidence, curve: LossCurve, found: dict[str, float]) -> bool:
    """Whether the trial was spent on how common each class is, as on text, but began to use the inputs."""
    if found["small_update"] or curve.gain() < -CLEAR_GAIN:
        return False
    if (losses := end.losses) is None or curve.room > _UNEVEN * math.log(losses.classes):
        return False
    return _use_of_inputs(end, curve) > FAINT_GAIN / 4


@torch.no_grad()
def _use_of_inputs(end: Evidence, curve: LossCurve) -> float:
    """The fraction of the room by which the loss rises when each example gets another's predictions."""
    losses = end.losses
    return float(losses(rolled(losses.predictions)) - losses()) / curve.room if losses else 0.0
