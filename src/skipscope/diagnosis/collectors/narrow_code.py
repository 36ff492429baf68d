"""An autoencoder's loss cannot fall to zero, so its progress is judged by what its code can hold."""

import math

import torch

from skipscope.diagnosis.collectors.network import Network
from skipscope.graph.topology import numbers_per_input, restores_input
from skipscope.results.records import Verdict
from skipscope.trials.loss_curve import CLEAR_IMPROVEMENT, LossCurve

_MOST_EXAMPLES = 128
_LOSSY = 0.7
"""A code that can hold less of the inputs' variance than this is what limits the loss."""


def verdict_with_code(network: Network, curve: LossCurve, forecast: Verdict | None) -> Verdict | None:
    """The forecast takes a narrow layer for a risk, and expects the whole headroom to be within reach."""
    if curve.has_risen or (share := _share_held(network)) >= _LOSSY:
        return forecast
    if curve.relative_improvement() > CLEAR_IMPROVEMENT * share:
        return "healthy"
    return forecast if curve.has_stalled else None


def _share_held(network: Network) -> float:
    """That of the inputs' variance in as many principal components as the code has numbers. Otherwise 1."""
    source = network.graph.sources[0]
    if not (source.signal and source.batch and source.tensor is not None and restores_input(network.graph)):
        return 1.0
    widths = (numbers_per_input(node.outputs[0]) for node in network.rows if node.trunk)
    examples = source.batch.split(source.tensor.detach())[:_MOST_EXAMPLES]
    if (code := min(filter(None, widths), default=math.inf)) >= len(
        examples
    ) or not examples.isfinite().all():
        return 1.0
    rows = examples.reshape(len(examples), -1).cpu().float()
    variances = torch.linalg.svdvals(rows - rows.mean(0)).square()
    return float(variances[: int(code)].sum() / variances.sum()) if variances.any() else 1.0
