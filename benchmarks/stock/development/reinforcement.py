"""Policies and value functions."""

from torch import nn

from benchmarks.stock.factories import box, plain, policy
from benchmarks.stock.inputs.common import positional
from benchmarks.stock.inputs.reinforcement import actions, observations, screens

PENDULUM = box(3, low=-8.0, high=8.0), box(1)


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


CASES = {
    "td3_twin_critic": (
        policy("td3.MlpPolicy", *PENDULUM, part="critic"),
        positional(observations("Pendulum-v1"), actions(1)),
    ),
    "a2c_state_dependent_noise": (
        policy("a2c.MlpPolicy", *PENDULUM, use_sde=True),
        observations("Pendulum-v1"),
    ),
    "impala": (plain(Impala), screens(64)),
}
