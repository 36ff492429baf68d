"""The half for scoring only: do not read it or tune on it.

A model chose these runs by their loss curves alone, without reading or running the watcher. The two tables
say what each run is meant to do, but only its losses label it.
"""

from dataclasses import replace

from torch import optim

from benchmarks.instability.development import (
    StateSpace,
    exponential,
    forecast,
    inverse_root,
    log_of_softmax,
    mirror,
    one_hot_digits,
    triangles,
)
from benchmarks.instability.networks import VGG, Recurrent, ResNet, ScaleInvariant, Transformer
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
    digit_rows,
    digits,
    echo,
    embedding,
    naive,
    prose,
    small_digits,
    small_rows,
)
from benchmarks.instability.training import Run

FAILING = {
    # Transformers
    "prose_attention_growth": Run(
        prose, Transformer(2, 36, heads=3), adamw(0.0, 0.98), 0.35, exponential(450, 60), 550, 20, seed=101
    ),
    "echo_post_norm": Run(
        echo,
        Transformer(3, 36, "post", 3, "gelu"),
        adam(beta2=0.99),
        0.05,
        one_cycle(420, 1100),
        520,
        20,
        seed=102,
    ),
    "bands_post_norm": Run(
        digit_rows,
        Transformer(2, 36, "post", 3, stock=True),
        optim.NAdam,
        0.04,
        exponential(420, 30),
        520,
        28,
        seed=103,
    ),
    "mirror_no_norm_sgd": Run(
        mirror, Transformer(2, 36, None, 3), sgd(0.85), 0.45, warm_up(600), 700, 20, seed=104
    ),
    "bands_no_norm_adamw": Run(
        digit_rows,
        Transformer(3, 28, None, activation="silu"),
        adamw(),
        0.04,
        inverse_root(420),
        560,
        28,
        seed=105,
    ),
    "echo_radam": Run(
        echo, Transformer(2, 44, None, activation="gelu"), optim.RAdam, 0.087, constant, 620, 20, seed=106
    ),
    "mirror_underflow": Run(
        log_of_softmax(mirror),
        Transformer(2, 36, None, 3),
        adam(0.93, 0.95),
        0.007,
        warm_up(40),
        750,
        20,
        seed=107,
    ),
    "rows_logit_drift": Run(
        naive(small_rows), Transformer(2, 36, None, 3), adam(0.96, 0.93), 0.023, constant, 800, 40, seed=108
    ),
    "bands_encoder_sgd": Run(
        digit_rows,
        Transformer(2, 28, None, activation="gelu"),
        sgd(0.9, nesterov=True),
        0.25,
        exponential(520, 12),
        600,
        44,
        seed=109,
    ),
    "echo_rmsprop": Run(
        echo, Transformer(2, 36, "post", 3), rmsprop(0.95, 0.6), 0.04, triangles(1000), 580, 24, seed=110
    ),
    # Convolutional networks
    "leaky_vgg_sgd": Run(
        small_digits,
        VGG(3, 24, activation="leaky_relu"),
        sgd(0.92),
        0.4,
        one_cycle(550, 1200),
        650,
        40,
        seed=111,
    ),
    "silu_vgg_nesterov": Run(
        digits, VGG(2, 24, activation="silu"), sgd(0.85, nesterov=True), 0.35, warm_up(600), 650, 56, seed=112
    ),
    "vgg_adamw_dying_relus": Run(
        small_digits, VGG(4, 14), adamw(0.02, 0.99), 0.12, exponential(520, 40), 650, 40, seed=113
    ),
    "vgg_regression_rmsprop": Run(
        one_hot_digits, VGG(2, 18), rmsprop(0.98, 0.7), 0.025, exponential(550, 50), 680, 40, seed=114
    ),
    "gelu_vgg_long_momentum": Run(
        small_digits,
        VGG(2, 18, activation="gelu"),
        adam(0.985, 0.9),
        0.015,
        inverse_root(400),
        470,
        40,
        seed=115,
    ),
    "resnet_one_cycle": Run(
        small_digits,
        ResNet(3, 20, activation="silu"),
        sgd(0.93),
        0.8,
        one_cycle(600, 1300),
        700,
        28,
        seed=116,
    ),
    "resnet_logit_drift": Run(
        naive(small_digits), ResNet(3, 22), adam(0.96, 0.93), 0.018, warm_up(80), 850, 56, seed=117
    ),
    "scale_invariant_triangle": Run(
        small_digits, ScaleInvariant(3, 14, 4), sgd(0.93, 0.04), 3.0, triangles(1200), 620, 40, seed=118
    ),
    "group_norm_decay": Run(
        digits, VGG(3, 14, "group"), sgd(0.92, 0.03), 0.35, exponential(480, 25), 600, 40, seed=119
    ),
    "embedding_nadam": Run(
        embedding, VGG(2, 20, activation="tanh"), optim.NAdam, 0.1, warm_up(550), 620, 56, seed=120
    ),
    # Recurrent networks
    "echo_relu_rnn_sgd": Run(
        echo, Recurrent("relu", 1, 104), sgd(0.8, nesterov=True), 0.7, exponential(800, 8), 950, 56, seed=121
    ),
    "bands_relu_rnn": Run(
        digit_rows, Recurrent("relu", 1, 88), sgd(0.85), 0.2, exponential(700, 12), 900, 56, seed=122
    ),
    "mirror_relu_rnn_adamw": Run(
        mirror, Recurrent("relu", 1, 120), adamw(beta2=0.99), 0.07, exponential(750, 20), 850, 40, seed=123
    ),
    "rows_rnn_logit_drift": Run(
        naive(small_rows), Recurrent("relu", 2, 72), adam(0.96, 0.93), 0.013, warm_up(100), 950, 56, seed=124
    ),
    "echo_long_momentum": Run(
        echo, Recurrent("relu", 1, 88), adam(0.98, 0.92), 0.003, warm_up(120), 900, 40, seed=125
    ),
    "echo_tanh_rnn": Run(
        echo, Recurrent("tanh", 2, 60), optim.NAdam, 0.07, one_cycle(600, 1400), 750, 28, seed=126
    ),
    "rows_lstm_sgd": Run(
        small_rows, Recurrent("lstm", 2, 44), sgd(0.93), 6.0, exponential(650, 30), 780, 40, seed=127
    ),
    "prose_gru_rmsprop": Run(
        prose, Recurrent("gru", 1, 56), rmsprop(0.98, 0.7), 0.2, exponential(520, 80), 640, 20, seed=128
    ),
    "bands_state_space": Run(
        digit_rows, StateSpace(80), sgd(0.9, nesterov=True), 0.1, exponential(700, 12), 900, 80, seed=129
    ),
    "forecast_gru_radam": Run(
        forecast, Recurrent("gru", 1, 44), optim.RAdam, 0.5, warm_up(650), 720, 40, seed=130
    ),
}

HEALTHY = {
    # Transformers
    "prose_qk_norm": replace(
        FAILING["prose_attention_growth"], network=Transformer(2, 36, heads=3, qk_norm=True), rate=0.1
    ),
    "echo_post_norm_lower_peak": replace(FAILING["echo_post_norm"], rate=0.016),
    "bands_post_norm_restarts": replace(FAILING["bands_post_norm"], rate=0.0029, schedule=restarts(180)),
    "mirror_sgd_clipped": replace(FAILING["mirror_no_norm_sgd"], clip=0.5),
    "bands_pre_norm": replace(
        FAILING["bands_no_norm_adamw"], network=Transformer(3, 28, activation="silu"), rate=0.012, steps=480
    ),
    "echo_radam_near_zero": replace(FAILING["echo_radam"], rate=0.0087),
    "mirror_stable_loss": replace(FAILING["mirror_underflow"], task=mirror),
    "bands_encoder_clipped": replace(FAILING["bands_encoder_sgd"], clip=0.4),
    "echo_rmsprop_lower_rate": replace(FAILING["echo_rmsprop"], rate=0.006),
    "prose_batch_of_3": Run(
        prose, Transformer(2, 28, "post"), optim.NAdam, 0.012, inverse_root(150), 750, 3, seed=131
    ),
    # Convolutional networks
    "leaky_vgg_clipped": replace(FAILING["leaky_vgg_sgd"], clip=0.25, steps=550),
    "silu_vgg_lower_rate": replace(FAILING["silu_vgg_nesterov"], rate=0.1),
    "vgg_adamw_batch_norm": replace(FAILING["vgg_adamw_dying_relus"], network=VGG(4, 14, "batch"), rate=0.07),
    "vgg_regression_lower_rate": replace(FAILING["vgg_regression_rmsprop"], rate=0.003),
    "gelu_vgg_closer_betas": replace(FAILING["gelu_vgg_long_momentum"], optimiser=adam(0.93, 0.96)),
    "resnet_restarts": replace(FAILING["resnet_one_cycle"], rate=0.04, schedule=restarts(240)),
    "resnet_near_zero": replace(FAILING["resnet_logit_drift"], task=small_digits, rate=0.012),
    "scale_invariant_weak_decay": replace(FAILING["scale_invariant_triangle"], optimiser=sgd(0.93, 2e-4)),
    "embedding_lower_rate": replace(FAILING["embedding_nadam"], rate=0.015),
    "resnet_batch_of_6": Run(
        digits, ResNet(2, 14, "group"), adamw(), 0.004, one_cycle(250, 900), 900, 6, seed=132
    ),
    # Recurrent networks
    "echo_relu_rnn_clipped": replace(FAILING["echo_relu_rnn_sgd"], clip=0.3),
    "bands_relu_rnn_clipped": replace(FAILING["bands_relu_rnn"], clip=0.6),
    "mirror_relu_rnn_lower_rate": replace(FAILING["mirror_relu_rnn_adamw"], rate=0.0047),
    "rows_rnn_stable_loss": replace(FAILING["rows_rnn_logit_drift"], task=small_rows, rate=0.009),
    "echo_tanh_rnn_near_zero": replace(FAILING["echo_tanh_rnn"], rate=0.012),
    "rows_lstm_cycles": replace(FAILING["rows_lstm_sgd"], rate=0.35, schedule=triangles(260)),
    "prose_gru_lower_rate": replace(FAILING["prose_gru_rmsprop"], rate=0.018),
    "bands_state_space_bounded": replace(
        FAILING["bands_state_space"], network=StateSpace(80, bounded=True), rate=0.035
    ),
    "forecast_gru_restarts": replace(FAILING["forecast_gru_radam"], rate=0.05, schedule=restarts(240)),
    "gru_batch_of_7": Run(
        small_rows, Recurrent("gru", 1, 56), adamw(beta2=0.98), 0.007, step_decay(450), 1000, 7, seed=133
    ),
}

RUNS = FAILING | HEALTHY
