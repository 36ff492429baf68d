"""Learning rates that are too high or too low, and updates that half precision loses."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, Adamax, AdamW, NAdam, RMSprop

from benchmarks.pairs.data import digits, split, table
from benchmarks.pairs.networks import Net, mlp
from benchmarks.pairs.rare.common import (
    arm,
    clouds,
    counting,
    gated_mlp,
    motif_net,
    motifs,
    rings,
    symbol_lstm,
    train_briefly,
)
from benchmarks.pairs.registry import (
    Setup,
    accuracy,
    case,
    continues_text,
    r_squared,
)


@case("lr_too_high")
def rate_and_momentum_swapped(fixed):
    """SGD is given its momentum and its rate by position, in the wrong order."""
    batches, test = split(*arm())
    model = gated_mlp(3, 2)
    optimizer = SGD(model.parameters(), *((0.02, 0.9) if fixed else (0.9, 0.02)))
    return Setup(model, optimizer, batches, F.mse_loss, 150, r_squared(test))


@case("lr_too_high")
def base_rate_without_its_schedule(fixed):
    """A transformer keeps the base rate of 2 of an inverse-root schedule that is never attached."""

    def run(net, x):
        h = torch.cat([net.start.expand(len(x), 1, -1), net.embed(x)], 1)
        return net.head(net.layer(h)[:, 0])

    batches, test = split(*clouds(), size=32)
    layer = nn.TransformerEncoderLayer(24, 2, 48, 0.0, batch_first=True)
    start = nn.Parameter(torch.randn(1, 1, 24))
    model = Net(run, start=start, embed=nn.Linear(3, 24), layer=layer, head=nn.Linear(24, 3))
    optimizer = Adam(model.parameters(), 2e-3 if fixed else 2.0, (0.9, 0.98), 1e-9)
    return Setup(model, optimizer, batches, F.cross_entropy, 120, accuracy(test))


@case("lr_too_high")
def searched_exponent_with_wrong_base(fixed):
    """A search found a rate of ten to the -2.3, and the final run takes two to that power."""
    batches, test = split(*rings())
    model = mlp(2, 96, 96, 96, 96, 4)
    optimizer = NAdam(model.parameters(), (10 if fixed else 2) ** -2.3)
    return Setup(model, optimizer, batches, nn.MultiMarginLoss(), 200, accuracy(test))


@case("lr_too_low")
def finished_run_restores_its_rate(fixed):
    """Training on new data loads the optimiser of a finished run, with the last rate of its schedule."""
    model = train_briefly(motif_net(), split(*motifs())[0], steps=30)
    batches, test = split(*motifs())
    optimizer = AdamW(model.parameters(), 5e-3)
    if not fixed:
        optimizer.load_state_dict(AdamW(model.parameters(), 1e-6).state_dict())
    return Setup(model, optimizer, batches, F.cross_entropy, 150, accuracy(test))


@case("lr_too_low")
def mean_loss_divided_by_token_count(fixed):
    """A loss that already is a mean is divided by the number of tokens, which shrinks every step of SGD."""

    def loss(logits, labels):
        return F.cross_entropy(logits.mT, labels, reduction="sum" if fixed else "mean") / labels.numel()

    batches, test = split(*counting(), size=32)
    model = symbol_lstm()
    return Setup(model, SGD(model.parameters(), 0.5, 0.9), batches, loss, 150, continues_text(test))


@case("lr_too_low")
def rate_typed_with_two_exponents(fixed):
    """A preference model's rate of 0.003 is typed as 0.003e-3."""

    def run(net, x):
        return net.reward(x)[..., 0]

    def loss(rewards, preferred):
        return -F.logsigmoid(rewards.diff()[:, 0] * (2 * preferred - 1)).mean()

    x, y = table(4096)
    batches, test = split(x.view(-1, 2, 8), y.view(-1, 2).argmax(1))
    model = Net(run, reward=mlp(8, 48, 48, 1, activation=nn.GELU))
    return Setup(
        model, RMSprop(model.parameters(), 0.003 if fixed else 0.003e-3), batches, loss, 200, accuracy(test)
    )


@case("low_precision")
def half_precision_adamax(fixed):
    """In float16 Adamax's epsilon is zero, so a pixel that is always blank gives its weights 0 / 0."""
    x, y = digits(64)
    dtype = torch.float32 if fixed else torch.float16
    batches, test = split(((x - x.min()) / 2).to(dtype), y, size=32)
    model = mlp(64, 32, 10, activation=nn.SiLU).to(dtype)
    return Setup(model, Adamax(model.parameters(), 1e-2), batches, F.cross_entropy, 150, accuracy(test))


@case("low_precision")
def landmarks_refined_in_bfloat16(fixed):
    """A map's landmarks, some units from the origin, are refined in bfloat16, which drops small steps."""

    def run(net, x):
        return (net.places(x[:, 0]) - net.places(x[:, 1])).float() - (guess[x[:, 0]] - guess[x[:, 1]])

    guess = (2 * torch.randn(30, 3)).bfloat16().float()
    errors, pairs = 0.25 * torch.randn(30, 3), torch.randint(30, (2432, 2))
    batches, test = split(pairs, errors[pairs[:, 0]] - errors[pairs[:, 1]])
    places = nn.Embedding.from_pretrained(guess.clone(), freeze=False)
    model = Net(run, places=places if fixed else places.bfloat16())
    return Setup(model, Adam(model.parameters(), 2e-3), batches, F.mse_loss, 500, r_squared(test, 0.85))


@case("low_precision")
def bfloat16_weights_under_plain_sgd(fixed):
    """A network is fine-tuned by SGD with its weights in bfloat16, where the late, small steps are lost."""

    def run(net, x):
        return net.body(x.to(net.body[0].weight.dtype)).float()

    x = torch.randn(2432, 32)
    body = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32))
    for layer in body[::2]:
        nn.init.orthogonal_(layer.weight)
    with torch.no_grad():
        batches, test = split(x, body(x) + x @ torch.randn(32, 32) / 32)
    model = Net(run, body=body if fixed else body.bfloat16())
    return Setup(model, SGD(model.parameters(), 0.04), batches, F.mse_loss, 600, r_squared(test, 0.97))
