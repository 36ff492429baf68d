"""Synthetic speech, as waveforms and spectrograms."""

import math

import torch
from torch.nn import functional as F

from benchmarks.stock.inputs.common import BATCH, maker, seeded, standardised

SAMPLE_RATE = 16_000


@maker
def waveforms(length=8000, *, channel_axis=False, std=1.0):
    """Like voiced speech: harmonics of a changing pitch, in syllables, over weak noise."""
    generator = seeded()
    time = torch.arange(length) / SAMPLE_RATE
    pitch, rate, phase = torch.rand(3, BATCH, 1, generator=generator)
    frequency = (90 + 160 * pitch) * (1 + 0.15 * torch.sin(2 * math.pi * (2 * time + phase)))
    angle = 2 * math.pi * frequency.cumsum(1) / SAMPLE_RATE
    orders = torch.arange(1, 21).view(-1, 1, 1)
    voice = (torch.rand(20, BATCH, 1, generator=generator) / orders * torch.sin(orders * angle)).sum(0)
    envelope = 0.1 + torch.sin(math.pi * ((3 + 3 * rate) * time + phase)) ** 2
    waves = std * standardised(envelope * voice + 0.02 * torch.randn(BATCH, length, generator=generator), 1)
    return waves[:, None] if channel_axis else waves


@maker
def spectrograms(frames=64, bins=80, *, time_axis=1):
    """Standardised log power in bands: (batch, frames, bins), or with time on axis 2."""
    waves = waveforms(160 * frames)()
    power = torch.stft(waves, 400, 160, window=torch.hann_window(400), return_complex=True).abs() ** 2
    bands = F.adaptive_avg_pool1d(power[..., :frames].mT, bins)
    return standardised((bands + 1e-6).log(), (1, 2)).movedim(1, time_axis).contiguous()
