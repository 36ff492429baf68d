"""The risk score: the log-odds that a network fails a short training trial.

A network seldom fails for one reason alone: a little chaos, a narrow trunk and a large output add up. The
score is a logistic regression on ten features, whose weights and method docs/findings.md gives.
"""

import math
from dataclasses import dataclass, replace

from skipscope.diagnosis.probe import Response
from skipscope.records import Verdict

WEIGHTS = {
    "steps_to_fit": 5.0,
    "low_snr": 3.8,
    "low_output_std": 4.4,
    "tiny_update": 0.4,
    "logit_scale": 2.9,
    "nlc_clipped": 4.6,
    "log_nlc": 2.1,
    "grad_norm_dispersion": 5.7,
    "low_width": 2.2,
    "depth": 1.2,
}
INTERCEPT = -9.6
FAILING_LOGIT = 2.0
"""From this score on, about nine networks in ten fail."""
HIGH_DISPERSION = 0.4
"""At this standard deviation of their logarithms, the gradients of two inputs often differ twofold."""

_CERTAIN = 5.0
_AFTER_TRAINING = ("steps_to_fit", "tiny_update")
"""Training itself makes a network sensitive, uneven and confident, so only these features count after it."""
_TRIAL_INPUT_SIZE, _TRIAL_INPUT_STD = 784, 0.83
"""Those of standardised MNIST, on which the trial runs."""
_LOG_LIMIT = 40.0
"""Just past the range of float32, in powers of ten."""


@dataclass(frozen=True)
class Risk:
    """Each feature's contribution to the score."""

    contributions: dict[str, float]
    overruled: bool | None = None
    """Whether the weights are at fault, where a trial has shown it."""

    @property
    def score(self) -> float:
        score = sum(self.contributions.values()) + INTERCEPT
        return score if self.overruled is None else max(score, _CERTAIN) if self.overruled else -_CERTAIN

    @property
    def verdict(self) -> Verdict:
        return "healthy" if self.score <= 0 else "at_risk" if self.score < FAILING_LOGIT else "failing"

    def dominated_by(self, *features: str) -> bool:
        """Whether there is a risk, and these features give a fifth of the sum or half the intercept."""
        part = sum(self.contributions.get(name, 0.0) for name in features)
        return self.score > 0 and part >= min(-INTERCEPT / 2, sum(self.contributions.values()) / 5)


def risk_score(
    response: Response, *, logit_rms: float, depth: int, input_size: int, input_std: float, trained: bool
) -> Risk:
    """Each feature is zero for a network that trains easily, and most grow by one with each factor of ten.

    The offsets and clamps here are part of the fitted model, as the weights are.
    """
    if trained:  # it has learned to read its signal through the dropout
        response = replace(response, signal_fraction=1.0)
    # Few or small input features slow any network down. That is due to the data, so it is corrected for.
    scale_correction = min(max(_TRIAL_INPUT_STD / (input_std or 1), 1), 4)
    size_correction = max(_TRIAL_INPUT_SIZE / input_size, 1)
    update = _log(response.update_size * response.signal_fraction * size_correction * scale_correction)
    std = _log(response.output_std * scale_correction)
    signal_std = std + _log(response.signal_fraction) / 2
    nlc = 0.0 if response.nlc is None else _log(response.nlc)
    dispersion = response.log_grad_norm_std if math.isfinite(response.log_grad_norm_std) else 1.0
    features = {
        "steps_to_fit": max(std - update + 0.5, 0),
        "low_snr": min(max(-signal_std - 1, 0), 1),
        "low_output_std": min(max(-std - 2, 0), 2) * min(dispersion / HIGH_DISPERSION, 1) ** 2,
        "tiny_update": max(-update - 3, 0) + max(-nlc - 2, 0) + (max(-std - 8, 0) if update < -3 else 0),
        "logit_scale": max(_log(logit_rms) - 0.3, 0),
        "nlc_clipped": min(max(nlc, 0), 0.5),
        "log_nlc": max(nlc, 0),
        "grad_norm_dispersion": dispersion**2,
        "low_width": max(3 - math.log10(response.width), 0),
        "depth": min(max(depth / 3 - 1, 0), 1),
    }
    return Risk({name: WEIGHTS[name] * features[name] for name in (_AFTER_TRAINING if trained else WEIGHTS)})


def _log(value: float) -> float:
    """A NaN comes from a gradient that overflowed."""
    return _LOG_LIMIT if math.isnan(value) else math.log10(min(max(value, 10**-_LOG_LIMIT), 10**_LOG_LIMIT))
