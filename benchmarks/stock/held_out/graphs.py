"""Networks that classify nodes, embed them without labels or predict the properties of molecules."""

import torch
from torch import nn

from benchmarks.stock.factories import Factory
from benchmarks.stock.inputs.graphs import NODE_FEATURES, communities, molecules


def arma(width=16):
    """The network of PyTorch Geometric's ARMA example: two layers of three recursive filters each."""
    from torch_geometric.nn import ARMAConv, Sequential

    filters = {"num_stacks": 3, "num_layers": 2, "shared_weights": True, "dropout": 0.25}
    return Sequential(
        "x, edge_index",
        [
            (nn.Dropout(0.5), "x -> x"),
            (ARMAConv(NODE_FEATURES, width, **filters), "x, edge_index -> x"),
            nn.Dropout(0.5),
            (ARMAConv(width, 7, act=None, **filters), "x, edge_index -> x"),
        ],
    )


def deep_graph_infomax(width=256):
    """Returns embeddings of a graph and of a copy with shuffled features, and the graph's summary."""
    from torch_geometric.nn import DeepGraphInfomax, GCNConv, Sequential

    layers = [(GCNConv(NODE_FEATURES, width), "x, edge_index -> x"), nn.PReLU(width)]
    return DeepGraphInfomax(
        width,
        Sequential("x, edge_index", layers),
        summary=lambda embeddings, *_, **__: embeddings.mean(0).sigmoid(),
        corruption=lambda x, edge_index: (x[torch.randperm(len(x))], edge_index),
    )


class ResidualGatedGcn(nn.Module):
    """Residual gated graph convolutions with batch normalisation, and a perceptron on each graph's mean."""

    def __init__(self, width=96, depth=8):
        from torch_geometric.nn import MeanAggregation, ResGatedGraphConv

        super().__init__()
        self.stem = nn.Linear(NODE_FEATURES, width)
        self.convolutions = nn.ModuleList(ResGatedGraphConv(width, width) for _ in range(depth))
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for _ in range(depth))
        self.readout = MeanAggregation()
        self.head = nn.Sequential(nn.Linear(width, width // 2), nn.ReLU(), nn.Linear(width // 2, 1))

    def forward(self, x, edge_index, batch):
        x = self.stem(x)
        for convolution, norm in zip(self.convolutions, self.norms, strict=True):
            x = x + norm(convolution(x, edge_index)).relu()
        return self.head(self.readout(x, batch))


CASES = {
    "arma": (Factory("torch_geometric", arma), communities(3000)),
    "deep_graph_infomax": (Factory("torch_geometric", deep_graph_infomax), communities(2000)),
    "residual_gated_gcn": (
        Factory("torch_geometric", ResidualGatedGcn),
        molecules("x", "edge_index", "batch"),
    ),
}
