"""Learning rates and number formats that do not suit the run."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW, NAdam

from benchmarks.pairs.data import bandit, digits, split
from benchmarks.pairs.networks import Net, convolutions, mlp, play
from benchmarks.pairs.registry import Reaches, Setup, accuracy, case, continues_text, r_squared
from benchmarks.pairs.varied.common import (
    COUNT,
    TOKENS,
    chains,
    clusters,
    pixel_accuracy,
    pretrain,
    recurrent_language_model,
    reviews,
    roads,
    sensors,
    token_loss,
)


@case("lr_too_high")
def tutorial_rate_for_regression(fixed):
    """A wide regressor takes a rate of 0.5 from a classification tutorial, with momentum."""
    batches, test = split(*sensors())
    model = mlp(6, 96, 64, 1)
    optimizer = SGD(model.parameters(), 0.02 if fixed else 0.5, 0.9, nesterov=True)
    return Setup(model, optimizer, batches, F.mse_loss, 150, r_squared(test))


@case("lr_too_high")
def exponent_without_minus_sign(fixed):
    """A masked-token model's rate is typed as 5e3 for 5e-3."""

    def run(net, x):
        h = net.embed(x)
        return net.head(net.norm(h + net.context(h.mT).mT))

    text = chains()[0]
    hidden = torch.rand(text.shape) < 0.2
    batches, test = split(text.masked_fill(hidden, 0), text.masked_fill(~hidden, -100), size=32)
    context = nn.Sequential(nn.Conv1d(24, 48, 3, padding=1), nn.GELU(), nn.Conv1d(48, 24, 1))
    embed, head = nn.Embedding(TOKENS, 24), nn.Linear(24, TOKENS)
    model = Net(run, embed=embed, context=context, norm=nn.LayerNorm(24), head=head)
    learned = Reaches(0.6, lambda model: (model(test[0]).argmax(-1) == test[1])[test[1] >= 0].float().mean())
    return Setup(model, Adam(model.parameters(), 5e-3 if fixed else 5e3), batches, token_loss, 120, learned)


@case("lr_too_high")
def nadam_keeps_rate_of_sgd(fixed):
    """A segmenter moves from SGD to NAdam, and keeps its rate of 0.3."""
    batches, test = split(*roads(), size=32)
    model = nn.Sequential(*convolutions(1, 8, 8, 8, 8), nn.Conv2d(8, 3, 1))
    optimizer = NAdam(model.parameters(), 5e-3 if fixed else 0.3)
    return Setup(model, optimizer, batches, F.cross_entropy, 90, pixel_accuracy(test))


@case("lr_too_high")
def backbone_rate_far_above_head(fixed):
    """A pretrained backbone is tuned at a rate of 2 where 2e-4 was meant, which wipes out its features."""
    x, y = digits(64)
    model = pretrain(mlp(64, 48, 48, 32, 10), split(x, y)[0])
    model[-1] = nn.Linear(32, 5)
    batches, test = split(x, y // 2)
    groups = [
        {"params": model[:-1].parameters(), "lr": 2e-4 if fixed else 2.0},
        {"params": model[-1].parameters()},
    ]
    loss = nn.CrossEntropyLoss(label_smoothing=0.1)
    return Setup(model, AdamW(groups, 5e-3), batches, loss, 120, accuracy(test))


@case("lr_too_low")
def rate_of_large_language_model(fixed):
    """A small language model is trained from scratch at the 2e-5 of a fine-tuning script."""
    batches, test = split(*chains(), size=32)
    model = recurrent_language_model()
    optimizer = AdamW(model.parameters(), 8e-3 if fixed else 2e-5, betas=(0.9, 0.95))
    return Setup(model, optimizer, batches, token_loss, 90, continues_text(test))


@case("lr_too_low")
def policy_gradient_with_timid_sgd(fixed):
    """A policy gradient uses plain SGD at a rate of 1e-3."""

    def loss(logits, best):
        log_probabilities, advantages = play(logits.softmax(1), best)
        return -(log_probabilities * advantages).mean()

    batches, test = split(*bandit())
    model = mlp(6, 32, 4, activation=nn.Tanh)
    return Setup(
        model, SGD(model.parameters(), 0.5 if fixed else 1e-3), batches, loss, 250, accuracy(test, 0.7)
    )


@case("lr_too_low")
def one_cycle_schedule_not_advanced(fixed):
    """A one-cycle schedule is built and never stepped, so a residual network keeps its starting rate."""

    def run(net, x):
        h = net.start(x)
        return net.head(h + net.branch(h))

    batches, test = split(*clusters())
    model = Net(run, start=nn.Linear(12, 32), branch=mlp(32, 48, 32), head=nn.Linear(32, 5))
    nn.init.zeros_(model.branch[-1].weight)
    optimizer = AdamW(model.parameters(), 2e-3)
    if not fixed:
        torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=80, cycle_momentum=False)
    return Setup(model, optimizer, batches, F.cross_entropy, 80, accuracy(test))


@case("low_precision")
def half_precision_nadam(fixed):
    """A bag-of-tokens model is loaded in float16, where the epsilon of NAdam rounds to zero."""

    def run(net, x):
        return net.head(net.embed(x).mean(1)).float()

    batches, test = split(*reviews())
    model = Net(run, embed=nn.Embedding(TOKENS, 16), head=mlp(16, 32, 4))
    model.to(torch.float32 if fixed else torch.float16)
    return Setup(model, NAdam(model.parameters(), 3e-3), batches, F.cross_entropy, 80, accuracy(test))


@case("low_precision")
def item_scores_in_bfloat16(fixed):
    """A table of item scores near 4 is refined in bfloat16, where steps of 0.003 round to nothing."""

    def run(net, x):
        return net.scores(x).float().mean(1)

    x, truth = torch.randint(40, (COUNT, 2)), 4 + 0.3 * torch.randn(40, 1)
    batches, test = split(x, truth[x].mean(1))
    scores = nn.Embedding.from_pretrained(truth + 0.3 * torch.randn(40, 1), freeze=False)
    model = Net(run, scores=scores).to(torch.float32 if fixed else torch.bfloat16)
    return Setup(model, Adam(model.parameters(), 3e-3), batches, F.mse_loss, 400, r_squared(test))


@case("low_precision")
def half_precision_adapter(fixed):
    """A low-rank adapter takes the float16 of its frozen base, where Adam divides zero by zero."""

    def run(net, x):
        update = net.up(net.down(x.to(net.down.weight.dtype)))
        return net.base[1:](net.base[0](x.half()) + update.half()).float()

    x, y = clusters()
    base = pretrain(mlp(12, 48, 5), split(x, y)[0]).half().requires_grad_(False)
    batches, test = split(x.roll(1, 1), y)
    dtype = torch.float32 if fixed else torch.float16
    down, up = nn.Linear(12, 6, bias=False, dtype=dtype), nn.Linear(6, 48, bias=False, dtype=dtype)
    nn.init.zeros_(up.weight)
    model = Net(run, base=base, down=down, up=up)
    return Setup(model, Adam([down.weight, up.weight], 5e-3), batches, F.cross_entropy, 120, accuracy(test))
