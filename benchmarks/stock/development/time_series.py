"""Forecasters of time series."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm

from benchmarks.stock.factories import ENCODER, plain, transformers
from benchmarks.stock.inputs.common import named
from benchmarks.stock.inputs.series import forecasting, series

PATCHED = {
    "num_input_channels": 4,
    "context_length": 96,
    "prediction_length": 24,
    "patch_length": 12,
    "patch_stride": 12,
}
LAGGED = {"context_length": 48, "prediction_length": 24, "num_time_features": 2}  # and lags of up to 7 steps


class NBeats(nn.Module):
    """Generic N-BEATS: each block subtracts what it explains of the past, and adds to the forecast."""

    def __init__(self, past=96, future=24, width=256, blocks=10):
        super().__init__()
        self.lengths = [past, future]
        self.blocks = nn.ModuleList()
        for _ in range(blocks):
            layers = [
                part for size in (past, width, width, width) for part in (nn.Linear(size, width), nn.ReLU())
            ]
            self.blocks.append(nn.Sequential(*layers, nn.Linear(width, past + future)))

    def forward(self, x):
        residual, total = x.flatten(1), 0
        for block in self.blocks:
            backcast, forecast = block(residual).split(self.lengths, 1)
            residual, total = residual - backcast, total + forecast
        return total


class TemporalBlock(nn.Module):
    """Two causal, dilated convolutions with weight normalisation, and a skip connection."""

    def __init__(self, before, after, dilation):
        super().__init__()
        self.padding = 2 * dilation
        self.first = weight_norm(nn.Conv1d(before, after, 3, dilation=dilation))
        self.second = weight_norm(nn.Conv1d(after, after, 3, dilation=dilation))
        self.drop = nn.Dropout(0.2)
        self.skip = nn.Identity() if before == after else nn.Conv1d(before, after, 1)

    def forward(self, x):
        branch = self.drop(self.first(F.pad(x, (self.padding, 0))).relu())
        branch = self.drop(self.second(F.pad(branch, (self.padding, 0))).relu())
        return (self.skip(x) + branch).relu()


def temporal_convolutions(width=64):
    blocks = [TemporalBlock(width if level else 4, width, 2**level) for level in range(5)]
    return nn.Sequential(*blocks, nn.Conv1d(width, 4, 1))


class DeepAr(nn.Module):
    """An LSTM that predicts a Gaussian for each next value. It returns the loss on the observed values."""

    def __init__(self, width=128):
        super().__init__()
        self.rnn = nn.LSTM(3, width, 3, batch_first=True, dropout=0.1)
        self.mean, self.spread = nn.Linear(width, 1), nn.Linear(width, 1)

    def forward(
        self, past_values, past_time_features, past_observed_mask, future_values, future_time_features
    ):
        values = torch.cat([past_values, future_values], 1)[..., None]
        times = torch.cat([past_time_features, future_time_features], 1)
        observed = torch.cat([past_observed_mask, torch.ones_like(future_values)], 1)[:, 1:]
        states, _ = self.rnn(torch.cat([values[:, :-1], times[:, 1:]], -1))
        forecast = torch.distributions.Normal(self.mean(states), F.softplus(self.spread(states)))
        return -(forecast.log_prob(values[:, 1:])[..., 0] * observed).sum() / observed.sum()


class InvertedTransformer(nn.Module):
    """iTransformer: each channel's whole past is one token, standardised on the way in and restored after."""

    def __init__(self, past=96, future=24, width=128):
        super().__init__()
        self.embedding = nn.Sequential(nn.Linear(past, width), nn.Dropout(0.1))
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(width, 8, width, activation="gelu", batch_first=True)
                for _ in range(4)
            )
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, future))

    def forward(self, x):
        mean, std = x.mean(-1, keepdim=True), x.std(-1, keepdim=True) + 1e-5
        return mean + std * self.head(self.layers(self.embedding((x - mean) / std)))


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
    "patchtst": (
        transformers("PatchTSTForPrediction", PATCHED),
        named(past_values=series(), future_values=series(24, start=96)),
    ),
    "patchtsmixer": (transformers("PatchTSMixerForPrediction", PATCHED, d_model=64), series()),
    "time_series_transformer": (
        transformers("TimeSeriesTransformerForPrediction", LAGGED),
        forecasting(55, 24, left_padded=True),
    ),
    "informer": (transformers("InformerForPrediction", LAGGED), forecasting(55, 24)),
    "tcn": (plain(temporal_convolutions), series(time_axis=2)),
    "autoformer": (
        transformers("AutoformerForPrediction", context_length=48, prediction_length=24, num_time_features=2),
        forecasting(55, 24, left_padded=True),
    ),
    "timesfm": (
        transformers(
            "TimesFmModelForPrediction",
            ENCODER,
            intermediate_size=128,
            head_dim=32,
            context_length=128,
            patch_length=16,
            horizon_length=24,
        ),
        lambda: {"past_values": series(128, 1)()[..., 0], "freq": [0] * 16},
    ),
    "n_beats": (plain(NBeats), series(96, 1, count=32)),
    "deepar": (plain(DeepAr), forecasting(72, 24, left_padded=True)),
    "itransformer": (plain(InvertedTransformer), series(96, 21, time_axis=2)),
    "wavenet": (plain(WaveNet), series(128, time_axis=2)),
}
