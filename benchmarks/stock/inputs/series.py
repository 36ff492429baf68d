"""Synthetic hourly series."""

import math

import torch

from benchmarks.stock.inputs.common import maker, padding_mask, seeded, standardised


@maker
def series(length=96, channels=4, *, start=0, count=16, time_axis=1):
    """Part of 256 standardised hours with a daily cycle, a trend and a random walk."""
    generator = seeded()
    hours = torch.arange(256.0)[:, None]
    amplitude, phase, trend = torch.randn(3, count, 1, channels, generator=generator)
    steps, errors = torch.randn(2, count, 256, channels, generator=generator)
    values = amplitude * torch.sin(2 * math.pi * (hours / 24 + phase)) + trend * hours / 256
    values = standardised(values + 0.1 * steps.cumsum(1) + 0.2 * errors, 1)
    return values[:, start : start + length].movedim(1, time_axis).contiguous()


@maker
def forecasting(past, future, *, left_padded=False):
    """Keywords for the probabilistic forecasters of transformers, with two features of time."""
    values = series(past + future, 1)()[..., 0]
    hours = torch.arange(past + future).expand_as(values)
    features = torch.stack([hours % 24 / 23 - 0.5, torch.log10(2.0 + hours)], -1)
    observed = padding_mask(past, "left", len(values))() if left_padded else torch.ones(len(values), past)
    return {
        "past_values": values[:, :past] * observed,
        "past_time_features": features[:, :past],
        "past_observed_mask": observed.float(),
        "future_values": values[:, past:],
        "future_time_features": features[:, past:],
    }
