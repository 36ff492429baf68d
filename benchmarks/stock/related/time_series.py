"""Forecasters of time series."""

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.stock.factories import ENCODER, Factory, transformers
from benchmarks.stock.inputs.common import BATCH, named
from benchmarks.stock.inputs.series import series

SENSORS = 32


class GatedConvolution(nn.Module):
    """A gated convolution along time, with a skip connection: (batch, time, sensors, channels)."""

    def __init__(self, before, after, size=3):
        super().__init__()
        self.convolution = nn.Conv2d(before, 2 * after, (size, 1))

    def forward(self, x):
        signal, gate = self.convolution(x.movedim(-1, 1)).movedim(1, -1).chunk(2, -1)
        skip = F.pad(x[:, -signal.shape[1] :], (0, signal.shape[-1] - x.shape[-1]))
        return (signal + skip) * gate.sigmoid()


class SpatioTemporalBlock(nn.Module):
    def __init__(self, before, width, narrow):
        from torch_geometric.nn import ChebConv

        super().__init__()
        self.first, self.second = GatedConvolution(before, width), GatedConvolution(narrow, width)
        self.spatial = ChebConv(width, narrow, 3)
        self.norm = nn.LayerNorm([SENSORS, width])

    def forward(self, x, edge_index):
        return self.norm(self.second(self.spatial(self.first(x), edge_index).relu()))


class Stgcn(nn.Module):
    """STGCN: graph convolutions between gated ones along time, which forecast each sensor from 12 steps."""

    def __init__(self, width=64, narrow=16):
        super().__init__()
        self.blocks = nn.ModuleList(SpatioTemporalBlock(before, width, narrow) for before in (1, width))
        self.head = nn.Sequential(
            GatedConvolution(width, width, 4), nn.LayerNorm([SENSORS, width]), nn.Linear(width, 1)
        )

    def forward(self, x, edge_index):
        x = x[..., None]
        for block in self.blocks:
            x = block(x, edge_index)
        return self.head(x).flatten(1)


def road():
    """Each sensor is linked with the two before it and the two after it."""
    gaps = (torch.arange(SENSORS)[:, None] - torch.arange(SENSORS)).abs()
    return ((gaps > 0) & (gaps <= 2)).nonzero().T.contiguous()


CASES = {
    "timesfm_2_5": (
        transformers(
            "TimesFm2_5ModelForPrediction",
            ENCODER,
            intermediate_size=128,
            num_key_value_heads=4,
            head_dim=32,
            context_length=128,
            patch_length=16,
            horizon_length=24,
            output_quantile_len=48,
        ),
        lambda: {
            "past_values": series(128, 1)()[..., 0],
            "future_values": series(24, 1, start=128)()[..., 0],
        },
    ),
    "stgcn": (Factory("torch_geometric", Stgcn), named(x=series(12, SENSORS, count=BATCH), edge_index=road)),
}
