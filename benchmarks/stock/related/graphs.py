"""Networks that classify nodes, predict links or predict the properties of molecules."""

from torch import nn

from benchmarks.stock.factories import Factory, geometric
from benchmarks.stock.inputs.graphs import NODE_FEATURES, communities, molecules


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
    "appnp": (Factory("torch_geometric", appnp), communities(4000)),
    "mpnn": (Factory("torch_geometric", Mpnn), molecules("x", "edge_index", "edge_attr", "batch")),
    "lightgcn": (geometric("LightGCN", 4000, 128, 3), interactions),
}
