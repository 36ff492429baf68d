"""How far the angle of a real, finite network strays from the infinite-width one.

A layer's power is what the inputs share plus what sets them apart, and 1 − cos θ is the second's share. Each
part is a sum over n units, so each layer multiplies it by noise: of variance 2/n for the shared part, which
is one direction, and 2·purity/n for the other, where 1/purity counts its directions. Under a ReLU only half
the units count. The purity itself grows by about 1/n a layer, and once it is near 1, ln θ falls by 1/n a
layer (Jakub and Nica 2023). Nonlinearities and biases pull the angle back.

This file follows that random walk of two numbers through the graph, for a fixed sample of seeds.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import acos, exp, log, pi, sqrt

import numpy as np
import torch
from numpy.typing import NDArray

from skipscope.gaussian import Kink
from skipscope.gaussian.quadrature import nodes, with_slopes
from skipscope.graph import Value, ops
from skipscope.graph.layers import WEIGHT_OPS, uses_batch_statistics
from skipscope.theory.propagate import Step
from skipscope.theory.signal import Signal

Array = NDArray[np.float64]

_SEEDS = 1000
_TINY = 1e-200


@dataclass(frozen=True, slots=True)
class _Walk:
    log_power: float
    apart: float
    """1 − cos θ at infinite width."""
    common: Array
    distinct: Array
    """For each seed, the two parts of the power over their infinite-width values."""
    purity: float = 0.0
    """What finite width has added to the purity."""
    turned: float = 0.0
    """How much of the differences has turned into differences of length, as a logarithm."""

    @property
    def power(self) -> Array:
        return (1 - self.apart) * self.common + self.apart * self.distinct


class FiniteWidth:
    def __init__(self) -> None:
        self.walks: dict[Value, _Walk] = {}
        self.random = np.random.default_rng(0)
        self.noise = self.random.standard_normal(64 * _SEEDS)

    def carry(self, step: Step) -> None:
        """For an operation with no row: its outputs stray as its first signal does."""
        walk = next((self.walks[value] for value in step.node.inputs if value in self.walks), None)
        if walk:
            self._keep(step, walk)

    def _keep(self, step: Step, walk: _Walk) -> None:
        self.walks.update(dict.fromkeys(step.node.outputs, walk))
        for value in step.node.inputs:
            if value.users[-1] is step.node:
                self.walks.pop(value, None)

    def band(self, step: Step, angles: Array, log_rms: float) -> tuple[float, float, float]:
        """The 5th, 50th and 95th percentile over seeds of a row's mean angle. `angles` holds each pair's."""
        signal, pairs = step.state, max(1, angles.size - len(angles))
        angle = float(angles.sum() / pairs)
        if not isinstance(signal, Signal) or not angle > 0:
            self.carry(step)
            return angle, angle, angle
        gaps = 2 * np.sin(angles / 2) ** 2
        apart = min(1 - 1e-9, max(_TINY, gaps.sum() / pairs))
        ones = np.ones(_SEEDS)
        ideal = _Walk(2 * log_rms, apart, ones, ones)
        parents = [self.walks[value] for value in step.node.inputs if value in self.walks]
        walk = self._advance(step, signal, parents or [ideal], ideal, _purity(gaps, signal))
        self._keep(step, walk)

        strayed = np.sort(apart * walk.distinct / walk.power)[[_SEEDS // 20, _SEEDS // 2, -_SEEDS // 20]]
        uneven = exp(-walk.purity / 4)  # few directions make unequal angles, whose mean is under their rms
        low, median, high = (min(pi, angle * uneven * _angle(each) / _angle(apart)) for each in strayed)
        return low, median, high

    def _advance(
        self, step: Step, signal: Signal, parents: list[_Walk], ideal: _Walk, purity: float
    ) -> _Walk:
        op, first = step.node.op, parents[0]
        units = max(1, signal.layout.unit.numel() - 4)  # which gives the next order in 1/n for ReLU
        ideal = replace(ideal, turned=first.turned)
        if uses_batch_statistics(step.node):
            return self._shaken(replace(ideal, purity=first.purity), 1 / units / signal.plan.inputs, purity)
        if "norm" in op:
            return replace(
                ideal,
                common=first.common / first.power,
                distinct=first.distinct / first.power,
                purity=first.purity,
            )
        if signal.source and op in ops.ELEMENTWISE and len({*map(id, parents)}) == 1:
            return self._activated(signal, first, ideal, units, purity)
        if op == "mul" and len(parents) == 2:
            return _product(*parents, ideal=ideal)
        if op in ("add", "sub", "cat", "lerp", "stack") and len(parents) > 1:
            walk, overlap = _sum(parents, ideal)
            return self._shaken(walk, overlap / units, purity)
        walk = _diluted(first, ideal)
        return self._shaken(walk, 1 / units, purity) if op in WEIGHT_OPS or op == "embedding" else walk

    def _activated(self, signal: Signal, parent: _Walk, ideal: _Walk, units: int, purity: float) -> _Walk:
        """The contraction of 1 − cos θ lies between its value at a tiny angle and at this one."""
        root, function = signal.chain
        if kink := Kink.of(function):
            limit, order, growth = 0.0, 0.5, 1.0
            active = kink.gain**2 / max(_TINY, kink.gain**2 + 4 * (kink.odd * kink.even) ** 2)
        else:
            field = root.field
            mean = field.mean.mean().expand(2) * field.scale
            deviation = field.var.mean().sqrt() * field.scale * torch.tensor([1, 1.01])
            points, weights = nodes(mean, deviation)
            values, slopes = with_slopes(function, mean[:, None] + deviation[:, None] * points)
            (out, more), (steep, _), (fourth, _) = (
                ((weights * each).sum(1) + _TINY).tolist() for each in (values**2, slopes**2, slopes**4)
            )
            limit = log(steep / out) + log((mean[0] ** 2 + deviation[0] ** 2).item() + _TINY)
            order, growth, active = 1.0, log(more / out) / (2 * log(1.01)), steep**2 / fourth
        bend = min(0.0, log(ideal.apart / parent.apart) - limit)
        before = parent.distinct / parent.power
        after = before * np.exp(bend * (np.minimum(before, 1 / parent.apart) ** order - 1))
        after = np.minimum(after, 1 / ideal.apart)
        power = parent.power ** min(growth, 1)
        common = power * np.maximum(1 - ideal.apart * after, 1e-9) / (1 - ideal.apart)
        walk = replace(
            ideal, common=common, distinct=power * after, purity=parent.purity * exp(2 * order * bend)
        )
        return self._shaken(walk, (1 / max(active, 0.1) - 1) / units, purity)

    def _shaken(self, walk: _Walk, inverse_width: float, ideal_purity: float) -> _Walk:
        """One more sum over finitely many units."""
        size, purity = min(0.3, max(0.0, inverse_width)), min(1.0, ideal_purity + walk.purity)
        growth = 1 + purity + 6 * purity**2 - 32 * purity**2 / (3 + purity**2)
        along = 1 - size * (1 - walk.apart)  # one direction of a difference changes only the length
        return _Walk(
            walk.log_power,
            walk.apart,
            np.clip(walk.common * self._factor(2 * size), 1e-100, 1e100),
            np.clip(walk.distinct * self._factor(2 * size * purity) * along, 1e-100, 1e100),
            walk.purity + size * max(0.0, growth),
            walk.turned - log(along),
        )

    def _factor(self, var: float) -> Array:
        """Noise of mean 1."""
        start = self.random.integers(len(self.noise) - _SEEDS)
        half = self.noise[start : start + _SEEDS // 2] * sqrt(var)
        return np.exp(np.concatenate([half, -half]) - var / 2)


def _diluted(parent: _Walk, ideal: _Walk) -> _Walk:
    """What lowers the angle adds a constant that inputs share. What raises it adds noise."""
    odds = (ideal.apart / (1 - ideal.apart)) / (parent.apart / (1 - parent.apart))
    common = min(odds, 1) * parent.common + 1 - min(odds, 1)
    distinct = parent.distinct / max(odds, 1) + (1 - 1 / max(odds, 1)) * parent.power
    return replace(ideal, common=common, distinct=distinct, purity=parent.purity / max(odds, 1) ** 2)


def _sum(parents: list[_Walk], ideal: _Walk) -> tuple[_Walk, float]:
    """Also the share of the sum's square that lies in its cross terms."""
    top = max(parent.log_power for parent in parents)
    powers = np.array([exp(parent.log_power - top) for parent in parents])
    aparts = np.array([parent.apart for parent in parents])
    common, distinct = (shares / shares.sum() for shares in (powers * (1 - aparts), powers * aparts))
    # What a branch has gained on the trunk counts by the square of its share.
    gains = np.array([(parent.purity, parent.turned) for parent in parents])
    purity, turned = gains.min(0) + distinct**2 @ (gains - gains.min(0))
    walk = replace(
        ideal,
        common=common @ [parent.common for parent in parents],
        distinct=distinct @ [parent.distinct for parent in parents] * exp(distinct @ gains[:, 1] - turned),
        purity=purity,
        turned=turned,
    )
    return walk, 1 - distinct @ distinct


def _product(first: _Walk, second: _Walk, *, ideal: _Walk) -> _Walk:
    share = first.apart / (first.apart + second.apart)
    distinct = share * first.distinct * second.power + (1 - share) * second.distinct * first.power
    purity = share * first.purity + (1 - share) * second.purity
    return replace(ideal, common=first.common * second.common, distinct=distinct, purity=purity)


def _purity(gaps: Array, signal: Signal) -> float:
    """tr(K²) / tr(K)² of the differences between inputs. Many positions add directions, if not one each."""
    gaps = gaps / (gaps.max() + _TINY)
    rows = gaps.mean(0)
    centred = rows[:, None] + rows - rows.mean() - gaps
    return float(np.vdot(centred, centred) / (centred.trace() ** 2 + _TINY)) / sqrt(signal.layout.places)


def _angle(apart: float) -> float:
    return sqrt(2 * apart) if apart < 1e-6 else acos(1 - min(apart, 2))
