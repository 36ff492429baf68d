"""Policies and value functions."""

from benchmarks.stock.factories import box, discrete, policy, transformers
from benchmarks.stock.inputs.reinforcement import observations, screens, trajectories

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
}
