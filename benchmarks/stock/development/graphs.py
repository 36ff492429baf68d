"""Networks that classify nodes or graphs, predict links or predict the properties of molecules."""

import torch
from torch import nn

from benchmarks.stock.factories import Factory, geometric
from benchmarks.stock.inputs.common import named, noise
from benchmarks.stock.inputs.graphs import NODE_FEATURES, communities, molecules


def relational_gcn():
    from torch_geometric.nn import RGCNConv, Sequential

    signature = "x, edge_index, edge_type"
    first, second = RGCNConv(NODE_FEATURES, 64, 4), RGCNConv(64, 7, 4)
    return Sequential(signature, [(first, f"{signature} -> x"), nn.ReLU(), (second, f"{signature} -> x")])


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


def appnp(width=64):
    """A perceptron, whose predictions spread over the graph by personalised PageRank."""
    from torch_geometric.nn import APPNP, Sequential

    layers = [(nn.Dropout(0.5), "x -> x"), nn.Linear(NODE_FEATURES, width), nn.ReLU(), nn.Dropout(0.5)]
    return Sequential("x, edge_index", [*layers, nn.Linear(width, 7), (APPNP(10, 0.1), "x, edge_index -> x")])


class Mpnn(nn.Module):
    """The network of PyTorch Geometric's QM9 example: messages that depend on bonds, a GRU and Set2Set."""

    def __init__(self, width=32, steps=3):
        from torch_geometric.nn import NNConv, Set2Set

        super().__init__()
        self.steps = steps
        self.stem = nn.Linear(NODE_FEATURES, width)
        bonds = nn.Sequential(nn.Linear(4, 2 * width), nn.ReLU(), nn.Linear(2 * width, width**2))
        self.messages = NNConv(width, width, bonds, aggr="mean")
        self.update = nn.GRU(width, width)
        self.readout = Set2Set(width, processing_steps=3)
        self.head = nn.Sequential(nn.Linear(2 * width, width), nn.ReLU(), nn.Linear(width, 1))

    def forward(self, x, edge_index, edge_attr, batch):
        state = self.stem(x).relu()[None]
        for _ in range(self.steps):
            _, state = self.update(self.messages(state[0], edge_index, edge_attr).relu()[None], state)
        return self.head(self.readout(state[0], batch))


def interactions(nodes=4000):
    """The links between users, who are the first half of the nodes, and items."""
    links = communities(nodes)()["edge_index"]
    users = links < nodes // 2
    return links[:, users[0] != users[1]]


CASES = {
    "gcn": (geometric("GCN", NODE_FEATURES, 128, 2, 7, dropout=0.5), communities(2000)),
    "gat": (geometric("GAT", NODE_FEATURES, 64, 2, 7, heads=8, dropout=0.6, act="elu"), communities(2000)),
    "graphsage": (geometric("GraphSAGE", NODE_FEATURES, 256, 3, 7, dropout=0.5), communities()),
    "gin": (
        geometric("GIN", NODE_FEATURES, 128, 5, 7, norm="batch_norm", jk="cat"),
        molecules("x", "edge_index"),
    ),
    "edge_cnn": (geometric("EdgeCNN", NODE_FEATURES, 64, 3, 7), communities()),
    "graph_unet": (geometric("GraphUNet", NODE_FEATURES, 32, 7, depth=3), communities()),
    "attentive_fp": (
        geometric(
            "AttentiveFP", NODE_FEATURES, 128, 1, edge_dim=4, num_layers=2, num_timesteps=2, dropout=0.2
        ),
        molecules("x", "edge_index", "edge_attr", "batch"),
    ),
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
    "schnet": (geometric("SchNet", 64, 64, cutoff=5.0, interaction_graph=neighbours), conformers),
    "gcnii": (Factory("torch_geometric", gcnii), communities()),
    "unimp": (Factory("torch_geometric", unimp), communities()),
    "appnp": (Factory("torch_geometric", appnp), communities(4000)),
    "mpnn": (Factory("torch_geometric", Mpnn), molecules("x", "edge_index", "edge_attr", "batch")),
    "lightgcn": (geometric("LightGCN", 4000, 128, 3), interactions),
}
