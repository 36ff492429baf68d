"""Noisy samples, and what denoisers are conditioned on."""

import torch
from torch.nn import functional as F

from benchmarks.stock.inputs.common import BATCH, maker, noise, standardised
from benchmarks.stock.inputs.images import photos
from benchmarks.stock.inputs.text import VOCABULARY, tokens


@maker
def timesteps(scale=None):
    """Steps spread over 0 to 999, or fractions of `scale`."""
    steps = torch.linspace(20, 980, BATCH).long()
    return steps if scale is None else steps / 1000 * scale


@maker
def noisy(clean):
    """The samples of `clean` after `timesteps` steps of DDPM's linear schedule."""
    samples = clean()
    kept = (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0)[timesteps()()]
    kept = kept.view(-1, *[1] * (samples.ndim - 1))
    return kept.sqrt() * samples + (1 - kept).sqrt() * noise(*samples.shape)()


@maker
def latents(size=16, channels=4, *, as_tokens=False):
    """Standardised random projections of the photos' patches, in place of an autoencoder's codes."""
    filters = noise(channels, 3, 64 // size, 64 // size, seed=1)()
    codes = standardised(F.conv2d(photos()(), filters, stride=64 // size), (0, 2, 3))
    return codes.flatten(2).mT.contiguous() if as_tokens else codes


@maker
def captions(width=64, *, pooled=False):
    """Random embeddings of real text, in place of a text encoder's output."""
    words = noise(VOCABULARY, width, seed=2)()[tokens(12)()]
    return standardised(words.mean(1), 1) if pooled else words


@maker
def grid_positions(size):
    """A row (0, y, x) for each token of a square image."""
    steps = torch.arange(float(size))
    return F.pad(torch.cartesian_prod(steps, steps), (1, 0))
