"""The two scores behind a verdict. `python -m benchmarks.survey.fit` fits the forecast's weights."""

import json
from pathlib import Path

from skipscope.results.records import Verdict

FILE = Path(__file__).with_name("weights.json")
WEIGHTS: dict[str, dict[str, float]] = json.loads(FILE.read_text(encoding="utf-8"))
"""For "risk" and "forecast", the intercept and the weight of each feature. "attention" says how much
uneven attention spreads the gradients of different inputs, for a verdict without weights."""
FAILING_LOGIT = 2.0
"""From these log-odds on, about nine in ten fail."""


def log_odds(regression: str, features: dict[str, float]) -> float:
    weights = WEIGHTS[regression]
    return weights["intercept"] + sum(weights[name] * value for name, value in features.items())


def verdict_at(score: float) -> Verdict:
    return "healthy" if score <= 0 else "at_risk" if score < FAILING_LOGIT else "failing"
