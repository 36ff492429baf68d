"""Networks that classify nodes or whole graphs."""

import torch
from torch import nn

from benchmarks.stock.factories import Factory, geometric
from benchmarks.stock.inputs.common import named
from benchmarks.stock.inputs.graphs import NODE_FEATURES, communities, molecules


def degree_histogram():
    return molecules("edge_index")()["edge_index"][1].bincount().bincount()


def deeper_gcn(width=64, depth=14):
    """Pre-activation residual blocks, whose softmax aggregation learns its temperature."""
    from torch_geometric.nn import DeepGCNLayer, GENConv, Sequential

    layers = [(nn.Linear(NODE_FEATURES, width), "x -> x")]
    for _ in range(depth):
        convolution = GENConv(width, width, learn_t=True, norm="layer")
        block = DeepGCNLayer(convolution, nn.LayerNorm(width), nn.ReLU(), dropout=0.1)
        layers.append((block, "x, edge_index -> x"))
    return Sequential("x, edge_index", [*layers, nn.LayerNorm(width), nn.ReLU(), nn.Linear(width, 7)])


def graph_gps(width=64, depth=5):
    """Message passing beside attention over each whole molecule."""
    from torch_geometric.nn import GPSConv, ResGatedGraphConv, Sequential, global_mean_pool

    signature = "x, edge_index, batch"
    layers = [(nn.Linear(NODE_FEATURES, width), "x -> x")]
    layers += [
        (GPSConv(width, ResGatedGraphConv(width, width), heads=4), f"{signature} -> x") for _ in range(depth)
    ]
    return Sequential(signature, [*layers, (global_mean_pool, "x, batch -> x"), nn.Linear(width, 7)])


CASES = {
    "pna": (
        geometric(
            "PNA",
            NODE_FEATURES,
            64,
            4,
            7,
            norm="batch_norm",
            aggregators=["mean", "min", "max", "std"],
            scalers=["identity", "amplification", "attenuation"],
            deg=Factory("torch", degree_histogram),
            edge_dim=4,
        ),
        molecules("x", "edge_index", "edge_attr"),
    ),
    "deeper_gcn": (Factory("torch_geometric", deeper_gcn), communities(500)),
    "graph_gps": (Factory("torch_geometric", graph_gps), molecules("x", "edge_index", "batch")),
    "polynormer": (
        geometric("Polynormer", NODE_FEATURES, 64, 7),
        named(communities(), batch=lambda: torch.zeros(1000, dtype=torch.long)),
    ),
}
