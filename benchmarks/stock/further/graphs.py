"""Networks that classify nodes or predict the properties of molecules."""

import torch
from torch import nn

from benchmarks.stock.factories import Factory, geometric
from benchmarks.stock.inputs.common import noise
from benchmarks.stock.inputs.graphs import NODE_FEATURES, communities, molecules


def neighbours(positions, batch, cutoff=5.0):
    """Each molecule's close pairs and their distances. SchNet's own search needs a compiled extension."""
    distances = torch.cdist(positions, positions)
    close = (distances < cutoff) & (batch[:, None] == batch)
    close.fill_diagonal_(False)
    return close.nonzero().T, distances[close]


def conformers():
    """Atomic numbers, and positions in ångströms that are scattered as widely as a small molecule's."""
    atoms = molecules("x", "batch", count=16)()
    return 1 + atoms["x"].argmax(1), 2 * noise(len(atoms["x"]), 3)(), atoms["batch"]


def gcnii(width=64, depth=16):
    """Each layer mixes in the first layer's features, and its weights are shrunk towards the identity."""
    from torch_geometric.nn import GCN2Conv, Sequential

    layers = [(nn.Linear(NODE_FEATURES, width), "x -> x"), (nn.ReLU(), "x -> first")]
    layers.append((nn.Dropout(0.5), "first -> x"))
    for layer in range(1, depth + 1):
        convolution = GCN2Conv(width, alpha=0.1, theta=0.5, layer=layer)
        layers += [(convolution, "x, first, edge_index -> x"), nn.ReLU(), nn.Dropout(0.5)]
    return Sequential("x, edge_index", [*layers, nn.Linear(width, 7)])


def unimp(width=64, heads=4, depth=4):
    """UniMP's graph transformer: dot-product attention over neighbours, with a gated skip connection."""
    from torch_geometric.nn import Sequential, TransformerConv

    layers = []
    for before in [NODE_FEATURES] + [width] * (depth - 1):
        convolution = TransformerConv(before, width // heads, heads, beta=True, dropout=0.3)
        layers += [(convolution, "x, edge_index -> x"), nn.LayerNorm(width), nn.ReLU()]
    return Sequential("x, edge_index", [*layers, nn.Linear(width, 7)])


CASES = {
    "schnet": (geometric("SchNet", 64, 64, cutoff=5.0, interaction_graph=neighbours), conformers),
    "gcnii": (Factory("torch_geometric", gcnii), communities()),
    "unimp": (Factory("torch_geometric", unimp), communities()),
}
