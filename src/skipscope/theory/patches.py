"""The patches of the real inputs that a first convolution reads."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor

from skipscope.theory.context import Context
from skipscope.theory.fine_grid import FineGrid, fine_layout
from skipscope.theory.signal_layout import SignalLayout, neighbours
from skipscope.theory.state import GaussianState, by_input

Geometry = tuple[int, int, int, int]
"""Along one axis: the kernel's size, the stride, the padding before, and the dilation."""
_FEATURES, FEW_FEATURES, _FINE_FEATURES = 4096, 512, 128  # sampled for each position of a grid


@dataclass(frozen=True)
class Patches:
    images: Tensor
    """The whole batch."""
    geometry: list[Geometry]
    layout: SignalLayout
    """That of the convolution's result."""
    context: Context
    transform: Callable[[Tensor], Tensor]
    """Is applied to each flattened patch."""

    def mapped(self, function: Callable[[Tensor], Tensor]) -> Patches:
        return replace(self, transform=lambda patches: function(self.transform(patches)))

    @property
    def features(self) -> int:
        return self.images.shape[1] * prod(axis[0] for axis in self.geometry)

    def moments(self, features: int = _FEATURES) -> GaussianState:
        """The second moments of the followed inputs' patches, as a state of mean zero.

        About so many `features` are sampled for each position.
        """
        layout, images = self.layout, self._padded(self.context.followed)
        samples = layout.samples(self.features, features)
        points = len(images) * layout.positions
        patches = self._under(images, samples).reshape(points, -1)
        state = GaussianState.of_deviations(patches[None])
        if layout.coarse:  # neighbours differ more along some axes than along others
            adjacent = (self._under(images, neighbours(samples, axis)) for axis in range(2, len(samples)))
            variograms = [GaussianState.lag1_of_units(patches, each.reshape(points, -1)) for each in adjacent]
            state = replace(state, lag1_variogram=torch.stack(variograms).mean(0))
        return state.normalised()

    def power_covariance(self, state: GaussianState) -> Tensor:
        """The part of `GaussianState.power_covariance` that `state`, which holds these moments, lacks.

        A filter w gives an input the variance wᵀΣw, so two inputs' variances have the covariance 2·tr(ΣΣ′).
        That is twice the mean of K² between their real positions, of which a cell's average keeps only part.
        """
        images = self._padded(self.context.followed)
        patches = self._under(images, self.layout.samples(self.features, FEW_FEATURES))
        spectra = (patches.mT @ patches).flatten(1) / patches.square().sum((1, 2))[:, None]
        powers = state.var.view(len(images), -1).mean(1)
        squares = state.covariance()[0].fill_diagonal_(0).square_()[None]
        kept = by_input(squares, self.layout.positions).mean((0, 2, 4)) / torch.outer(powers, powers)
        return (2 * (spectra @ spectra.T - kept)).nan_to_num(0, 0, 0).clamp_min(0).log1p()

    def fine_grid(self) -> FineGrid | None:
        if (layout := fine_layout(self.layout, self.context.inputs)) is None:
            return None
        samples = layout.samples(self.features, _FINE_FEATURES)
        patches = self._under(self._padded(self.context.followed), samples)
        patches = patches.reshape(len(patches), layout.positions, -1).transpose(0, 1)
        return FineGrid.of(GaussianState.of_deviations(patches), layout, self.layout)

    def batch_moments(self) -> tuple[Tensor, Tensor]:
        """The mean and the covariance of a patch's entries, over a sample from the whole batch."""
        step = -(-self.layout.batch.count // (2 * self.context.inputs))
        patches = self._under(
            self._padded(lambda images: images[::step]), self.layout.samples(self.features, FEW_FEATURES)
        )
        patches = patches.flatten(0, 1)
        return patches.mean(0), patches.T.cov(correction=0).view(self.features, -1)

    def _padded(self, select: Callable[[Tensor], Tensor]) -> Tensor:
        images = select(self.layout.per_input(self.images.detach())).cpu().movedim(2, -1)
        return F.pad(images, [0, 0] + [0, 1] * len(self.geometry))  # index -1 reads this zero

    def _under(self, images: Tensor, samples: Tensor) -> Tensor:
        """(inputs, samples of all positions, features)"""
        centres, axes = samples.flatten(1), len(self.geometry)
        index = [centres[0].view(-1, *[1] * axes)]
        for axis, (kernel, stride, padding, dilation) in enumerate(self.geometry):
            source = centres[2 + axis, :, None] * stride - padding + torch.arange(kernel) * dilation
            shape = [len(source)] + [kernel if each == axis else 1 for each in range(axes)]
            index.append(source.clamp(-1, images.shape[2 + axis] - 1).view(shape))
        return self.transform(images[:, *index].flatten(2).double())  # type: ignore[index]
