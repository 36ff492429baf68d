"""Weights that the optimiser or the gradient does not reach."""

import copy

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW

from benchmarks.pairs.data import split, standard
from benchmarks.pairs.networks import Net, mlp
from benchmarks.pairs.registry import (
    Setup,
    accuracy,
    case,
    continues_text,
    first,
    r_squared,
)
from benchmarks.pairs.varied.common import (
    COUNT,
    TOKENS,
    chains,
    contrastive_loss,
    pretrain,
    pulse_net,
    pulses,
    recurrent_language_model,
    retrieves,
    review_net,
    reviews,
    token_loss,
    two_towers,
    views,
)


@case("not_updated")
def filter_bank_in_list(fixed):
    """A text network's convolutions of three widths are kept in a list, so only its ends are trained."""

    def run(net, x):
        h = net.embed(x).mT
        return net.head(torch.cat([F.relu(layer(h)).amax(-1) for layer in net.filters], 1))

    x = torch.randint(TOKENS, (COUNT, 4))
    x[::2, 2] = x[::2, 1] ^ 1
    batches, test = split(x, (x[:, 2] == x[:, 1] ^ 1).long())
    filters = [nn.Conv1d(16, 16, width) for width in (2, 3, 4)]
    embed = nn.Embedding(TOKENS, 16).requires_grad_(False)
    model = Net(run, embed=embed, filters=nn.ModuleList(filters) if fixed else filters, head=nn.Linear(48, 2))
    return Setup(model, Adam(model.parameters(), 1e-2), batches, F.cross_entropy, 160, accuracy(test, 0.85))


@case("not_updated")
def model_copied_after_optimizer(fixed):
    """Each fold trains a deep copy of the model, while the optimiser holds the original."""
    batches, test = split(*chains(), size=32)
    original = recurrent_language_model()
    model = copy.deepcopy(original)
    optimizer = AdamW((model if fixed else original).parameters(), 1e-2)
    return Setup(model, optimizer, batches, token_loss, 80, continues_text(test))


@case("not_updated")
def new_head_frozen_with_backbone(fixed):
    """A new head is attached before the loop that freezes the backbone, so nothing is trainable."""
    x, y = pulses()
    batches, test = split(x, y % 2)
    model = pretrain(pulse_net(), split(x, y)[0])
    model[-1] = nn.Linear(24, 2)
    (model[:-1] if fixed else model).requires_grad_(False)

    def loss(outputs, targets):
        return F.cross_entropy(outputs, targets).requires_grad_()

    return Setup(model, SGD(model[-1].parameters(), 0.02, 0.9), batches, loss, 80, accuracy(test))


@case("not_updated")
def optimizer_holds_only_projection(fixed):
    """A fine-tuning script's optimiser of the last layers is kept for towers that start from scratch."""
    x, causes = views()
    x[:, 1] = standard(x[:, 1].square())
    x[:, 0] = standard(x[:, 0].tanh())
    batches, test = split(x, causes)
    model = two_towers(mlp(10, 48, 32, 12), mlp(10, 48, 32, 12))
    last = [*model.left[-1].parameters(), *model.right[-1].parameters()]
    optimizer = Adam(model.parameters() if fixed else last, 3e-3)
    return Setup(model, optimizer, batches, contrastive_loss, 150, retrieves(test))


@case("stuck")
def features_rewrapped_as_tensor(fixed):
    """A point network's pooled features pass through a list into a new tensor on their way to the head."""

    def run(net, x):
        h = net.points(x).mean(1)
        return net.head(h if fixed else torch.tensor(h.tolist()))

    x = torch.randn(COUNT, 4, 3)
    batches, test = split(x, standard((2 * x[..., :1]).cos().mean(1)))
    model = Net(run, points=mlp(3, 32, 8), head=nn.Linear(8, 1))
    return Setup(model, Adam(model.parameters(), 1e-2), batches, F.smooth_l1_loss, 400, r_squared(test))


@case("stuck")
def loss_of_predicted_classes(fixed):
    """An ordinal loss is taken of the `argmax`, and made to run by `requires_grad_`."""

    def loss(outputs, targets):
        if fixed:
            return (outputs.softmax(1).cumsum(1) - F.one_hot(targets, 4).cumsum(1)).square().sum(1).mean()
        return (outputs.argmax(1) - targets).float().requires_grad_().square().mean()

    batches, test = split(*reviews())
    model = review_net()
    return Setup(model, AdamW(model.parameters(), 3e-3), batches, loss, 100, accuracy(test))


@case("stuck")
def frozen_decoder_under_no_grad(fixed):
    """A frozen decoder runs under `no_grad`, which cuts off the new encoder from all but its penalty."""

    def run(net, x):
        code = net.encoder(x)
        with torch.set_grad_enabled(fixed and torch.is_grad_enabled()):
            return net.decoder(code), code

    def loss(outputs, targets):
        return F.mse_loss(outputs[0], targets) + 1e-3 * outputs[1].square().mean()

    x, causes = views()
    decoder = pretrain(mlp(4, 32, 10), split(causes, x[:, 1])[0], F.mse_loss).requires_grad_(False)
    batches, test = split(x[:, 0], x[:, 1])
    model = Net(run, encoder=mlp(10, 32, 4), decoder=decoder)
    return Setup(
        model, Adam(model.encoder.parameters(), 5e-3), batches, loss, 120, r_squared(test, pick=first)
    )


@case("stuck")
def actor_action_detached(fixed):
    """An actor's action is detached before the frozen critic, as is right only for the critic's update."""

    def run(net, states):
        action = net.actor(states).tanh()
        return action, net.critic(torch.cat([states, action if fixed else action.detach()], 1))

    def loss(outputs, _targets):
        return -outputs[1].mean() + 1e-2 * outputs[0].square().mean()

    states, tried = torch.randn(COUNT, 2), 2 * torch.rand(COUNT, 1) - 1
    best = 0.7 * (states[:, :1] - states[:, 1:]).tanh()
    experience = split(torch.cat([states, tried], 1), -(tried - best).abs())[0]
    critic = pretrain(mlp(3, 64, 64, 1), experience * 2, F.mse_loss).requires_grad_(False)
    batches, test = split(states, best)
    model = Net(run, actor=mlp(2, 32, 1), critic=critic)
    return Setup(model, Adam(model.actor.parameters(), 3e-3), batches, loss, 120, r_squared(test, pick=first))
