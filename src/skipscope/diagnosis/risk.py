"""The risk score: the log-odds that a network fails at a customary rate, from its weights alone.

A network seldom fails for one reason alone: a little chaos, a narrow trunk and a large output add up. The
score is a logistic regression on these features:

    steps_to_fit: The output's standard deviation, divided by its change in one Adam step.
    low_snr: How far the part of that standard deviation which is not due to dropout lies below 0.1.
    low_output_std: How far all of it lies below 0.01, where gradients also differ much between inputs.
    tiny_update: How far the output's change in one Adam step lies below 0.001.
    logit_scale: The root mean square of the logits, above 2.
    nlc_clipped, log_nlc: The gain for small differences between inputs, divided by that for large ones.
    grad_norm_dispersion: The variance, over inputs, of the logarithm of the gradient's norm.
    low_width, depth: How far the layers are below 1,000 features, and the number of layers above three.

The score cannot see a run's rate or length, so its weights are held close to a fit on MNIST at one rate.
"""

import math
from dataclasses import dataclass, replace

from skipscope.diagnosis.probe import Response
from skipscope.diagnosis.scores import WEIGHTS, log_odds, verdict_at
from skipscope.records import Verdict

HIGH_DISPERSION = 0.4
"""At this standard deviation of their logarithms, the gradients of two inputs often differ twofold."""

MILD_DROPOUT = 0.5
"""Dropouts that together keep more of the trunk's values than this cannot drown a signal for long."""

_CERTAIN = 5.0
"""The size of the score where a trial has decided."""
_OF_CHAOS = ("nlc_clipped", "log_nlc", "grad_norm_dispersion")
_AFTER_TRAINING = ("steps_to_fit", "tiny_update")
"""Training itself makes a network sensitive, uneven and confident, so only these features count after it."""
_USUAL_INPUT_SIZE, _USUAL_INPUT_STD = 784, 0.83
"""Those of standardised MNIST, to which other inputs are compared."""
_LOG_LIMIT = 40.0
"""Just past the range of float32, in powers of ten."""


@dataclass(frozen=True)
class Risk:
    features: dict[str, float]
    overruled: bool | None = None
    """Whether the weights are at fault, where a trial has shown it."""

    @property
    def contributions(self) -> dict[str, float]:
        return {name: WEIGHTS["risk"][name] * value for name, value in self.features.items()}

    @property
    def score(self) -> float:
        score = log_odds("risk", self.features)
        return score if self.overruled is None else max(score, _CERTAIN) if self.overruled else -_CERTAIN

    @property
    def verdict(self) -> Verdict:
        return verdict_at(self.score)

    @property
    def without_chaos(self) -> float:
        """The score of a network that is as sensitive to one input as to another, and nearly linear."""
        return self.score - sum(self.contributions.get(name, 0.0) for name in _OF_CHAOS)

    def dominated_by(self, *features: str) -> bool:
        """Whether there is a risk, and these features give a fifth of the sum or half the intercept."""
        part, whole = (
            sum(self.contributions.get(name, 0.0) for name in features),
            sum(self.contributions.values()),
        )
        return self.score > 0 and part >= min(-WEIGHTS["risk"]["intercept"] / 2, whole / 5)


@dataclass(frozen=True, kw_only=True)
class Design:
    """What the score needs to know of a network and its inputs, besides their response."""

    depth: int
    width: int
    """How many numbers a typical unit reads."""
    input_size: int
    input_std: float
    trained: bool
    examples_are_nodes: bool
    """The gradient of a graph's node grows with its degree, so that its dispersion is no fault."""
    kept_by_dropout: float
    keeps_inputs_apart: bool
    """Skip connections and norms bring the inputs to the head at a wide angle."""


def risk_score(response: Response, design: Design, *, logit_rms: float) -> Risk:
    """Each feature is zero for a network that trains easily, and most grow by one with each factor of ten.

    The offsets and clamps here are part of the fitted model, as the weights are.
    """
    if design.trained:  # it has learned to read its signal through the dropout
        response = replace(response, signal_fraction=1.0)
    elif design.examples_are_nodes:  # each step averages the noise over a whole graph
        response = replace(response, signal_fraction=max(response.signal_fraction, 1 / 2))
    elif design.kept_by_dropout > MILD_DROPOUT:  # it is the noise of offsets, which training outgrows
        fraction = max(response.signal_fraction, design.kept_by_dropout / 4)
        response = replace(response, signal_fraction=fraction)
    # Few or small input features slow any network down. That is due to the data, so it is corrected for.
    scale_correction = min(max(_USUAL_INPUT_STD / (design.input_std or 1), 1), 4)
    size_correction = max(_USUAL_INPUT_SIZE / design.input_size, 1)
    update = _log(response.update_size * response.signal_fraction * size_correction * scale_correction)
    std = _log(response.output_std * scale_correction)
    signal_std = std + _log(response.signal_fraction) / 2
    nlc = 0.0 if response.nlc is None else _log(response.nlc)
    dispersion = response.log_grad_norm_std if math.isfinite(response.log_grad_norm_std) else 1.0
    if design.examples_are_nodes:
        dispersion = min(dispersion, HIGH_DISPERSION)
    features = {
        "steps_to_fit": max(std - update + 0.5, 0),
        "low_snr": 0 if design.keeps_inputs_apart else min(max(-signal_std - 1, 0), 1),
        "low_output_std": (not design.keeps_inputs_apart)
        * min(max(-std - 2, 0), 2)
        * min(dispersion / HIGH_DISPERSION, 1) ** 2,
        "tiny_update": max(-update - 3, 0) + max(-nlc - 2, 0) + (max(-std - 8, 0) if update < -3 else 0),
        "logit_scale": max(_log(logit_rms) - 0.3, 0),
        "nlc_clipped": min(max(nlc, 0), 0.5),
        "log_nlc": max(nlc, 0),
        "grad_norm_dispersion": dispersion**2,
        "low_width": max(3 - math.log10(max(response.width, design.width)), 0),
        "depth": min(max(design.depth / 3 - 1, 0), 1),
    }
    return Risk({name: features[name] for name in _AFTER_TRAINING} if design.trained else features)


def _log(value: float) -> float:
    """A NaN comes from a gradient that overflowed."""
    return _LOG_LIMIT if math.isnan(value) else math.log10(min(max(value, 10**-_LOG_LIMIT), 10**_LOG_LIMIT))
