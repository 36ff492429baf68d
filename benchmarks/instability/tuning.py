"""The half to tune on. The two tables say what each run is meant to do, but only its losses label it."""

from dataclasses import replace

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
    adding,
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
    "post_norm_warm_up": Run(prose, Transformer(3, 48, "post", 4), adamw(), 0.04, warm_up(400), 500, 16),
    "post_norm_encoder": Run(
        small_rows,
        Transformer(3, 32, "post", stock=True),
        adam(beta2=0.9999, eps=1e-12),
        0.022,
        warm_up(250),
        600,
    ),
    "attention_growth": Run(echo, Transformer(2, 48), adam(), 0.1, warm_up(400), 500),
    "attention_one_cycle": Run(
        echo, Transformer(2, 48, heads=4, stock=True), adamw(), 0.15, one_cycle(400, 1000), 600, 16
    ),
    "no_norm_adam": Run(prose, Transformer(3, 32, None), adam(), 0.02, warm_up(50), 700, 16),
    "no_norm_sgd": Run(small_rows, Transformer(2, 48, None), sgd(0.9), 0.15, warm_up(600), 700, 64),
    "no_norm_language_sgd": Run(prose, Transformer(2, 48, None), sgd(0.9), 0.5, warm_up(400), 600, 16),
    "transformer_small_eps": Run(
        echo, Transformer(3, 48, None), adam(beta2=0.99, eps=1e-15), 0.012, warm_up(30), 800, 16
    ),
    "transformer_logit_drift": Run(naive(echo), Transformer(1, 48, None), adam(beta2=0.95), 0.003, steps=800),
    # Convolutional networks
    "vgg_sgd_warm_up": Run(digits, VGG(2, 16), sgd(0.9), 0.3, warm_up(600), 600, 64),
    "vgg_adam_warm_up": Run(digits, VGG(3, 16), adam(), 0.08, warm_up(500), 600, 64),
    "vgg_dying_relus": Run(digits, VGG(4, 16), adam(), 0.035, warm_up(200), 700),
    "vgg_rmsprop": Run(digits, VGG(3, 16), rmsprop(momentum=0.9), 0.005, warm_up(400), 700, 64),
    "vgg_mismatched_betas": Run(small_digits, VGG(2, 16), adam(0.99, 0.9, eps=1e-12), 0.01, steps=700),
    "resnet_warm_up": Run(digits, ResNet(4, 16), sgd(0.9), 0.5, warm_up(700), 700, 64),
    "scale_invariant_decay": Run(
        small_digits, ScaleInvariant(4, 16, 3), sgd(0.9, 0.03), 3.0, warm_up(600), 600, 64
    ),
    "batch_norm_decay": Run(digits, VGG(4, 16, "batch"), sgd(0.9, 0.05), 0.4, warm_up(500), 600, 64),
    "embedding_collapse": Run(embedding, VGG(3, 16), adam(decay=0.02), 0.2, warm_up(700), 600, 64),
    # Recurrent networks
    "relu_rnn_warm_up": Run(prose, Recurrent("relu", 1, 96), sgd(0.9), 1.0, warm_up(500), 1000),
    "relu_rnn_small_batch": Run(prose, Recurrent("relu", 1, 128), sgd(0.9), 0.65, warm_up(150), 900, 16),
    "relu_rnn_encoder": Run(small_rows, Recurrent("relu", 1, 128), sgd(0.9), 0.14, warm_up(250), 900, 64),
    "relu_rnn_adam": Run(prose, Recurrent("relu", 2, 96), adam(), 0.06, warm_up(400), 700),
    "rnn_mismatched_betas": Run(
        small_rows, Recurrent("relu", 1, 96), adam(0.99, 0.9), 0.003, constant, 900, 64
    ),
    "rnn_logit_drift": Run(naive(echo), Recurrent("relu", 1, 128), adam(0.97, 0.95), 0.005, steps=900),
    "tanh_rnn_warm_up": Run(small_rows, Recurrent("tanh", 1, 128), adam(), 0.05, warm_up(700), 800, 64),
    "lstm_warm_up": Run(prose, Recurrent("lstm", 1, 64), sgd(0.9), 30.0, warm_up(700), 800),
    "gru_warm_up": Run(prose, Recurrent("gru", 1, 64), sgd(0.9), 4.0, warm_up(500), 600, 16),
}

HEALTHY = {
    # Transformers
    "post_norm_lower_rate": replace(FAILING["post_norm_warm_up"], rate=0.012),
    "attention_qk_norm": replace(FAILING["attention_growth"], network=Transformer(2, 48, qk_norm=True)),
    "attention_lower_peak": replace(FAILING["attention_one_cycle"], rate=0.02),
    "no_norm_adam_lower_rate": replace(FAILING["no_norm_adam"], rate=0.009),
    "no_norm_sgd_clipped": replace(FAILING["no_norm_sgd"], clip=0.5),
    "transformer_final_norm": replace(FAILING["transformer_logit_drift"], network=Transformer(1, 48)),
    "transformer_restarts": replace(FAILING["post_norm_encoder"], rate=0.004, schedule=restarts(200)),
    "transformer_batch_of_4": Run(echo, Transformer(2, 32), adam(), 0.003, step_decay(400), 800, 4),
    "transformer_near_zero": Run(
        echo, Transformer(2, 32, "post"), adam(beta2=0.99999, eps=1e-15), 0.01, constant, 700, 16
    ),
    # Convolutional networks
    "vgg_sgd_clipped": replace(FAILING["vgg_sgd_warm_up"], clip=0.25),
    "vgg_adam_lower_rate": replace(FAILING["vgg_adam_warm_up"], rate=0.015),
    "vgg_rmsprop_lower_rate": replace(FAILING["vgg_rmsprop"], rate=0.0015),
    "vgg_closer_betas": replace(FAILING["vgg_mismatched_betas"], optimiser=adam(0.95, 0.95, eps=1e-12)),
    "resnet_rate_drops": replace(FAILING["resnet_warm_up"], rate=0.05, schedule=step_decay(300)),
    "scale_invariant_light_decay": replace(FAILING["scale_invariant_decay"], optimiser=sgd(0.9, 1e-4)),
    "batch_norm_restarts": replace(
        FAILING["batch_norm_decay"], optimiser=sgd(0.9, 5e-4), rate=0.1, schedule=restarts(200)
    ),
    "embedding_no_decay": replace(FAILING["embedding_collapse"], optimiser=adam()),
    "vgg_batch_of_8": Run(digits, VGG(2, 16, "batch"), adam(), 0.002, constant, 900, 8),
    # Recurrent networks
    "relu_rnn_clipped": replace(FAILING["relu_rnn_warm_up"], clip=0.25),
    "relu_rnn_encoder_clipped": replace(FAILING["relu_rnn_encoder"], clip=0.5),
    "relu_rnn_adam_lower_rate": replace(FAILING["relu_rnn_adam"], rate=0.012),
    "tanh_rnn_lower_rate": replace(FAILING["tanh_rnn_warm_up"], rate=0.007),
    "lstm_lower_rate": replace(FAILING["lstm_warm_up"], rate=8.0),
    "rnn_near_zero": Run(echo, Recurrent("relu", 1, 96), adam(eps=1e-15), 0.004, steps=900),
    "gru_restarts": Run(digit_rows, Recurrent("gru", 1, 48), adam(), 0.01, restarts(200), 800),
    "gru_after_plateau": Run(adding, Recurrent("gru", 1, 32), adam(), 0.01, constant, 700, 64),
    "lstm_batch_of_12": Run(
        digit_rows, Recurrent("lstm", 1, 64), rmsprop(), 0.005, step_decay(500), 1000, 12, clip=1.0
    ),
}

RUNS = FAILING | HEALTHY
