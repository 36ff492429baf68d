"""Networks that classify nodes or whole graphs."""

from benchmarks.stock.factories import geometric
from benchmarks.stock.inputs.graphs import NODE_FEATURES, communities, molecules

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
}
