"""Softmax attention.

The scores q·k are not averaged over many units, so they stay random at any width (Hron et al. 2020). The
result is K′ = E[A·K_v·Aᵀ]. That expectation has no closed form, and is integrated over a fixed sample of
Gaussian queries and keys with the predicted covariances.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import exp, log

import torch
from torch import Tensor

from skipscope.errors import UnsupportedError
from skipscope.theory import sitemaps
from skipscope.theory.constants import pick
from skipscope.theory.field import Field
from skipscope.theory.layout import Layout, Shape
from skipscope.theory.signal import Signal
from skipscope.theory.tangent import Link, derive
from skipscope.theory.tensor_like import TensorLike

_EFFORT = 4e8
"""Multiplications to spend on one average over draws."""


@dataclass(frozen=True, eq=False)
class Scores(TensorLike):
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

    @property
    def natural_shape(self) -> Shape:
        return (*self.query.shape[:-1], self.key.shape[-2])

    def reshaped(self, shape: Shape) -> Scores:
        if self.bias.numel() == 1:
            return replace(self, shape=shape, bias=self.bias.view(()))
        return (
            self
            if shape == self.shape
            else replace(self, shape=shape, bias=self.bias.expand(self.shape).reshape(shape))
        )

    def draws(self) -> tuple[Tensor, Tensor]:
        """Scores between places, (draws, inputs, queries, keys), and how many keys each place holds."""
        query, key = self.query, self.key
        inputs, size = query.plan.inputs, query.shape[-1]
        count = int(min(128, max(8, _EFFORT / (inputs**2 * query.layout.places * key.layout.places**2))))
        generator = torch.Generator().manual_seed(0)
        q, k = (
            _sample(each.pooled(), count * size, generator).view(inputs, -1, count, size)
            for each in (query, key)
        )
        gain = exp(min(60, query.field.log_scale + key.field.log_scale)) * self.scale
        prior, members = self._prior(count)
        return torch.einsum("bird,bjrd->rbij", q, k) * gain + prior, members

    def _prior(self, count: int) -> tuple[Tensor, Tensor]:
        """The bias between places. The draws go through the heads, and the positions within each place."""
        layout, inputs = self.query.layout, self.query.plan.inputs
        bias = layout.per_input(self.reshaped(self.natural_shape).bias.cpu())[:inputs]
        places = layout.per_input(layout.place)[0, ..., 0]
        keys = layout.per_input(self.key.layout.place)[0, ..., 0]
        rows = torch.broadcast_shapes(places.shape, bias.shape[1:-1], (*keys.shape[:-1], 1))
        places = places.expand(rows).flatten()
        order, counts = places.argsort(stable=True), places.bincount()
        turns = min(count, int(counts.max()))
        picked = order[
            counts.cumsum(0) - counts + ((torch.arange(turns)[:, None] + 0.5) / turns * counts).long()
        ]
        index = torch.unravel_index(picked, rows)
        total = self.key.shape[-2]
        bias = pick(bias.expand(-1, *rows, total), index).double()
        keys = keys[..., None, :].expand(*rows, total)[index].expand_as(bias)
        weights = (bias - bias.amax(-1, keepdim=True)).exp().nan_to_num(0)
        prior = bias.new_zeros(*bias.shape[:-1], self.key.layout.places).scatter_add_(-1, keys, weights)
        members = torch.zeros_like(prior).scatter_add_(-1, keys, (weights > 0).double())
        members = members.sum((0, 1, 2)) / members.count_nonzero((0, 1, 2)).clamp_min(1)
        return prior.log().transpose(0, 1)[torch.arange(count) % turns], members.clamp_min(1)

    def features(self) -> Tensor:
        """A draw for each input, at the scale of the real tensor."""
        scores, members = self.draws()
        if self.normalised:
            scores = scores.softmax(-1) / (members * (1 - self.dropout)).sqrt()
            scores *= (scores.shape[-1] / self.key.shape[-2]) ** 0.5
        return scores.nan_to_num(0, neginf=0).transpose(0, 1).flatten(1)


def attend(scores: Scores, value: Signal, shape: Shape) -> Signal:
    """softmax(scores)·value"""
    query, key = scores.query, scores.key
    last = len(shape) - 1
    batches = {each.layout.batch for each in (query, key, value)}
    if (
        len(batches) > 1
        or query.layout.batch.axis >= last - 1
        or any(each.layout.place.shape[last] > 1 for each in (query, key, value))
    ):
        raise UnsupportedError("it is not attention between the positions of each input")
    zero = torch.zeros([1] * len(shape), dtype=torch.long)
    value = value.on(Layout(value.shape, key.layout.batch, key.layout.place, value.layout.unit, zero))

    drawn, members = scores.draws()
    weights = drawn.softmax(-1).nan_to_num(0)
    steps = [sitemaps.sandwich(each) for each in weights]
    squares = weights.square().mean(0)
    noise = squares / members * scores.dropout / (1 - scores.dropout)

    def mix(matrix: Tensor, transpose: bool) -> Tensor:
        return sum((step(matrix, transpose) for step in steps[1:]), steps[0](matrix, transpose)) / len(steps)

    def spread(values: Tensor, by: Tensor) -> Tensor:
        return (by @ values.view(len(by), -1, 1)).view(1, -1)

    def mix_with_dropout(matrix: Tensor, transpose: bool) -> Tensor:
        result = mix(matrix, transpose)
        result.diagonal(dim1=1, dim2=2).add_(
            spread(matrix.diagonal(dim1=1, dim2=2), noise.mT if transpose else noise)
        )
        return result

    values = value.field
    if values.near is not None:
        share = (1 / members).repeat(query.plan.inputs)
        values = values.smoothed(values.near * (1 - share), key.layout.places, share)
    field = values.mapped(mix_with_dropout, spread(values.mean, weights.mean(0)))
    if scores.query.field.near is not None:  # neighbouring queries draw other weights
        wobble = (weights.var(0) * values.var.view(len(squares), 1, -1)).sum(-1).view(1, -1)
        field = replace(
            field,
            near=wobble.minimum(field.var)
            * (query.pooled().roughness / query.pooled().var).nan_to_num(0).clamp_max(1),
        )

    links: list[Link] = [(field.tangent, None, 0)]
    q, k = query.pooled(), key.pooled()
    if q.tangent or k.tangent:
        # δout = Σₜ Aₜ·δscoreₜ·(vₜ − out), and only differences between keys change the weights.
        centre = sitemaps.sandwich(torch.eye(key.layout.places) - weights.mean((0, 2))[:, None])
        unlike = centre(values.covariance(), False)
        settled = (1 - squares.sum(-1)).view(-1).clamp_min(0)  # a saturated softmax no longer responds
        damp = sitemaps.scaled_both(settled[None].sqrt())
        gain = log(query.shape[-1] * scores.scale**2 or 1e-300) + 2 * values.log_scale
        by_query = damp(mix(unlike * centre(k.covariance(), False), False), False)
        queries = damp(q.second_moments(), False)

        def by_key(matrix: Tensor, transpose: bool) -> Tensor:
            if transpose:
                return centre(mix(matrix * queries, True) * unlike, True)
            return mix(centre(matrix, False) * unlike, False) * queries

        links += [(q.tangent, by_query, gain + 2 * k.log_scale), (k.tangent, by_key, gain + 2 * q.log_scale)]

    heads = query.layout.unit[..., :1].unique(return_inverse=True)[1]
    layout = Layout(
        shape, query.layout.batch, query.layout.place, heads * shape[-1] + torch.arange(shape[-1]), zero
    )
    return query.holding(replace(field, tangent=derive(field.shape, *links)).normalised(), layout)


def _sample(field: Field, units: int, generator: torch.Generator) -> Tensor:
    """(sites, units), at the field's stored scale."""
    covariance = field.covariance()[0]
    covariance.diagonal().add_(1e-10 * field.var.mean() + 1e-300)
    factor, failed = torch.linalg.cholesky_ex(covariance)
    if failed and covariance.isfinite().all():
        values, vectors = torch.linalg.eigh(covariance)
        factor = vectors * values.clamp_min(0).sqrt()
    return field.mean.T + factor @ torch.randn(len(factor), units, generator=generator).double()
