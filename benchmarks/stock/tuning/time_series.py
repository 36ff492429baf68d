"""Forecasters and classifiers of time series."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm

from benchmarks.stock.factories import call, plain, transformers
from benchmarks.stock.inputs.common import named, padded
from benchmarks.stock.inputs.series import forecasting, series

PATCHED = {
    "num_input_channels": 4,
    "context_length": 96,
    "prediction_length": 24,
    "patch_length": 12,
    "patch_stride": 12,
}
LAGGED = {"context_length": 48, "prediction_length": 24, "num_time_features": 2}  # and lags of up to 7 steps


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
    "x_continuous_encoder": (
        call(
            "x_transformers.ContinuousTransformerWrapper",
            dim_in=4,
            dim_out=4,
            max_seq_len=48,
            attn_layers=call("x_transformers.Encoder", dim=64, depth=4, heads=2),
        ),
        padded("x", series(48), "mask", dtype=torch.bool),
    ),
    "tcn": (plain(temporal_convolutions), series(time_axis=2)),
}
