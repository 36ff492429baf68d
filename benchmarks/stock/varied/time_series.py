"""Forecasters and a classifier of time series."""

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.stock.factories import plain
from benchmarks.stock.inputs.series import forecasting, series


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


class Inception(nn.Module):
    """Convolutions of three lengths after a bottleneck, beside a branch of max pooling."""

    def __init__(self, before, width):
        super().__init__()
        self.bottleneck = nn.Conv1d(before, width, 1, bias=False)
        self.branches = nn.ModuleList(
            nn.Conv1d(width, width, size, padding="same", bias=False) for size in (9, 19, 39)
        )
        self.pooled = nn.Sequential(nn.MaxPool1d(3, 1, 1), nn.Conv1d(before, width, 1, bias=False))
        self.norm = nn.BatchNorm1d(4 * width)

    def forward(self, x):
        narrow = self.bottleneck(x)
        return self.norm(torch.cat([*(branch(narrow) for branch in self.branches), self.pooled(x)], 1)).relu()


class InceptionBlock(nn.Module):
    def __init__(self, before, width):
        super().__init__()
        self.body = nn.Sequential(*(Inception(size, width) for size in (before, 4 * width, 4 * width)))
        self.skip = nn.Sequential(nn.Conv1d(before, 4 * width, 1, bias=False), nn.BatchNorm1d(4 * width))

    def forward(self, x):
        return (self.skip(x) + self.body(x)).relu()


def inception_time(width=32):
    blocks = InceptionBlock(4, width), InceptionBlock(4 * width, width)
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(4 * width, 10))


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


CASES = {
    "deepar": (plain(DeepAr), forecasting(72, 24, left_padded=True)),
    "inception_time": (plain(inception_time), series(time_axis=2)),
    "itransformer": (plain(InvertedTransformer), series(96, 21, time_axis=2)),
}
