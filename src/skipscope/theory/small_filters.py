"""BatchNorm straight after a convolution whose filters read only a few channels.

Such a filter is a few numbers at any width. One whose weights nearly cancel sees only the differences between
neighbours, and BatchNorm scales those up to full size. So on average the two layers whiten the signal.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import exp, log, sqrt

import torch
from torch import Tensor

from skipscope.graph.elementwise import Function
from skipscope.theory.batch_statistics import (
    BatchPoints,
    batch_variance,
    inverse_variance,
    plus_eps,
    standardise,
    tangent_after,
)
from skipscope.theory.context import Context
from skipscope.theory.gaussian.quadrature import EVEN_NODES, EVEN_WEIGHTS
from skipscope.theory.patches import Patches
from skipscope.theory.state import GaussianState
from skipscope.theory.tangent import derive

_WHITENED_FEATURES = 2560  # sampled for each position


@dataclass(frozen=True)
class FirstFilters:
    """They read the inputs, so the covariance of what they read is known in full, even on a coarse grid."""

    patches: Patches
    weight_var: float

    def standardise(self, state: GaussianState, batch: BatchPoints, eps: float) -> GaussianState:
        mean, covariance = self.patches.batch_moments()
        values, vectors = torch.linalg.eigh(covariance)
        total = max(values.sum().item() + eps / self.weight_var, 1e-200)
        fractions = values.clamp_min(0)[None] / total
        gain, loss = inverse_variance(fractions, 1)
        gains = (gain - loss * fractions).clamp_min(0)
        result = self.patches.mapped(lambda each: (each - mean) @ (vectors * gains.sqrt())).moments(
            _WHITENED_FEATURES
        )
        power = float(result.var[0] @ batch.weights) or 1
        result = replace(result, log_scale=0).times(sqrt(float((gains * fractions).sum()) / power))
        log_gain = log(gain.item() / total / self.weight_var)
        return replace(result, tangent=tangent_after(state, batch, log_gain))


@dataclass(frozen=True)
class GroupedFilters:
    """Those of a depthwise or grouped convolution."""

    smooth: GaussianState
    """The part of the result that comes from each filter's mean over its kernel positions."""
    channels: int
    """How many channels a filter reads."""
    kernel: int
    """How many positions it reads."""
    power_covariance: Tensor | None
    """That of `relative_power_covariance`, for the channels that it reads."""

    def standardise(self, state: GaussianState, batch: BatchPoints, eps: float) -> GaussianState:
        """The variances of the smooth part and of the rest are χ² between units, so each has its own gain."""
        smooth, inputs = self.smooth.rebased(state.log_scale), batch.context.inputs
        whole, low = (
            (batch_variance(each, batch.weights) * batch.weights).view(inputs, -1).sum(1)
            for each in (state, smooth)
        )
        total, top = plus_eps(whole.sum(), state.log_scale, eps)
        parts = torch.stack([low.minimum(whole), (whole - low).clamp_min(0)], 1)
        parts *= exp(2 * state.log_scale - top) / total.clamp_min(1e-200)
        fractions, counts = parts.sum(0), self.channels * parts.new_tensor([1, self.kernel - 1])
        gain, loss = inverse_variance(fractions[None], counts)
        gains = (gain - loss * fractions)[0]
        of_smooth, of_rest = gains.tolist()

        def combined(whole: Tensor, low: Tensor) -> Tensor:
            return (whole - low).clamp_min_(0).mul_(of_rest).add_(low, alpha=of_smooth)

        state = GaussianState(
            torch.zeros_like(state.mean),
            combined(state.var, smooth.var),
            combined(state.variogram, smooth.variogram),
            state.map_lag1(lambda values: combined(values, smooth.lag1_or_zero)),
            state.log_scale,
            derive(state.shape, (state.tangent, None, log(gains @ counts / counts.sum()))),
        )
        kept = max(0.0, 1 - float(gains @ fractions)) / max(1e-9, 1 - float(fractions.sum()))
        result = standardise(state, batch, eps * kept)
        return self._with_unequal_units(result, parts * gains, counts, batch.context)

    def _with_unequal_units(
        self, state: GaussianState, parts: Tensor, counts: Tensor, context: Context
    ) -> GaussianState:
        """`parts` holds each input's smooth part and its rest, as fractions of the batch's variance.

        Where one input is strong in a channel, so is that channel's norm, and so strong inputs gain less.
        Each filter also prefers either the smooth inputs or the rough ones.
        """
        if not parts.sum(0).all():
            return state
        parts = parts / parts.sum()
        shares, fractions = parts.sum(1), parts.sum(0)
        spread, balance = 2 * (1 / counts).sum(), fractions.prod()
        preference = ((parts / fractions).diff()[:, 0] / shares).nan_to_num(0, 0, 0)
        covariance = torch.outer(preference, preference) * (spread * balance**2 / (1 + spread * balance))
        if self.power_covariance is not None:
            own = self.power_covariance / self.channels
            weights = shares * context.inputs / (context.batch_size or context.inputs)
            gains = (-own @ weights).exp()
            gains = (gains / (gains @ shares)).repeat_interleave(state.shape[-1] // context.inputs)
            state = state.weighted(gains.sqrt()[None])
            centring = torch.eye(len(shares)) - weights
            covariance += centring @ own @ centring.T
        return replace(state, power_covariance=covariance)


def relative_power_covariance(state: GaussianState, function: Function, fractions: Tensor) -> Tensor:
    """Over the units of `function` of a state: the covariance of the inputs' variances, each over its mean.

    A unit that is shifted upwards for one input lets more of that input through. This is the first term of
    the Hermite series for that. `fractions` is each position's weight within an input.
    """
    std, inputs = state.var[0].sqrt(), state.shape[-1] // len(fractions)
    values = function((state.mean[0, :, None] + std[:, None] * EVEN_NODES) * state.scale)
    weights = fractions.repeat(inputs)
    squares = (values - weights @ values @ EVEN_WEIGHTS / inputs).square() * weights[:, None]
    powers = (squares @ EVEN_WEIGHTS).view(inputs, -1).sum(1, keepdim=True)
    slopes = ((squares @ (EVEN_WEIGHTS * EVEN_NODES) / std).view(inputs, -1) / powers).nan_to_num(0, 0, 0)
    blocks = state.covariance().view(inputs, len(fractions), inputs, -1)
    return torch.einsum("apb,ap->ab", torch.einsum("apbq,bq->apb", blocks, slopes), slopes)
