"""Policies and value functions."""

import torch
from torch import nn

from benchmarks.stock.factories import box, plain, policy
from benchmarks.stock.inputs.common import noise
from benchmarks.stock.inputs.reinforcement import observations


def normalised_convolution(before, after, size=3):
    return nn.Sequential(nn.Conv2d(before, after, size, padding="same", bias=False), nn.BatchNorm2d(after))


class AlphaZero(nn.Module):
    """A residual tower at the board's resolution, with heads for the move and the outcome."""

    def __init__(self, side=9, width=32, depth=9):
        super().__init__()
        self.stem = normalised_convolution(3, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                normalised_convolution(width, width), nn.ReLU(), normalised_convolution(width, width)
            )
            for _ in range(depth)
        )
        self.policy, self.value = (
            nn.Sequential(normalised_convolution(width, planes, 1), nn.ReLU(), nn.Flatten())
            for planes in (2, 1)
        )
        self.policy.append(nn.Linear(2 * side**2, side**2 + 1))
        self.value.extend([nn.Linear(side**2, 64), nn.ReLU(), nn.Linear(64, 1), nn.Tanh()])

    def forward(self, boards):
        x = self.stem(boards).relu()
        for block in self.blocks:
            x = (x + block(x)).relu()
        return self.policy(x), self.value(x)


def boards(side=9, count=32):
    """Planes for each player's randomly placed stones, and a constant one for whose turn it is."""
    draws = noise(count, side, side)()
    turn = (torch.arange(count) % 2 == 0).view(-1, 1, 1).expand_as(draws)
    return torch.stack([draws > 0.7, draws < -0.7, turn], 1).float()


CASES = {
    "ddpg_actor": (
        policy("ddpg.MlpPolicy", box(3, low=-8.0, high=8.0), box(1), part="actor"),
        observations("Pendulum-v1", 1024),
    ),
    "alphazero": (plain(AlphaZero), boards),
}
