"""The log-odds that a whole run fails, from its first steps. They are a logistic regression on:

gain, lead: How far the loss lies below a constant guess's in the last third; the same, only where it does.
fall: How much the loss fell in that third.
length: The planned steps over the trial's.
small_update: How far the typical weight matrix has changed by less than 5%.
small_angle, risk: How far the features' angle lies below one radian, and the risk score, after the trial.
"""

import math
from contextlib import suppress
from statistics import fmean

import torch

from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.risk import Risk
from skipscope.diagnosis.collectors.scores import FAILING_LOGIT, log_odds
from skipscope.diagnosis.facts import Facts
from skipscope.results.records import Verdict
from skipscope.trials.constant_guess import ConstantGuess
from skipscope.trials.loss_curve import CLEAR_IMPROVEMENT, FAINT_IMPROVEMENT, LossCurve, has_fallen
from skipscope.trials.loss_graph import REPLAY_ERRORS, LossGraph, rolled
from skipscope.trials.objective_kind import ObjectiveKind
from skipscope.trials.training_setup import DEFAULT_STEPS, TrainingSetup

_UNEVEN = 0.9
"""Classes are of uneven size if their entropy is under this fraction of the most that it can be."""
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
_FAINT_UPDATE = 1e-6
"""A step of this size changes only the last digit of a weight in float32."""
_AT_RISK = FAILING_LOGIT / 4


def features(curve: LossCurve, end: Facts, update: float) -> dict[str, float]:
    """`end` describes the trained weights, and `update` is their typical change, relative to their size."""
    improvement = math.asinh(curve.relative_improvement() / FAINT_IMPROVEMENT)
    before, after = (max(1 - curve.relative_improvement(thirds_ago), 1e-3) for thirds_ago in (1, 0))
    network, risk = end[Network], end[Risk]
    last = network.body[-1]
    return {
        "gain": max(improvement, -4),
        "lead": max(improvement, 0),
        "fall": min(max(math.log(before / after), -1), 1),
        "length": math.log(min(max(end[TrainingSetup].schedule.steps / len(curve.losses), 1), _LONGEST)),
        "small_update": 0 if network.is_trained else min(max(-math.log10(update or 1e-9) - 1.3, 0), 3),
        "small_angle": min(max(-math.log10(last.angle or 1e-9), 0), 2) if last.finite else 2,
        "risk": math.asinh((risk.score if risk.features else 0) / 2),
    }


def score(curve: LossCurve, found: dict[str, float]) -> float:
    """It is never on the healthy side unless the guess was beaten."""
    odds = log_odds("forecast", found)
    return odds if curve.relative_improvement() > 0 else max(odds, _AT_RISK)


def verdict_by_steps(start: Facts, first_update: float) -> Verdict | None:
    """Where the loss measures no progress, only steps of an absurd size tell anything."""
    travel = first_update * start[TrainingSetup].schedule.steps
    return "at_risk" if travel < LEAST_TRAVEL or first_update > _DESTRUCTIVE_UPDATE else None


def verdict_without_guess(
    start: Facts, end: Facts, losses: list[float], first_update: float
) -> Verdict | None:
    """Trained weights are often tuned very gently. A large step may be borne, if it leaves some of them."""
    is_gentle = start[Network].is_trained and _FAINT_UPDATE < first_update < _GENTLE_UPDATE
    is_borne = _DESTRUCTIVE_UPDATE < first_update < 1 and fmean(losses[len(losses) // 2 :]) < losses[0]
    if not (is_gentle or is_borne) and (verdict := verdict_by_steps(start, first_update)):
        return verdict
    if start[ObjectiveKind].is_reinforcement:
        return "healthy" if _fits_first_batch(start, end) else None
    return "healthy" if any_fall_is_progress(start) and has_fallen(losses) else None


def _fits_first_batch(start: Facts, end: Facts) -> bool:
    """An agent's batches differ too much to be compared. An entropy bonus falls without use of the inputs."""
    before, after = (each[Network].profile.loss for each in (start, end))
    return before is not None and after is not None and 0 < before - after < 3 * _owed_to_inputs(end)


def any_fall_is_progress(start: Facts) -> bool:
    """Fresh weights may lower a supervised loss only by learning a constant. Trained ones are past that."""
    kind = start[ObjectiveKind]
    return kind.must_fall and (start[Network].is_trained or not kind.must_beat_constant)


def is_too_early(
    start: Facts, end: Facts, curve: LossCurve, found: dict[str, float], first_update: float
) -> bool:
    """Whether a sound run would have done no better in so few steps."""
    if start[Risk].verdict != "healthy" or curve.has_risen or verdict_by_steps(start, first_update):
        return False
    guess = start.get(ConstantGuess)
    few_examples = guess is not None and guess.examples_per_class * len(curve.losses) < _FEW_PER_CLASS
    if few_examples and first_update < _GENTLE_UPDATE and end[Risk].verdict == "healthy":
        return True
    if found["fall"] > _BRISK_FALL and end[Risk].verdict == "healthy" and use_of_inputs(end, curve) > 1 / 2:
        return True  # the outputs already follow the targets, and only their scale or offset is still wrong
    is_fine_tuning = start[Network].is_trained and first_update < _GENTLE_UPDATE / 10
    is_long = found["length"] > math.log(_LONGEST / 2) and end[Risk].verdict == "healthy"
    return is_fine_tuning or (is_long and (_will_catch_up(end, curve) or _starts_late(end, curve, found)))


def _will_catch_up(end: Facts, curve: LossCurve) -> bool:
    """Whether the loss, at its present pace, reaches the guess's early in the run. It may start far above."""
    pace, steps = (
        (curve.relative_improvement() - curve.relative_improvement(1)) / (len(curve.losses) / 3),
        end[TrainingSetup].schedule.steps,
    )
    least = FAINT_IMPROVEMENT if steps < DEFAULT_STEPS else FAINT_IMPROVEMENT / 4
    falls_steadily = (
        curve.relative_improvement(2) < curve.relative_improvement(1) < curve.relative_improvement() - least
    )
    return falls_steadily and -curve.relative_improvement() < pace * steps * _EARLY


def _starts_late(end: Facts, curve: LossCurve, found: dict[str, float]) -> bool:
    """Whether the trial was spent on how common each class is, as on text, but began to use the inputs."""
    if found["small_update"] or curve.relative_improvement() < -CLEAR_IMPROVEMENT:
        return False
    if (losses := end.get(LossGraph)) is None or curve.loss_headroom > _UNEVEN * math.log(losses.classes):
        return False
    return use_of_inputs(end, curve) > FAINT_IMPROVEMENT / 4


def use_of_inputs(end: Facts, curve: LossCurve) -> float:
    return _owed_to_inputs(end) / curve.loss_headroom


@torch.no_grad()
def _owed_to_inputs(end: Facts) -> float:
    """How much the loss rises when each example gets another's predictions."""
    if losses := end.get(LossGraph):
        with suppress(*REPLAY_ERRORS):  # a detector's loss selects by its predictions
            return float(losses(rolled(losses.predictions)) - losses())
    return 0.0
