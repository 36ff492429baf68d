"""Softmax attention.

The scores q·k are not averaged over many units, so they stay random at any width (Hron et al. 2020). The
result is K′ = E[A·K_v·Aᵀ]. That expectation has no closed form, and is integrated over a fixed sample of
Gaussian queries and keys with the predicted covariances.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import exp, log

import numpy as np
import torch
from torch import Tensor

from skipscope.errors import UnsupportedError
from skipscope.theory import covariance_maps
from skipscope.theory.channel_attention import attend_channels, channel_scores, compares_channels
from skipscope.theory.signal import Signal
from skipscope.theory.signal_layout import Shape, SignalLayout, constant_map
from skipscope.theory.state import SATURATED_LOG_SCALE, GaussianState
from skipscope.theory.tangent import Link, derive
from skipscope.theory.tensor_like import TensorLike

_EFFORT = 4e8  # multiplications to spend on one Monte Carlo average
_FEWEST_DRAWS, _MOST_DRAWS = 8, 64
_SOFT = 0.1  # with scores of less variance, the weights differ little between draws
_MOST_FEATURES = 32  # of a query: with more, a score is as good as Gaussian


@dataclass(frozen=True, eq=False)
class AttentionScores(TensorLike):
    """scale·q·kᵀ + bias, for queries (..., queries, d) and keys (..., keys, d)."""

    query: Signal
    key: Signal
    bias: Tensor
    """Broadcasts to `shape`, and is -inf where a key is masked."""
    shape: Shape
    scale: float = 1.0
    normalised: bool = False
    """Whether the softmax has been taken."""
    dropout: float = 0.0
    cap: float | None = None
    """If set, the product x is replaced by cap·tanh(x / cap) before the bias is added."""

    @property
    def natural_shape(self) -> Shape:
        return (*self.query.shape[:-1], self.key.shape[-2])

    def reshaped(self, shape: Shape) -> AttentionScores:
        if self.bias.numel() == 1:
            return replace(self, shape=shape, bias=self.bias.view(()))
        if shape == self.shape:
            return self
        return replace(self, shape=shape, bias=self.bias.expand(self.shape).reshape(shape))

    @cached_property
    def draws(self) -> tuple[Tensor, Tensor]:
        """Samples of the scores, (draws, inputs, queries, keys), and how many keys each grid cell holds.

        The second half of the draws mirrors the keys of the first, which cancels the error of first order.
        """
        query, key = self.query, self.key
        last = len(query.shape) - 1
        if (
            query.layout.batch != key.layout.batch
            or query.layout.batch.axis >= last - 1
            or any(each.layout.position.shape[last] > 1 for each in (query, key))
        ):
            raise UnsupportedError("it is not attention between the positions of each input")
        inputs, size = query.context.inputs, min(query.shape[-1], _MOST_FEATURES)
        q, k = query.pooled(), key.pooled()
        gain = exp(min(SATURATED_LOG_SCALE, q.log_scale + k.log_scale)) * self.scale
        half = self._count(gain**2 * query.shape[-1] * float(q.power.mean() * k.var.mean())) // 2
        queries, keys = (
            _deviations(each, half * size, seed).view(inputs, -1, half, size).permute(2, 0, 1, 3)
            for seed, each in enumerate((q, k))
        )
        random = (queries + q.mean.view(inputs, -1, 1)) @ keys.mT * (gain * (query.shape[-1] / size) ** 0.5)
        totals = (
            queries.sum(-1, True) * (query.shape[-1] / size) ** 0.5
            + q.mean.view(inputs, -1, 1) * query.shape[-1]
        )
        shared = totals * k.mean.view(inputs, 1, -1) * gain
        prior, members = self._prior(2 * half)
        scores = torch.stack([shared + random, shared - random], 1).flatten(0, 1)
        return (scores if self.cap is None else (scores / self.cap).tanh() * self.cap) + prior, members

    def _count(self, score_var: float) -> int:
        context, keys = self.query.context, self.key.layout.positions
        if context.quick:
            alike = self.bias.ndim < 3 or self.bias.shape[-3] == 1  # the heads
            return 2 if score_var < _SOFT and alike and keys == self.key.shape[-2] else _FEWEST_DRAWS
        cost = context.inputs**2 * self.query.layout.positions * keys**2
        return int(min(_MOST_DRAWS, max(_FEWEST_DRAWS, _EFFORT / cost)))

    def _prior(self, count: int) -> tuple[Tensor, Tensor]:
        """The bias between grid cells. Successive draws take it from different heads and real positions."""
        layout, context = self.query.layout, self.query.context
        bias = context.followed(layout.per_input(self.reshaped(self.natural_shape).bias.cpu()))
        positions = layout.per_input(layout.position)[0, ..., 0]
        keys = layout.per_input(self.key.layout.position)[0, ..., 0]
        rows = np.broadcast_shapes(positions.shape, bias.shape[1:-1], (*keys.shape[:-1], 1))
        positions = positions.expand(rows).flatten()
        order, counts = positions.argsort(stable=True), positions.bincount()
        repeats = min(count, int(counts.max()))
        picked = order[
            counts.cumsum(0) - counts + ((torch.arange(repeats)[:, None] + 0.5) / repeats * counts).long()
        ]
        index = tuple(map(torch.from_numpy, np.unravel_index(picked.numpy(), rows)))
        total = self.key.shape[-2]
        bias = bias.expand(-1, *rows, total)[:, *index].double()  # type: ignore[index]
        keys = keys[..., None, :].expand(*rows, total)[index].expand_as(bias)
        weights = (bias - bias.amax(-1, keepdim=True)).exp().nan_to_num(0)
        prior = bias.new_zeros(*bias.shape[:-1], self.key.layout.positions).scatter_add_(-1, keys, weights)
        members = torch.zeros_like(prior).scatter_add_(-1, keys, (weights > 0).double())
        members = members.sum((0, 1, 2)) / members.count_nonzero((0, 1, 2)).clamp_min(1)
        return prior.log().transpose(0, 1)[torch.arange(count) % repeats], members.clamp_min(1)

    def features(self) -> Tensor:
        """A draw for each input, at the scale of the real tensor."""
        if compares_channels(self.query, self.key):
            scores = channel_scores(self.query, self.key, self.scale)
            return (scores.softmax(-1) if self.normalised else scores).flatten(1)
        scores, members = self.draws
        if self.normalised:
            scores = scores.softmax(-1) / (members * (1 - self.dropout)).sqrt()
            scores *= (scores.shape[-1] / self.key.shape[-2]) ** 0.5
        return scores.nan_to_num(0, neginf=0).transpose(0, 1).flatten(1)


def attend(scores: AttentionScores, value: Signal, shape: Shape) -> Signal:
    """softmax(scores)·value"""
    query, key = scores.query, scores.key
    if compares_channels(query, key) and not scores.dropout and scores.bias.numel() == 1:
        return attend_channels(query, key, value, scores.scale)
    drawn, members = scores.draws
    if value.layout.batch != key.layout.batch or value.layout.position.shape[-1] > 1:
        raise UnsupportedError("it is not attention between the positions of each input")
    at_keys = SignalLayout(
        value.shape, key.layout.batch, key.layout.position, value.layout.unit, constant_map(shape)
    )
    value = value.reindex(at_keys)

    weights = drawn.softmax(-1).nan_to_num(0)
    mix = covariance_maps.mean_sandwich(weights)
    squares = weights.square().mean(0)
    noise = squares / members * scores.dropout / (1 - scores.dropout)

    def per_input(values: Tensor, by: Tensor) -> Tensor:
        return (by @ values.view(len(by), -1, 1)).view(1, -1)

    def mix_with_dropout(matrix: Tensor, transpose: bool) -> Tensor:
        result = mix(matrix, transpose)
        if not scores.dropout:
            return result
        added = per_input(matrix.diagonal(dim1=1, dim2=2), noise.mT if transpose else noise)
        result.diagonal(dim1=1, dim2=2).add_(added)
        return result

    values = value.state
    if values.lag1_variogram is not None:
        fraction = (1 / members).repeat(query.context.inputs)
        values = values.smoothed(values.lag1_variogram * (1 - fraction), key.layout.positions, fraction)
    state = values.mapped(mix_with_dropout, per_input(values.mean, weights.mean(0)))
    q, k = query.pooled(), key.pooled()
    if q.lag1_variogram is not None:  # neighbouring queries get different attention weights
        weight_noise = (weights.var(0) * values.var.view(len(squares), 1, -1)).sum(-1).view(1, -1)
        decorrelation = (q.lag1_variogram / q.var).nan_to_num(0).clamp_max(1)
        state = replace(state, lag1_variogram=weight_noise.minimum(state.var) * decorrelation)
    links: list[Link] = [(state.tangent, None, 0)]
    if q.tangent or k.tangent:
        # δout = Σₜ Aₜ·δscoreₜ·(vₜ − out), and only differences between keys change the weights.
        centre = covariance_maps.sandwich(torch.eye(key.layout.positions) - weights.mean((0, 2))[:, None])
        centred_values = centre(values.covariance(), False)
        sensitivity = (1 - squares.sum(-1)).view(-1).clamp_min(0)  # a saturated softmax no longer responds
        damp = covariance_maps.scaled_both(sensitivity[None].sqrt())
        gain = log(query.shape[-1] * scores.scale**2 or 1e-300) + 2 * values.log_scale
        rough = covariance_maps.mean_sandwich(weights[:2]) if query.context.quick else mix
        by_query = damp(rough(centred_values * centre(k.covariance(), False), False), False)
        queries = damp(q.second_moments(), False)

        def by_key(matrix: Tensor, transpose: bool) -> Tensor:
            if transpose:
                return centre(rough(matrix * queries, True) * centred_values, True)
            return rough(centre(matrix, False) * centred_values, False) * queries

        links += [(q.tangent, by_query, gain + 2 * k.log_scale), (k.tangent, by_key, gain + 2 * q.log_scale)]

    layout = query.layout.with_new_units(shape, query.layout.position)
    return value.with_state(replace(state, tangent=derive(state.shape, *links)).normalised(), layout)


def _deviations(state: GaussianState, units: int, seed: int) -> Tensor:
    """Draws of the state less its mean: (points, units), at the state's stored scale."""
    covariance = state.covariance()[0]
    covariance.diagonal().add_(1e-10 * state.var.mean() + 1e-300)
    factor, failed = torch.linalg.cholesky_ex(covariance)
    if failed and covariance.isfinite().all():
        values, vectors = torch.linalg.eigh(covariance)
        factor = vectors * values.clamp_min(0).sqrt()
    return factor @ _noise(len(factor), units, seed)


@lru_cache(maxsize=4)
def _noise(points: int, units: int, seed: int) -> Tensor:
    return torch.randn(points, units, generator=torch.Generator().manual_seed(seed)).double()
