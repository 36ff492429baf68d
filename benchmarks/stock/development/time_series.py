"""Forecasters of time series."""

from torch import nn

from benchmarks.stock.factories import ENCODER, plain, transformers
from benchmarks.stock.inputs.series import forecasting, series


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


CASES = {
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
}
