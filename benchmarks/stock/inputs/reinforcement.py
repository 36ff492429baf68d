"""Observations, actions and trajectories."""

import torch

from benchmarks.stock.inputs.common import BATCH, maker, noise, padded, seeded
from benchmarks.stock.inputs.images import gray, pan
from benchmarks.stock.inputs.series import series


@maker
def observations(environment, count=32):
    """Every tenth state of a Gymnasium environment under random actions."""
    import gymnasium

    states = []
    with gymnasium.make(environment) as env:
        env.reset(seed=0)
        env.action_space.seed(0)
        for _ in range(10 * count):
            state, _, terminated, truncated, _ = env.step(env.action_space.sample())
            states.append(torch.tensor(state))
            if terminated or truncated:
                env.reset()
    return torch.stack(states[::10])


@maker
def actions(width, count=32):
    return 2 * torch.rand(count, width, generator=seeded()) - 1


@maker
def screens(size=84, count=16):
    """Stacks of four gray frames, as bytes."""
    return (255 * pan(gray(size + 4, count)(), 4, size)[:, 0]).to(torch.uint8)


@maker
def trajectories(length=20):
    """Keywords for a Decision Transformer, padded on the left as in its paper's code."""
    batch = padded("states", series(length, 11, count=BATCH), side="left")()
    real = batch["attention_mask"][..., None]
    rewards = real * (1 + 0.1 * noise(BATCH, length, 1)())
    return batch | {
        "actions": real * actions(3, BATCH * length)().view(BATCH, length, 3),
        "rewards": rewards,
        "returns_to_go": real * rewards.flip(1).cumsum(1).flip(1) / length,
        "timesteps": (batch["attention_mask"].cumsum(1) - 1).clamp(min=0),
    }
