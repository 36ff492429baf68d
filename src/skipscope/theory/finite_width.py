"""How far the angle of a real, finite network deviates from the infinite-width one.

A layer's mean square is a part that the inputs share plus a part in which they differ, and 1 − cos θ is the
fraction in the second. Each part is a sum over n units, so each layer multiplies it by noise. The variance
of that noise is 2/n for the shared part, which has rank 1, and 2/(n·rank) for the other. Under a ReLU only
half the units count. 1/rank grows by about 1/n a layer, and once it is near 1, ln θ falls by 1/n a layer
(Jakub and Nica 2023). Nonlinearities and biases pull the angle back towards its infinite-width value.

What B inputs share is their mean, which also holds 1/B of their differences. That matters at large angles.
Where this mean differs between positions, its rank is above 1, and its noise is that much weaker.

This file simulates that random walk of two numbers through the graph, for a fixed sample of seeds.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from math import acos, exp, expm1, log, pi, sin, sqrt

import numpy as np
import torch

from skipscope.graph import Value, ops
from skipscope.graph.elementwise import Function
from skipscope.graph.layers import WEIGHT_OPS, learned_weight, norm, uses_batch_statistics
from skipscope.theory import subgrid
from skipscope.theory.attention_scores import AttentionScores
from skipscope.theory.channel_attention import compares_channels
from skipscope.theory.constants import single_number
from skipscope.theory.gaussian.marginal import Array
from skipscope.theory.gaussian.piecewise import PiecewiseLinear
from skipscope.theory.gaussian.quadrature import at_nodes
from skipscope.theory.propagate import NodeResult, release_inputs
from skipscope.theory.rules.normalisation import centres_each_channel
from skipscope.theory.rules.pooling import LINEAR_POOLS
from skipscope.theory.signal import Signal
from skipscope.theory.state import by_input

_SEEDS, _QUICK_SEEDS = 1000, 400
_FINGERPRINT = torch.tensor([-7.3, -1.1, -0.2, 0.4, 1.7, 9.1], dtype=torch.float64, device="cpu")
_AVERAGES = ops.PRODUCTS | {*LINEAR_POOLS, "mean", "scaled_dot_product_attention"}
_TINY = 1e-200  # keeps logarithms and quotients finite
_RESOLVED = 1e-6  # the least fraction of the power whose square survives rounding
_MOST_INVERSE_WIDTH = 0.3  # the expansion in 1/n does not hold for narrower layers
_LEAST_ACTIVE = 0.1  # the fraction of units that count, lest a saturated activation give unbounded noise


@dataclass(frozen=True, slots=True)
class _Walk:
    log_power: float
    distance: float
    """1 − cos θ at infinite width, less the part that lies in the mean of the batch."""
    shared: Array
    distinct: Array
    """For each seed, the two parts of the power over their infinite-width values."""
    inverse_rank: float = 0.0
    """What finite width has added to 1/rank of the differences between inputs."""
    radial_loss: float = 0.0
    """How much of the differences has turned into differences of length, as a logarithm."""
    positions: int = 1
    """The rank is taken to grow as the square root of their number."""
    shared_noise: float = 1.0
    """The variance that a layer adds to each part, over that in a dense network."""
    units_alike: bool = False
    """Whether a norm has given all channels one mean and one variance, so that they are activated alike."""

    @property
    def power(self) -> Array:
        return (1 - self.distance) * self.shared + self.distance * self.distinct


class FiniteWidth:
    def __init__(self, quick: bool) -> None:
        self.seeds = _QUICK_SEEDS if quick else _SEEDS
        self.ones = np.ones(self.seeds)
        self.integrals: dict[Hashable, tuple[float, float, float]] = {}
        self.walks: dict[Value, _Walk] = {}
        self.random = np.random.default_rng(0)
        self.noise = self.random.standard_normal(64 * self.seeds)

    def pass_through(self, result: NodeResult) -> None:
        """For an operation with no row: its outputs deviate as its first signal does, unless measured."""
        walk = next((self.walks[value] for value in result.node.inputs if value in self.walks), None)
        if result.unsupported:
            release_inputs(result.node, self.walks)
        elif walk:
            self._store(result, self._selected(result, walk))

    def _selected(self, result: NodeResult, walk: _Walk) -> _Walk:
        """A part of the units, such as the values of a fused projection, deviates more than the whole."""
        before, after = next(iter(result.call.operands.values()), None), result.output
        if not (result.node.op in ops.MOVES and isinstance(before, Signal) and isinstance(after, Signal)):
            return walk
        added = 1 / _width(after) - 1 / _width(before)
        return self._add_width_noise(walk, added, 0.0) if added > 0 and all(after.shape) else walk

    def _store(self, result: NodeResult, walk: _Walk) -> None:
        self.walks.update(dict.fromkeys(result.node.outputs, walk))
        release_inputs(result.node, self.walks)

    def band(self, result: NodeResult, angles: Array, log_rms: float) -> tuple[float, float, float]:
        """The 5th, 50th and 95th percentile over seeds of a row's mean angle. `angles` holds each pair's."""
        signal, pairs = result.output, max(1, angles.size - len(angles))
        angle = float(angles.sum() / pairs)
        if not isinstance(signal, Signal) or not angle > 0:
            self.pass_through(result)
            return angle, angle, angle
        pair_distances = 2 * np.sin(angles / 2) ** 2
        outside_mean = 1 - 1 / _batch_size(signal)
        whole = min(1 / outside_mean, max(_TINY, float(pair_distances.sum()) / pairs))
        distance = min(1 - 1e-9, whole * outside_mean)
        ideal = _Walk(2 * log_rms, distance, self.ones, self.ones, positions=signal.layout.positions)
        ideal = replace(ideal, shared_noise=_shared_noise(signal))
        if result.unsupported:  # measured on this seed's own weights
            self._store(result, ideal)
            return angle, angle, angle
        operands = result.call.operands.items()
        parents = [self.walks[key] for key, each in operands if key in self.walks and not _is_statistic(each)]
        inverse_rank = _inverse_rank(pair_distances) / sqrt(ideal.positions)
        walk = self._advance(result, signal, parents or [ideal], ideal, inverse_rank)
        self._store(result, walk)

        distances = np.sort(whole * walk.distinct / walk.power)
        # At a low rank the pairs' cosines are unequal, which moves their mean angle away from a right angle.
        mean_angle = angle * exp(-walk.inverse_rank / 4 * sin(2 * angle) / (2 * angle))
        percentiles = distances[[self.seeds // 20, self.seeds // 2, -self.seeds // 20]].tolist()
        low, median, high = (min(pi, mean_angle * _angle(each) / _angle(whole)) for each in percentiles)
        return low, median, high

    def _advance(
        self, result: NodeResult, signal: Signal, parents: list[_Walk], ideal: _Walk, inverse_rank: float
    ) -> _Walk:
        op, first = result.node.op, parents[0]
        units = _width(signal)
        ideal = replace(ideal, radial_loss=first.radial_loss)
        same_rank = replace(ideal, inverse_rank=first.inverse_rank)
        if centres_each_channel(result.node):
            walk = self._centred(result, signal, first, same_rank) if ideal.positions > 1 else same_rank
            return self._add_width_noise(walk, 1 / units / _batch_size(signal), inverse_rank)
        if "norm" in op or (op in ("mul", "div") and any(map(_is_statistic, result.call.operands.values()))):
            return replace(
                same_rank, shared=first.shared / first.power, distinct=first.distinct / first.power
            )
        scales = op in ("mul", "div", "neg") and sum(value.varies for value in result.node.inputs) == 1
        if signal.source and op in ops.ELEMENTWISE and not scales and len({*map(id, parents)}) == 1:
            return self._activated(signal, first, ideal, units, inverse_rank)
        if op == "mul" and len(parents) == 2:
            return _product(*parents, ideal=ideal)
        if op in ("cat", "stack") and len(parents) > 1:  # as a sum, but with no cross terms
            return _sum(parents, ideal)[0]
        if op in ("add", "sub", "lerp") and len(parents) > 1:
            walk, overlap, shared_overlap = _sum(parents, ideal)
            random = shared_overlap / max(_TINY, overlap) if ideal.positions > 1 else 1.0
            return self._add_width_noise(walk, overlap / units, inverse_rank, random)
        if op in _AVERAGES and (channels := _attended_channels(result)):
            # The mean over a head's channels is the same in all of them, and so counts as one unit.
            common = exp(min(0.0, parents[-1].log_power - ideal.log_power - log(channels)))
            inverse_width = (1 + common**2 * (channels - 1)) / signal.layout.unit.numel()
            walk = _mix_in_constant_or_noise(parents[-1], ideal)
            return self._add_width_noise(walk, inverse_width, inverse_rank)
        if op in _AVERAGES and not learned_weight(result.node):
            # What is left of an average over positions is a part of the power that has noise of its own.
            lost = -expm1(min(0.0, ideal.log_power - parents[-1].log_power))
            return self._add_width_noise(_averaged(parents[-1], ideal), lost / units, inverse_rank, 0.0)
        walk = _mix_in_constant_or_noise(first, ideal)
        walk = replace(walk, units_alike=first.units_alike and op in ops.COPIES)
        has_weights = op in WEIGHT_OPS or op == "embedding"
        return self._add_width_noise(walk, 1 / units, inverse_rank) if has_weights else walk

    def _centred(self, result: NodeResult, signal: Signal, parent: _Walk, walk: _Walk) -> _Walk:
        """A norm takes away each channel's offset and scale, in which seeds differ most.

        What inputs still share after an InstanceNorm is a pattern over positions, which deviates as before.
        """
        shared = self._factor(2 * walk.shared_noise / signal.layout.unit.numel())
        uniform = _has_uniform_affine(result)
        if uniform and not uses_batch_statistics(result.node):
            cosine = 1 - walk.distance / (1 - 1 / _batch_size(signal))
            pattern = max(0.0, cosine) / (1 - walk.distance)
            shared *= 1 - pattern + pattern * parent.shared / parent.distinct
        return replace(walk, shared=shared, units_alike=uniform)

    def _activated(
        self, signal: Signal, parent: _Walk, ideal: _Walk, units: int, inverse_rank: float
    ) -> _Walk:
        """The contraction of 1 − cos θ lies between its value at a tiny angle and at this one."""
        root, function = signal.chain
        if piecewise := PiecewiseLinear.of(function):
            limit, order, growth = 0.0, 0.5, 1.0
            fourth = piecewise.gain**2 + 4 * (piecewise.odd * piecewise.even) ** 2
            active = piecewise.gain**2 / max(_TINY, fourth)
        else:
            state = root.state
            moments = float(state.mean.mean()), sqrt(max(0.0, float(state.var.mean())))
            mean, std = (float(f"{each * state.scale:.2g}") for each in moments)  # so that layers share them
            key = mean, std, *function(_FINGERPRINT.clone()).tolist()
            if key not in self.integrals:
                self.integrals[key] = _smooth_response(function, mean, std)
            order, (limit, growth, active) = 1.0, self.integrals[key]
        contraction = min(0.0, log(ideal.distance / parent.distance) - limit)
        before = parent.distinct / parent.power
        after = before * np.exp(contraction * (np.minimum(before, 1 / parent.distance) ** order - 1))
        after = np.minimum(after, 1 / ideal.distance)
        power = parent.power ** min(growth, 1)
        shared = power * np.maximum(1 - ideal.distance * after, 1e-9) / (1 - ideal.distance)
        added = parent.inverse_rank * exp(2 * order * contraction)
        walk = replace(ideal, shared=shared, distinct=power * after, inverse_rank=added)
        inverse_width = (1 / max(active, _LEAST_ACTIVE) - 1) / units
        inverse_width /= _batch_size(signal) if parent.units_alike else 1
        # The rest of what inputs share is the mean of an activation, which is the same in every unit.
        fixed = float(root.state.mean.square().mean() / (root.state.power.mean() + _TINY))
        random = min(1.0, max(0.0, 1 - parent.distance - fixed) / (1 - ideal.distance))
        random *= min(1.0, parent.shared_noise / ideal.shared_noise)
        return self._add_width_noise(walk, inverse_width, inverse_rank, random)

    def _add_width_noise(
        self, walk: _Walk, inverse_width: float, ideal_inverse_rank: float, random: float = 1.0
    ) -> _Walk:
        """One more sum over finitely many units. They differ in the fraction `random` of the shared part."""
        size = min(_MOST_INVERSE_WIDTH, max(0.0, inverse_width))
        inverse_rank = min(1.0, ideal_inverse_rank + walk.inverse_rank)
        per_direction = size / sqrt(walk.positions)
        growth = 1 + inverse_rank + 6 * inverse_rank**2 - 32 * inverse_rank**2 / (3 + inverse_rank**2)
        var = 2 * size * walk.shared_noise
        along = 1 - per_direction * (1 - walk.distance)  # one direction changes only the length
        return replace(
            walk,
            shared=_bounded(walk.shared * self._factor(var * random)),
            distinct=_bounded(walk.distinct * self._factor(var * inverse_rank) * along),
            inverse_rank=walk.inverse_rank + per_direction * max(0.0, growth),
            radial_loss=walk.radial_loss - log(along),
        )

    def _factor(self, var: float) -> Array:
        """Noise of mean 1."""
        start = self.random.integers(len(self.noise) - self.seeds)
        half = self.noise[start : start + self.seeds // 2] * sqrt(var)
        return np.exp(np.concatenate([half, -half]) - var / 2)


def _attended_channels(result: NodeResult) -> int:
    """How many channels each head averages, in attention between channels. Otherwise 0."""
    query, key, *_ = *result.call.operands.values(), None
    if isinstance(query, AttentionScores):
        query, key = query.query, query.key
    if isinstance(query, Signal) and isinstance(key, Signal) and compares_channels(query, key):
        return key.shape[-2]
    return 0


def _is_statistic(operand: object) -> bool:
    """Whether it is the mean or the variance over units in a norm that is written by hand."""
    return isinstance(operand, Signal) and operand.layout.unit.numel() == 1 and operand.chain[0].state.fixed


def _has_uniform_affine(result: NodeResult) -> bool:
    """Whether a norm's gain and bias are the same for all units."""
    layer = norm(result.node)
    assert layer
    values = (result.call.operands[each] for each in (layer.weight, layer.bias) if each)
    return all(isinstance(each, torch.Tensor) and single_number(each) is not None for each in values)


def _batch_size(signal: Signal) -> int:
    return signal.context.batch_size or signal.context.inputs


def _width(signal: Signal) -> int:
    """The units less 1, which gives the next order in 1/n. That of a dense ReLU network needs 4."""
    return max(1, signal.layout.unit.numel() - (1 if signal.layout.positions > 1 else 4))


def _shared_noise(signal: Signal) -> float:
    """n/2 times the variance of ln(shared / distinct) over n Gaussian units. It is at most that of rank 1.

    With K in blocks for the batch's mean (m) and the differences from it (d), over all positions, this is
    |Kₘₘ|² / tr(Kₘₘ)² − 2·|Kₘd|² / (tr Kₘₘ·tr Kdd) + |Kdd|² / tr(Kdd)².
    What varies within the cells of a coarse grid has a high rank, so it counts only in the traces.
    """
    layout = signal.layout
    if layout.positions == 1:
        return 1.0
    weights, groups = layout.position_fractions.numpy(), layout.group_fractions.numpy()
    resolved, within = signal.state.second_moments(), subgrid.within_cells(signal.state, layout)
    resolved.diagonal(dim1=1, dim2=2).sub_(within)
    moments = by_input(resolved, layout.positions).numpy()
    inputs = moments.shape[1]
    with_mean = moments.mean(1, keepdims=True)
    of_mean = with_mean.mean(3, keepdims=True)
    unresolved = float(groups @ within.numpy().reshape(len(groups), inputs, -1).mean(1) @ weights)
    power, shared = (
        float(groups @ np.einsum("gapap->gp", each) @ weights) / each.shape[1] for each in (moments, of_mean)
    )
    power, shared = power + unresolved, shared + unresolved / inputs
    if not _RESOLVED * power < shared < (1 - _RESOLVED) * power:
        return 1.0
    whole, mixed, own = (
        float(groups @ (np.square(each) @ weights).mean((1, 3)) @ weights)
        for each in (moments, with_mean - of_mean, of_mean)
    )
    distinct = power - shared
    noise = own / shared**2 - 2 * mixed / (shared * distinct) + (whole - own - 2 * mixed) / distinct**2
    return min(1.0, max(_RESOLVED, noise))


def _bounded(values: Array) -> Array:
    return np.minimum(np.maximum(values, 1e-100), 1e100)


def _smooth_response(function: Function, mean: float, std: float) -> tuple[float, float, float]:
    """Of an activation: the logarithm of its contraction of a tiny 1 − cos θ, the exponent with which its
    power follows its input's, and the fraction of units that count."""
    stds = std * torch.tensor([1, 1.01], dtype=torch.float64)  # for a finite difference
    _, weights, values, slopes = at_nodes(function, torch.full_like(stds, mean), stds)
    (out, out_if_wider), (slope_power, _), (fourth, _) = (
        ((weights * each).sum(1) + _TINY).tolist() for each in (values**2, slopes**2, slopes**4)
    )
    limit = log(slope_power / out) + log(mean**2 + std**2 + _TINY)
    return limit, log(out_if_wider / out) / (2 * log(1.01)), slope_power**2 / fourth


def _mix_in_constant_or_noise(parent: _Walk, ideal: _Walk) -> _Walk:
    """What lowers the angle adds a constant that inputs share. What raises it adds noise."""
    odds = (ideal.distance / (1 - ideal.distance)) / (parent.distance / (1 - parent.distance))
    shared = min(odds, 1) * parent.shared + 1 - min(odds, 1)
    distinct = parent.distinct / max(odds, 1) + (1 - 1 / max(odds, 1)) * parent.power
    inverse_rank = parent.inverse_rank / max(odds, 1) ** 2
    return replace(ideal, shared=shared, distinct=distinct, inverse_rank=inverse_rank)


def _averaged(parent: _Walk, ideal: _Walk) -> _Walk:
    """An average keeps what the positions have in common, and with it all the noise of the shared part."""
    exponent = sqrt(min(parent.positions, ideal.shared_noise / parent.shared_noise))
    shared = parent.power * (parent.shared / parent.power) ** exponent
    return replace(_mix_in_constant_or_noise(parent, ideal), shared=_bounded(shared))


def _sum(parents: list[_Walk], ideal: _Walk) -> tuple[_Walk, float, float]:
    """The walk of a sum, and the fractions of the noise in its distinct and shared parts from cross terms."""
    top = max(parent.log_power for parent in parents)
    powers = np.array([exp(parent.log_power - top) for parent in parents])
    distances = np.array([parent.distance for parent in parents])
    shared, distinct = (part / part.sum() for part in (powers * (1 - distances), powers * distances))
    # What a branch has gained on the trunk counts by the square of its fraction of the sum.
    gains = np.array([(parent.inverse_rank, parent.radial_loss) for parent in parents])
    inverse_rank, radial_loss = gains.min(0) + distinct**2 @ (gains - gains.min(0))
    rescale = exp(distinct @ gains[:, 1] - radial_loss)
    walk = replace(
        ideal,
        shared=shared @ [parent.shared for parent in parents],
        distinct=distinct @ [parent.distinct for parent in parents] * rescale,
        inverse_rank=inverse_rank,
        radial_loss=radial_loss,
    )
    own = max(shared @ shared, shared**2 @ [parent.shared_noise for parent in parents] / ideal.shared_noise)
    return walk, 1 - distinct @ distinct, max(0.0, 1 - own)


def _product(first: _Walk, second: _Walk, *, ideal: _Walk) -> _Walk:
    fraction = first.distance / (first.distance + second.distance)
    distinct = fraction * first.distinct * second.power + (1 - fraction) * second.distinct * first.power
    inverse_rank = fraction * first.inverse_rank + (1 - fraction) * second.inverse_rank
    # The rest of the product's mean over the batch is that of its differences, and deviates as those do.
    of_means = min(1.0, (1 - first.distance) * (1 - second.distance) / (1 - ideal.distance))
    shared = of_means * first.shared * second.shared + (1 - of_means) * distinct
    return replace(ideal, shared=_bounded(shared), distinct=_bounded(distinct), inverse_rank=inverse_rank)


def _inverse_rank(pair_distances: Array) -> float:
    """tr(K²) / tr(K)² of the differences between inputs."""
    pair_distances = pair_distances / (pair_distances.max() + _TINY)
    rows = pair_distances.sum(0) / len(pair_distances)
    centred = rows[:, None] + rows - rows.sum() / len(rows) - pair_distances
    return float(np.vdot(centred, centred) / (centred.trace() ** 2 + _TINY))


def _angle(distance: float) -> float:
    return sqrt(2 * distance) if distance < 1e-6 else acos(1 - min(distance, 2))
