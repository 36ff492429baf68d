"""Attention between the channels of each input, as in cross-covariance attention (El-Nouby et al. 2021).

A score is a sum over positions. Between inputs a and b its covariance is

    C = scale²·Σₛₜ K_q[as, bt]·K_k[as, bt].

The mean of Σⱼ Aⱼᵃ·Aⱼᵇ over a fixed sample of such scores multiplies the covariance of the values.
"""

from dataclasses import replace
from math import exp, log

import torch
from torch import Tensor

from skipscope.errors import UnsupportedError
from skipscope.theory.gaussian.quadrature import fixed_normal
from skipscope.theory.signal import Signal
from skipscope.theory.state import SATURATED_LOG_SCALE, by_input
from skipscope.theory.tangent import CovarianceMap, Link, derive

_DRAWS = 64


def compares_channels(query: Signal, key: Signal) -> bool:
    """Whether q·kᵀ sums over the positions of each input, for each pair of units."""
    layouts = query.layout, key.layout
    return query.shape == key.shape and all(
        each.unit.shape[-1] == 1 < each.unit.shape[-2]
        and each.position.numel() == each.position.shape[-1]
        and each.batch.axis < len(each.shape) - 2
        for each in layouts
    )


def channel_scores(query: Signal, key: Signal, scale: float) -> Tensor:
    """(inputs, draws, channels)"""
    q, k = query.pooled(), key.reindex(query.layout).pooled()
    gain = exp(min(SATURATED_LOG_SCALE, q.log_scale + k.log_scale)) * scale
    values, vectors = torch.linalg.eigh(_summed(q.second_moments() * k.covariance(), query).nan_to_num())
    noise = fixed_normal(len(values), _DRAWS * key.shape[-2])
    return (vectors * values.clamp_min(0).sqrt() * gain @ noise).view(len(values), _DRAWS, -1)


def effective_positions(query: Signal, key: Signal) -> float:
    """How many independent terms a score adds up. Positions that are alike count as one."""
    q, k = query.pooled(), key.reindex(query.layout).pooled()
    counts = query.layout.position_fractions * query.shape[-1]
    totals = (q.power.view(-1, len(counts)) @ counts) * (k.var.view(-1, len(counts)) @ counts)
    return float(totals.sum() / _summed(q.second_moments() * k.covariance(), query).trace())


def attend_channels(query: Signal, key: Signal, value: Signal, scale: float) -> Signal:
    """softmax(scale·q·kᵀ)·value"""
    if value.shape != key.shape or not compares_channels(value, key):
        raise UnsupportedError("its values are not laid out as its keys are")
    key, value = key.reindex(query.layout), value.reindex(query.layout)
    q, k, v, positions = query.pooled(), key.pooled(), value.pooled(), query.layout.positions

    def spread(between_inputs: Tensor) -> Tensor:
        return torch.kron(between_inputs.contiguous(), v.var.new_ones(positions, positions))[None]

    weights = channel_scores(query, key, scale).softmax(-1).transpose(0, 1)
    overlaps, third = weights @ weights.mT, weights.square() @ weights.mT
    overlap = spread(overlaps.mean(0))
    lag1 = v.map_lag1(lambda values: values * overlap.diagonal(dim1=1, dim2=2))
    state = v.mapped(lambda matrix, _: matrix * overlap, v.mean, lag1)
    # δout = Σⱼ Aⱼ·δscoreⱼ·(vⱼ − out)
    response = v.covariance() * spread((overlaps - third - third.mT + overlaps.square()).mean(0))

    def through_scores(partner: Tensor) -> CovarianceMap:
        def apply(matrix: Tensor, transpose: bool) -> Tensor:
            if transpose:
                total = by_input(matrix * response, positions).sum((0, 2, 4))
                return spread(total) * _counts(query) * partner
            return spread(_summed(matrix * partner, query)) * response

        return apply

    gain = log(scale**2 or 1e-300) + 2 * v.log_scale
    links: list[Link] = [
        (state.tangent, None, 0),
        (q.tangent, through_scores(k.covariance()), gain + 2 * k.log_scale),
        (k.tangent, through_scores(q.second_moments()), gain + 2 * q.log_scale),
    ]
    return query.with_state(
        replace(state, tangent=derive(state.shape, *links)).normalised(),
        replace(query.layout, group=query.layout.group.new_zeros([1] * len(query.shape))),
    )


def _counts(query: Signal) -> Tensor:
    """How many pairs of real positions each pair of points stands for."""
    counts = (query.layout.position_fractions * query.shape[-1]).repeat(query.context.inputs)
    return counts[:, None] * counts


def _summed(matrix: Tensor, query: Signal) -> Tensor:
    return by_input(matrix * _counts(query), query.layout.positions).sum((0, 2, 4))
