"""Forecasters of time series."""

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.stock.factories import plain
from benchmarks.stock.inputs.series import forecasting, series


class DenseBlock(nn.Module):
    """Two linear layers beside a linear skip connection, normalised unless there is only one output."""

    def __init__(self, before, hidden, after):
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(before, hidden), nn.ReLU(), nn.Linear(hidden, after), nn.Dropout(0.1)
        )
        self.skip = nn.Linear(before, after)
        self.norm = nn.LayerNorm(after) if after > 1 else nn.Identity()

    def forward(self, x):
        return self.norm(self.skip(x) + self.body(x))


class Tide(nn.Module):
    """TiDE: a dense encoder and decoder of the past and the covariates, beside a linear forecast."""

    def __init__(self, past=96, future=24, width=768, covariates=4, decoded=16):
        super().__init__()
        self.projection = DenseBlock(2, 64, covariates)
        first = DenseBlock(past + covariates * (past + future), width, width)
        self.encoder = nn.Sequential(first, DenseBlock(width, width, width))
        self.decoder = nn.Sequential(
            DenseBlock(width, width, width), DenseBlock(width, width, future * decoded)
        )
        self.temporal = DenseBlock(decoded + covariates, 64, 1)
        self.linear = nn.Linear(past, future)

    def forward(
        self, past_values, past_time_features, past_observed_mask, future_values, future_time_features
    ):
        past, future = past_values * past_observed_mask, future_values.shape[1]
        times = self.projection(torch.cat([past_time_features, future_time_features], 1))
        steps = self.decoder(self.encoder(torch.cat([past, times.flatten(1)], 1))).unflatten(1, (future, -1))
        forecast = self.temporal(torch.cat([steps, times[:, -future:]], -1))[..., 0] + self.linear(past)
        return F.mse_loss(forecast, future_values)


class WaveNet(nn.Module):
    """Gated, causal, dilated convolutions, each of which adds to the residual stream and to the output."""

    def __init__(self, channels=4, width=32, skip_width=64, dilations=(1, 2, 4, 8, 16, 32) * 2):
        super().__init__()
        self.stem = nn.Conv1d(channels, width, 1)
        self.dilated = nn.ModuleList(nn.Conv1d(width, 2 * width, 2, dilation=each) for each in dilations)
        self.mixers = nn.ModuleList(nn.Conv1d(width, width + skip_width, 1) for _ in dilations)
        self.head = nn.Sequential(
            nn.ReLU(), nn.Conv1d(skip_width, skip_width, 1), nn.ReLU(), nn.Conv1d(skip_width, channels, 1)
        )

    def forward(self, x):
        x, total = self.stem(x), 0
        for dilated, mixer in zip(self.dilated, self.mixers, strict=True):
            signal, gate = dilated(F.pad(x, (dilated.dilation[0], 0))).chunk(2, 1)
            residual, skip = mixer(signal.tanh() * gate.sigmoid()).tensor_split([x.shape[1]], 1)
            x, total = x + residual, total + skip
        return self.head(total)


CASES = {
    "tide": (plain(Tide), forecasting(96, 24, left_padded=True)),
    "wavenet": (plain(WaveNet), series(128, time_axis=2)),
}
