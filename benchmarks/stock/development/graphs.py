"""Networks that classify nodes or whole graphs."""

import torch
from torch import nn

from benchmarks.stock.factories import Factory, geometric
from benchmarks.stock.inputs.common import named
from benchmarks.stock.inputs.graphs import NODE_FEATURES, communities, molecules


def relational_gcn():
    from torch_geometric.nn import RGCNConv, Sequential

    signature = "x, edge_index, edge_type"
    first, second = RGCNConv(NODE_FEATURES, 64, 4), RGCNConv(64, 7, 4)
    return Sequential(signature, [(first, f"{signature} -> x"), nn.ReLU(), (second, f"{signature} -> x")])


CASES = {
    "relational_gcn": (Factory("torch_geometric", relational_gcn), communities(2000, relations=4)),
    "linkx": (geometric("LINKX", 1000, NODE_FEATURES, 128, 7, num_layers=2, dropout=0.5), communities(1000)),
    "sgformer": (
        geometric("SGFormer", NODE_FEATURES, 128, 7),
        named(communities(1000), batch=lambda: torch.zeros(1000, dtype=torch.long)),
    ),
    "neural_fingerprint": (
        geometric("NeuralFingerprint", NODE_FEATURES, 128, 64, 3),
        molecules("x", "edge_index", "batch"),
    ),
}
