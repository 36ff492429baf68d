"""More runs to tune on, with the tasks, networks and schedules that only they use.

The two tables say what each run is meant to do, but only its losses label it.
"""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import nn, optim

from benchmarks.instability.networks import (
    VGG,
    Recurrent,
    RecurrentModel,
    ResNet,
    ScaleInvariant,
    Transformer,
)
from benchmarks.instability.optimisers import (
    adam,
    adamw,
    constant,
    one_cycle,
    restarts,
    rmsprop,
    sgd,
    step_decay,
    warm_up,
)
from benchmarks.instability.tasks import (
    EXAMPLES,
    Task,
    contrastive_loss,
    digits,
    load,
    prose,
    small_digits,
    small_rows,
    token_loss,
)
from benchmarks.instability.training import Run
from benchmarks.pairs import data


def mirror():
    """Seven symbols and then the same in reverse, of which only the second part is scored."""
    symbols = torch.randint(20, (EXAMPLES, 7))
    unscored = torch.full_like(symbols, -100)
    return Task(F.pad(symbols, (0, 7)), torch.cat([unscored, symbols.flip(1)], 1), 20, token_loss)


def forecast():
    """The next value of a noisy sine wave."""
    waves = data.waves(15, EXAMPLES)
    return Task(waves[:, :-1, None], waves[:, -1:], 1, F.mse_loss)


def one_hot_digits():
    """MNIST as a regression on one-hot targets."""
    task = load(digits)
    return replace(task, targets=3 * F.one_hot(task.targets).float(), loss=F.mse_loss)


def row_embedding():
    """Scikit-learn's digits by rows, to be mapped so that digits of a kind lie together."""
    return replace(small_rows(), outputs=12, loss=contrastive_loss)


def log_of_softmax(task):
    """The same task, under a loss whose gradient is not finite once any probability underflows to zero."""

    def loss(logits, targets):
        return F.nll_loss(logits.softmax(-1).log().flatten(0, -2), targets.flatten())

    return lambda: replace(load(task), loss=loss)


def exponential(length, factor):
    """A geometric rise by this factor, and then the full rate."""
    return lambda step: factor ** min(0.0, step / length - 1)


def inverse_root(length):
    """A linear rise, and then a fall with the square root of the step."""
    return lambda step: min((step + 1) / length, math.sqrt(length / (step + 1)))


def triangles(period):
    """A rate that cycles between a tenth of itself and the whole."""
    return lambda step: 1 - 0.9 * abs(2 * (step % period) / period - 1)


class DiagonalRecurrence(nn.Module):
    """A linear recurrence whose decay factors may pass 1 unless they are bounded."""

    def __init__(self, width, bounded):
        super().__init__()
        self.input_size = self.hidden_size = width
        self.bounded = bounded
        self.decay = nn.Parameter(0.9 * torch.rand(width))
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.GELU())

    def forward(self, x):
        decay = self.decay.tanh() if self.bounded else self.decay
        state, states = 0, []
        for value in x.unbind(1):
            state = decay * state + value
            states.append(state)
        return self.mlp(torch.stack(states, 1)), state


@dataclass(frozen=True)
class StateSpace:
    """A small state-space model."""

    family = "recurrent"
    width: int
    bounded: bool = False

    def __call__(self, task):
        return RecurrentModel(task, DiagonalRecurrence(self.width, self.bounded))


FAILING = {
    # Transformers
    "mirror_attention_growth": Run(
        mirror, Transformer(2, 40, activation="gelu"), adamw(), 0.2, warm_up(550), 550, 16, seed=11
    ),
    "mirror_inverse_root": Run(
        mirror,
        Transformer(3, 40, "post", activation="gelu", stock=True),
        adam(beta2=0.98),
        0.055,
        inverse_root(400),
        500,
        16,
        seed=12,
    ),
    "post_norm_radam": Run(
        prose, Transformer(2, 56, "post", 4), optim.RAdam, 0.09, constant, 600, 12, seed=13
    ),
    "rows_underflow": Run(
        log_of_softmax(small_rows),
        Transformer(2, 40, None, activation="gelu"),
        adam(0.95, 0.95),
        0.008,
        constant,
        800,
        48,
        seed=15,
    ),
    "rows_nesterov": Run(
        small_rows,
        Transformer(2, 40, None, activation="gelu"),
        sgd(0.95, nesterov=True),
        0.15,
        exponential(550, 15),
        650,
        56,
        seed=16,
    ),
    "encoder_collapse": Run(
        row_embedding, Transformer(3, 24, "post"), adam(), 0.05, warm_up(450), 500, 48, seed=17
    ),
    "post_norm_sgd": Run(
        mirror, Transformer(2, 40, "post"), sgd(0.9, 0.003), 1.2, warm_up(500), 600, 16, seed=19
    ),
    "mirror_nadam": Run(
        mirror,
        Transformer(3, 40, None, activation="silu"),
        optim.NAdam,
        0.025,
        warm_up(350),
        550,
        16,
        seed=20,
    ),
    "language_rmsprop": Run(
        prose,
        Transformer(2, 40, None, 4),
        rmsprop(momentum=0.8),
        0.02,
        exponential(450, 40),
        550,
        12,
        seed=14,
    ),
    # Convolutional networks
    "vgg_radam": Run(digits, VGG(3, 20), optim.RAdam, 0.1, constant, 600, 48, seed=21),
    "elu_nesterov": Run(
        small_digits,
        VGG(3, 20, activation="elu"),
        sgd(0.9, nesterov=True),
        0.3,
        exponential(500, 40),
        600,
        48,
        seed=22,
    ),
    "resnet_regression": Run(
        one_hot_digits, ResNet(2, 24, activation="gelu"), sgd(0.9), 1.2, warm_up(600), 700, 48, seed=23
    ),
    "vgg_rprop": Run(digits, VGG(3, 20), optim.Rprop, 0.001, constant, 600, 16, seed=25),
    "resnet_underflow": Run(
        log_of_softmax(small_digits), ResNet(2, 24), adam(0.95, 0.95), 0.008, constant, 900, 48, seed=26
    ),
    "tanh_saturation": Run(
        small_digits, VGG(3, 12, activation="tanh"), adam(), 0.13, triangles(1200), 700, 48, seed=27
    ),
    "shrinking_filters": Run(
        digits, ScaleInvariant(3, 20, 5), sgd(0.95, 0.02), 4.0, exponential(450, 100), 550, 48, seed=28
    ),
    "vgg_long_momentum": Run(
        small_digits, VGG(3, 20), adam(0.99, 0.93), 0.008, warm_up(50), 700, 48, seed=29
    ),
    "vgg_triangle": Run(digits, VGG(2, 20), optim.NAdam, 0.12, triangles(1100), 600, 40, seed=24),
    # Recurrent networks
    "state_space_growth": Run(prose, StateSpace(64), sgd(0.9), 0.5, warm_up(500), 900, 24, seed=31),
    "state_space_encoder": Run(small_rows, StateSpace(64), adam(), 0.2, warm_up(800), 900, 64, seed=32),
    "forecast_relu_rnn": Run(
        forecast, Recurrent("relu", 2, 56), sgd(0.9), 0.25, warm_up(600), 800, 48, seed=33
    ),
    "rnn_underflow": Run(
        log_of_softmax(small_rows),
        Recurrent("relu", 1, 112),
        adam(0.95, 0.95),
        0.003,
        constant,
        900,
        48,
        seed=35,
    ),
    "gru_rmsprop": Run(
        small_rows,
        Recurrent("gru", 2, 40),
        rmsprop(momentum=0.5),
        0.15,
        exponential(550, 60),
        650,
        48,
        seed=36,
    ),
    "tanh_rnn_radam": Run(prose, Recurrent("tanh", 2, 72), optim.RAdam, 0.6, warm_up(750), 750, 24, seed=37),
    "rnn_embedding_collapse": Run(
        row_embedding, Recurrent("relu", 1, 80), adam(), 0.09, warm_up(750), 800, 48, seed=40
    ),
    "forecast_lstm": Run(
        forecast, Recurrent("lstm", 1, 56), sgd(0.95), 2.0, exponential(600, 50), 800, 48, seed=38
    ),
    "rnn_long_momentum": Run(
        small_rows, Recurrent("relu", 2, 80), adam(0.98, 0.9), 0.004, constant, 800, 48, seed=39
    ),
}

HEALTHY = {
    # Transformers
    "mirror_qk_norm": replace(
        FAILING["mirror_attention_growth"],
        network=Transformer(2, 40, activation="gelu", qk_norm=True),
        rate=0.1,
    ),
    "mirror_lower_peak": replace(FAILING["mirror_inverse_root"], rate=0.01),
    "post_norm_radam_lower_rate": replace(FAILING["post_norm_radam"], rate=0.012),
    "rows_stable_loss": replace(FAILING["rows_underflow"], task=small_rows),
    "rows_nesterov_clipped": replace(FAILING["rows_nesterov"], clip=0.3),
    "encoder_restarts": replace(FAILING["encoder_collapse"], rate=0.005, schedule=restarts(170)),
    "mirror_fast_rise": Run(
        mirror,
        Transformer(2, 40, heads=4, activation="gelu"),
        adamw(beta2=0.98),
        0.1,
        exponential(450, 50),
        500,
        16,
        seed=41,
    ),
    "adafactor_batch_of_6": Run(
        prose, Transformer(2, 40, None), optim.Adafactor, 0.1, constant, 600, 6, seed=42
    ),
    "language_rmsprop_lower_rate": replace(FAILING["language_rmsprop"], rate=0.002),
    # Convolutional networks
    "vgg_radam_lower_rate": replace(FAILING["vgg_radam"], rate=0.02),
    "elu_nesterov_clipped": replace(FAILING["elu_nesterov"], clip=0.3),
    "resnet_regression_lower_rate": replace(FAILING["resnet_regression"], rate=0.3),
    "resnet_stable_loss": replace(FAILING["resnet_underflow"], task=small_digits),
    "tanh_cycles": replace(FAILING["tanh_saturation"], rate=0.012, schedule=triangles(230)),
    "filters_light_decay": replace(FAILING["shrinking_filters"], optimiser=sgd(0.95, 5e-5)),
    "vgg_closer_moments": replace(FAILING["vgg_long_momentum"], optimiser=adam(0.95, 0.97)),
    "vgg_adafactor": Run(digits, VGG(3, 20), optim.Adafactor, 0.15, constant, 600, 32, seed=30),
    "group_norm_batch_of_10": Run(
        small_digits, VGG(2, 20, "group"), sgd(0.9, 5e-4), 0.02, step_decay(350), 800, 10, seed=43
    ),
    # Recurrent networks
    "state_space_bounded": replace(FAILING["state_space_growth"], network=StateSpace(64, bounded=True)),
    "state_space_restarts": replace(FAILING["state_space_encoder"], rate=0.02, schedule=restarts(300)),
    "forecast_relu_rnn_clipped": replace(FAILING["forecast_relu_rnn"], clip=0.1),
    "rnn_stable_loss": replace(FAILING["rnn_underflow"], task=small_rows),
    "gru_rmsprop_lower_rate": replace(FAILING["gru_rmsprop"], rate=0.012),
    "tanh_rnn_radam_lower_rate": replace(FAILING["tanh_rnn_radam"], rate=0.04),
    "forecast_lstm_one_cycle": replace(FAILING["forecast_lstm"], rate=0.2, schedule=one_cycle(350, 800)),
    "rnn_embedding_inverse_root": replace(
        FAILING["rnn_embedding_collapse"], rate=0.01, schedule=inverse_root(250)
    ),
    "rnn_batch_of_5": Run(
        prose, Recurrent("relu", 1, 80), optim.Adafactor, 0.2, step_decay(600), 900, 5, seed=44
    ),
}

RUNS = FAILING | HEALTHY
