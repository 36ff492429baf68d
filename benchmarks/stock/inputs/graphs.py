"""A graph of communities, and batches of molecules."""

import torch
from torch.nn import functional as F

from benchmarks.stock.inputs.common import maker, seeded, standardised

NODE_FEATURES = 32


@maker
def communities(nodes=1000, relations=None):
    """One graph with 7 communities, whose nodes have their community's features plus noise."""
    generator = seeded()
    community = torch.randint(7, (nodes,), generator=generator)
    chance = torch.where(community[:, None] == community, 28 / nodes, 1 / nodes)
    linked = (torch.rand(nodes, nodes, generator=generator) < chance).triu(1)
    centres = torch.randn(7, NODE_FEATURES, generator=generator)
    features = 0.5 * centres[community] + torch.randn(nodes, NODE_FEATURES, generator=generator)
    graph = {"x": standardised(features, 0), "edge_index": (linked | linked.T).nonzero().T.contiguous()}
    if relations:
        graph["edge_type"] = torch.randint(relations, graph["edge_index"].shape[1:], generator=generator)
    return graph


@maker
def molecules(*keys, count=32):
    """Random trees of 10 to 25 atoms in one batch, with one-hot atoms and bonds: the parts in `keys`."""
    generator = seeded()
    sizes = torch.randint(10, 26, (count,), generator=generator)
    batch = torch.arange(count).repeat_interleave(sizes)
    atoms = torch.arange(len(batch))
    first = (sizes.cumsum(0) - sizes)[batch]
    parents = (atoms - torch.randint(1, 4, atoms.shape, generator=generator)).maximum(first)
    bonds = torch.stack([atoms, parents])[:, atoms != first]
    frequencies = 1 / torch.arange(1.0, NODE_FEATURES + 1) ** 2
    elements = torch.multinomial(frequencies, len(atoms), replacement=True, generator=generator)
    parts = {
        "x": F.one_hot(elements, NODE_FEATURES).float(),
        "edge_index": torch.cat([bonds, bonds.flip(0)], 1),
        "edge_attr": F.one_hot(torch.randint(4, bonds.shape[1:], generator=generator), 4)
        .float()
        .repeat(2, 1),
        "batch": batch,
    }
    return {key: parts[key] for key in keys}
