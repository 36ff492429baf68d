"""Augmentation of a whole batch of images at once."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from skipscope.runs.recipe import Recipe
from skipscope.training.seeding import uniform_per_example

GROWTH_FRACTION = 0.7
"""The fraction of the epochs over which images grow to full size."""


def augment(images: Tensor, indices: Tensor, *, examples: int, epoch: int, recipe: Recipe) -> Tensor:
    """Shift, flip and shrink `[N, C, H, W]` images, which are numbers `indices` of `examples`.

    An image is mirrored in every second epoch, which shows both sides more evenly than random flips do.
    """
    if recipe.shift:
        uniform = uniform_per_example(examples, recipe.seed, epoch)[indices, :2].to(images.device)
        images = shift(images, (uniform * (2 * recipe.shift + 1)).long(), recipe.shift)
    if recipe.flip:
        mirrored = (uniform_per_example(examples, recipe.seed, 0)[indices, 2] < 0.5) ^ bool(epoch % 2)
        images = torch.where(mirrored.to(images.device)[:, None, None, None], images.flip(3), images)
    if (scale := scale_at(recipe, epoch)) < 1:
        size = [max(1, round(scale * side)) for side in images.shape[2:]]
        images = F.interpolate(images, size, mode="bicubic", antialias=True)
    return images


def shift(images: Tensor, corners: Tensor, margin: int) -> Tensor:
    """Pad by reflection, and cut each image out again with its top left at its row of `corners`."""
    height, width = images.shape[2:]
    windows = F.pad(images, [margin] * 4, mode="reflect").unfold(2, height, 1).unfold(3, width, 1)
    return windows[torch.arange(len(images), device=images.device), :, corners[:, 0], corners[:, 1]]


def scale_at(recipe: Recipe, epoch: int) -> float:
    """The images' side in an epoch, in whole eighths so that only a few shapes occur."""
    grown = 1.0 if epoch == recipe.epochs - 1 else min(1.0, epoch / (GROWTH_FRACTION * recipe.epochs))
    return math.floor(8 * (recipe.start_scale + grown * (1 - recipe.start_scale)) + 1e-9) / 8
