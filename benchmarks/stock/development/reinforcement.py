"""Policies and value functions."""

import torch
from torch import nn

from benchmarks.stock.factories import (
    DECODER,
    PATCHES,
    TOWER,
    Factory,
    box,
    call,
    discrete,
    plain,
    policy,
    transformers,
)
from benchmarks.stock.inputs.common import BATCH, named, noise, padded, padding_mask, positional
from benchmarks.stock.inputs.images import pixels
from benchmarks.stock.inputs.reinforcement import actions, observations, screens, trajectories
from benchmarks.stock.inputs.series import series
from benchmarks.stock.inputs.text import image_prompts

PENDULUM = box(3, low=-8.0, high=8.0), box(1)
GEMMA = DECODER | {"model_type": "gemma", "num_hidden_layers": 4, "num_key_value_heads": 1, "head_dim": 32}


class ImpalaBlock(nn.Sequential):
    def __init__(self, width):
        first, second = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        super().__init__(nn.ReLU(), first, nn.ReLU(), second)

    def forward(self, x):
        return x + super().forward(x)


class Impala(nn.Module):
    """IMPALA's residual network for 64-pixel screens, with a policy head and a value head."""

    def __init__(self):
        super().__init__()
        layers = []
        for before, after in [(4, 16), (16, 32), (32, 32)]:
            layers += [nn.Conv2d(before, after, 3, padding=1), nn.MaxPool2d(3, 2, 1)]
            layers += [ImpalaBlock(after), ImpalaBlock(after)]
        self.body = nn.Sequential(*layers, nn.ReLU(), nn.Flatten(), nn.Linear(32 * 8 * 8, 256), nn.ReLU())
        self.policy, self.value = nn.Linear(256, 15), nn.Linear(256, 1)

    def forward(self, screens):
        features = self.body(screens / 255)
        return self.policy(features), self.value(features)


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


def demonstrations(steps=16, joints=8):
    """One camera's view, a padded instruction, the robot's state and the actions that follow."""
    motion = series(1 + steps, joints, count=BATCH)()
    real = torch.cat([torch.ones(BATCH, 16, dtype=torch.long), padding_mask(16)()], 1)
    return {
        "state": motion[:, 0],
        "actions": motion[:, 1:],
        "input_ids": image_prompts(3, 16)()["input_ids"] * real,
        "attention_mask": real,
        "pixel_values": pixels(low=-1.0)()[:, None],
        "pixel_attention_mask": torch.ones(BATCH, 1, dtype=torch.bool),
    }


CASES = {
    "ppo_mlp": (
        policy("ppo.MlpPolicy", box(4, low=-5.0, high=5.0), discrete(2)),
        observations("CartPole-v1"),
    ),
    "ppo_nature_cnn": (
        policy("ppo.CnnPolicy", box(4, 84, 84, low=0, high=255, dtype="uint8"), discrete(6)),
        screens(),
    ),
    "dqn": (
        policy("dqn.MlpPolicy", box(6, low=-30.0, high=30.0), discrete(3), part="q_net"),
        observations("Acrobot-v1"),
    ),
    "sac_actor": (
        policy("sac.MlpPolicy", box(3, low=-8.0, high=8.0), box(1), part="actor"),
        observations("Pendulum-v1"),
    ),
    "decision_transformer": (
        transformers("DecisionTransformerModel", state_dim=11, act_dim=3),
        trajectories(),
    ),
    "td3_twin_critic": (
        policy("td3.MlpPolicy", *PENDULUM, part="critic"),
        positional(observations("Pendulum-v1"), actions(1)),
    ),
    "a2c_state_dependent_noise": (
        policy("a2c.MlpPolicy", *PENDULUM, use_sde=True),
        observations("Pendulum-v1"),
    ),
    "impala": (plain(Impala), screens(64)),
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
    "alphazero": (plain(AlphaZero), boards),
    "pi0": (
        transformers(
            "PI0ForConditionalGeneration",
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
            max_state_dim=8,
            max_action_dim=8,
        ),
        demonstrations,
    ),
}
