"""A robot's policy, and action values for a team of agents."""

import torch
from torch import nn

from benchmarks.stock.factories import DECODER, PATCHES, TOWER, Factory, transformers
from benchmarks.stock.inputs.common import BATCH, seeded
from benchmarks.stock.inputs.images import pixels
from benchmarks.stock.inputs.series import series
from benchmarks.stock.inputs.text import image_prompts

GEMMA = DECODER | {"model_type": "gemma", "num_hidden_layers": 4, "num_key_value_heads": 1, "head_dim": 32}


def demonstrations(steps=16, joints=8):
    """One camera's view, an instruction and the actions that follow."""
    prompts = image_prompts(3, 16)()["input_ids"]
    return {
        "actions": series(steps, joints, count=BATCH)(),
        "input_ids": prompts,
        "attention_mask": torch.ones_like(prompts),
        "pixel_values": pixels(low=-1.0)()[:, None],
        "pixel_attention_mask": torch.ones(BATCH, 1, dtype=torch.bool),
    }


class Dgn(nn.Module):
    """DGN: agents attend to their neighbours twice, and the head reads the features of every layer."""

    def __init__(self, width=128, heads=8, actions=5):
        from torch_geometric.nn import TransformerConv

        super().__init__()
        self.encoder = nn.Sequential(
            nn.Linear(8, 4 * width), nn.ReLU(), nn.Linear(4 * width, width), nn.ReLU()
        )
        self.attentions = nn.ModuleList(
            TransformerConv(width, width // heads, heads, root_weight=False) for _ in range(2)
        )
        self.projections = nn.ModuleList(nn.Linear(width, width) for _ in range(2))
        self.head = nn.Linear(3 * width, actions)

    def forward(self, x, edge_index):
        features = [self.encoder(x)]
        for attention, projection in zip(self.attentions, self.projections, strict=True):
            features.append(projection(attention(features[-1], edge_index)).relu())
        return self.head(torch.cat(features, 1))


def teams(count=64, agents=20):
    """Agents on a square. Each sees where it and its three nearest neighbours are, and is linked to them."""
    positions = 2 * torch.rand(count, agents, 2, generator=seeded()) - 1
    nearest = torch.cdist(positions, positions).topk(4, largest=False).indices  # the agent itself is first
    nearest = (nearest + agents * torch.arange(count).view(-1, 1, 1)).flatten(0, 1)
    positions = positions.flatten(0, 1)
    offsets = positions[nearest[:, 1:]] - positions[:, None]
    return {
        "x": torch.cat([positions, offsets.flatten(1)], 1),
        "edge_index": torch.stack([nearest.flatten(), nearest[:, 0].repeat_interleave(4)]),
    }


CASES = {
    "pi05": (
        transformers(
            "PI05ForConditionalGeneration",
            vlm_config={
                "model_type": "paligemma",
                "text_config": GEMMA,
                "vision_config": TOWER
                | PATCHES
                | {"model_type": "siglip_vision_model", "vision_use_head": False},
                "projection_dim": 128,
                "hidden_size": 128,
                "image_token_index": 3,
            },
            dit_config=GEMMA | {"hidden_size": 64, "intermediate_size": 256},
            chunk_size=16,
            max_action_dim=8,
        ),
        demonstrations,
    ),
    "dgn": (Factory("torch_geometric", Dgn), teams),
}
