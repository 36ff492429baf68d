"""The risk score: the log-odds that a network fails at a customary rate, from its weights alone.

A network seldom fails for one reason alone: a little chaos, a narrow trunk and a large output add up. The
score is a weighted sum of these features:

    steps_to_fit: The output's standard deviation, divided by its change in one Adam step.
    low_snr: How far the part of that standard deviation which is not due to dropout lies below 0.1.
    low_output_std: How far all of it lies below 0.01, where gradients also differ much between inputs.
    tiny_update: How far the output's change in one Adam step lies below 0.001.
    logit_scale: The root mean square of the logits, above 2.
    nlc_clipped, log_nlc: The gain for small differences between inputs, divided by that for large ones.
    grad_norm_dispersion: The variance, over inputs, of the logarithm of the gradient's norm.
    low_width, depth: How far the layers are below 1,000 features, and the number of layers above three.

The weights, offsets and clamps are set by hand, for Adam at 3e-4 on MNIST. The score cannot see a run's rate
or length.
"""

import math
from dataclasses import dataclass, replace
from statistics import median

from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.response import Response
from skipscope.diagnosis.collectors.scores import WEIGHTS, log_odds, verdict_at
from skipscope.diagnosis.facts import collector
from skipscope.graph.layers import weight_layer
from skipscope.graph.topology import examples_are_nodes, numbers_per_input
from skipscope.results.records import Verdict

HIGH_DISPERSION = 0.4
"""At this standard deviation of their logarithms, the gradients of two inputs often differ twofold."""

WEAK_SIGNAL = ("steps_to_fit", "low_snr", "low_output_std", "tiny_update")

_WIDE_ANGLE = math.radians(10)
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
    score: float

    @property
    def contributions(self) -> dict[str, float]:
        return {name: WEIGHTS["risk"][name] * value for name, value in self.features.items()}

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


@collector
def risk_score(network: Network, response: Response | None) -> Risk:
    features = _features(network, response) if response else {}
    return Risk(features, log_odds("risk", features))


def _features(network: Network, response: Response) -> dict[str, float]:
    """Each is zero for a network that trains easily, and most grow by one with each factor of ten."""
    graph = network.graph
    is_graph = examples_are_nodes(graph)
    keeps_inputs_apart = network.is_normalised and network.body[-1].angle > _WIDE_ANGLE and network.has_skips
    fan_in = round(median([each.fan_in for each in filter(None, map(weight_layer, graph.rows))] or [0]))
    logit_rms = network.rows[network.head.logits].rms if network.head else 1.0
    takes_ids = network.input_std is None
    input_size = (
        (network.body[0].shape or (1,))[-1] if takes_ids else numbers_per_input(graph.sources[0]) or 1
    )
    if network.is_trained:  # it has learned to read its signal through the dropout
        response = replace(response, signal_fraction=1.0)
    elif is_graph:  # each step averages the noise over a whole graph
        response = replace(response, signal_fraction=max(response.signal_fraction, 1 / 2))
    elif network.has_mild_dropout:  # it is the noise of offsets, which training outgrows
        least = network.kept_by_dropout / (1 if network.is_shallow else 4)
        response = replace(response, signal_fraction=max(response.signal_fraction, least))
    # Few or small input features slow any network down. That is due to the data, so it is corrected for.
    scale_correction = min(max(_USUAL_INPUT_STD / (network.input_std or 1), 1), 4)
    size_correction = max(_USUAL_INPUT_SIZE / input_size, 1)
    update = _log(response.update_size * response.signal_fraction * size_correction * scale_correction)
    std = _log(response.output_std * scale_correction)
    signal_std = std + _log(response.signal_fraction) / 2
    nlc = 0.0 if response.nlc is None else _log(response.nlc)
    dispersion = response.log_grad_norm_std if math.isfinite(response.log_grad_norm_std) else 1.0
    if is_graph:  # a node's gradient grows with its degree
        dispersion = min(dispersion, HIGH_DISPERSION)
    features = {
        "steps_to_fit": max(std - update + 0.5, 0),
        "low_snr": 0 if keeps_inputs_apart else min(max(-signal_std - 1, 0), 1),
        "low_output_std": (not keeps_inputs_apart)
        * min(max(-std - 2, 0), 2)
        * min(dispersion / HIGH_DISPERSION, 1) ** 2,
        "tiny_update": max(-update - 3, 0) + max(-nlc - 2, 0) + (max(-std - 8, 0) if update < -3 else 0),
        "logit_scale": max(_log(logit_rms) - 0.3, 0),
        "nlc_clipped": min(max(nlc, 0), 0.5),
        "log_nlc": max(nlc, 0),
        "grad_norm_dispersion": dispersion**2,
        "low_width": max(3 - math.log10(max(response.width, fan_in)), 0),
        "depth": min(max(network.distinct_layers / 3 - 1, 0), 1),
    }
    return {name: features[name] for name in _AFTER_TRAINING} if network.is_trained else features


def _log(value: float) -> float:
    """A NaN comes from a gradient that overflowed."""
    return _LOG_LIMIT if math.isnan(value) else math.log10(min(max(value, 10**-_LOG_LIMIT), 10**_LOG_LIMIT))
