"""Forecasters of time series from many sensors."""

import torch
from torch import nn

from benchmarks.stock.factories import Factory
from benchmarks.stock.inputs.common import named
from benchmarks.stock.inputs.series import series

SENSORS = 24


class Tgcn(nn.Module):
    """T-GCN: a GRU whose gates are graph convolutions, which forecasts three steps for each sensor."""

    def __init__(self, width=64):
        from torch_geometric.nn import GCNConv

        super().__init__()
        self.gates, self.candidate = GCNConv(1 + width, 2 * width), GCNConv(1 + width, width)
        self.head = nn.Linear(width, 3)

    def forward(self, x, edge_index):
        state = x.new_zeros(len(x), SENSORS, self.head.in_features)
        for values in x[..., None].unbind(1):
            reset, update = self.gates(torch.cat([values, state], -1), edge_index).sigmoid().chunk(2, -1)
            candidate = self.candidate(torch.cat([values, reset * state], -1), edge_index).tanh()
            state = update * state + (1 - update) * candidate
        return self.head(state)


def ring_road():
    """Each sensor is linked with the one before it and the one after it."""
    sensors = torch.arange(SENSORS)
    links = torch.stack([sensors, sensors.roll(1)])
    return torch.cat([links, links.flip(0)], 1)


class MtadGat(nn.Module):
    """MTAD-GAT's forecaster: a convolution, graph attention across sensors and across time, and a GRU."""

    def __init__(self, window=64, width=150):
        from torch_geometric.nn import MLP, DenseGATConv

        super().__init__()
        self.convolution = nn.Conv1d(SENSORS, SENSORS, 7, padding=3)
        self.across_sensors, self.across_time = DenseGATConv(window, window), DenseGATConv(SENSORS, SENSORS)
        self.gru = nn.GRU(3 * SENSORS, width, batch_first=True)
        self.head = MLP([width, width, width, SENSORS], norm=None)

    def forward(self, x):
        x = self.convolution(x.mT).relu().mT
        features = [x, attend_to_all(self.across_sensors, x.mT).mT, attend_to_all(self.across_time, x)]
        _, state = self.gru(torch.cat(features, -1))
        return self.head(state[0])


def attend_to_all(attention, nodes):
    """Graph attention on a complete graph: (batch, nodes, features)."""
    count = nodes.shape[1]
    return attention(nodes, nodes.new_ones(count, count)).sigmoid()


CASES = {
    "tgcn": (Factory("torch_geometric", Tgcn), named(x=series(12, SENSORS), edge_index=ring_road)),
    "mtad_gat": (Factory("torch_geometric", MtadGat), series(64, SENSORS)),
}
