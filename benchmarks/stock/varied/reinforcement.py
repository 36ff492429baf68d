"""Policies and value functions."""

import torch
from torch import nn

from benchmarks.stock.factories import Factory, box, call, plain, policy
from benchmarks.stock.inputs.common import BATCH, named, padded, positional
from benchmarks.stock.inputs.reinforcement import observations, screens
from benchmarks.stock.inputs.series import series


class DuelingLstm(nn.Module):
    """A recurrent Q-network after R2D2: convolutions, an LSTM, and heads for the value and the advantages."""

    def __init__(self, width=256, actions=6):
        super().__init__()
        shapes = [(1, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3)]
        layers = [part for shape in shapes for part in (nn.Conv2d(*shape), nn.ReLU())]
        self.body = nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 7 * 7, width), nn.ReLU())
        self.memory = nn.LSTM(width, width, batch_first=True)
        self.value, self.advantage = (
            nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, size)) for size in (1, actions)
        )

    def forward(self, frames):
        features = self.body(frames.flatten(0, 1)[:, None] / 255)
        states, _ = self.memory(features.unflatten(0, frames.shape[:2]))
        advantages = self.advantage(states)
        return self.value(states) + advantages - advantages.mean(-1, keepdim=True)


def camera_and_state():
    from gymnasium.spaces import Dict

    return Dict(camera=box(4, 84, 84, low=0, high=255, dtype="uint8")(), state=box(3, low=-8.0, high=8.0)())


CASES = {
    "ppo_multi_input": (
        policy("ppo.MultiInputPolicy", Factory("gymnasium", camera_and_state), box(2)),
        positional(named(camera=screens(count=32), state=observations("Pendulum-v1"))),
    ),
    "dueling_lstm": (plain(DuelingLstm), screens()),
    "gated_transformer": (  # after GTrXL, whose GRU gates replace the residual sums
        call(
            "x_transformers.ContinuousTransformerWrapper",
            dim_in=11,
            dim_out=6,
            max_seq_len=32,
            attn_layers=call(
                "x_transformers.Decoder", dim=64, depth=6, heads=2, gate_residual=True, rel_pos_bias=True
            ),
        ),
        padded("x", series(32, 11, count=BATCH), "mask", dtype=torch.bool),
    ),
}
