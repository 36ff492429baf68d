"""Weights that the optimiser or the gradient never reaches."""

import torch
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.nn import functional as F
from torch.optim import Adam, AdamW

from benchmarks.pairs.common.common import (
    WORDS,
    glyph_net,
    glyphs,
    melodies,
    melody_net,
    mixture,
    pendulum,
    pretrained,
    requests,
    token_loss,
    tones,
)
from benchmarks.pairs.data import split
from benchmarks.pairs.networks import Net, NetWithLoss, mlp
from benchmarks.pairs.registry import (
    Setup,
    accuracy,
    case,
    first,
    r_squared,
)


@case("not_updated")
def experts_in_plain_dict(fixed):
    """Each site's expert is kept in a Python dict, so only the shared first layer is trained."""

    def run(net, x):
        h = net.shared(x[:, :-1])
        return torch.where(x[:, -1:] > 0, net.experts["north"](h), net.experts["south"](h))

    (x, y), site = pendulum(), torch.randn(1920, 1).sign()
    batches, test = split(torch.cat([x, site], 1), y * site)
    experts = {site: mlp(16, 32, 2) for site in ("north", "south")}
    model = Net(run, shared=nn.Linear(3, 16), experts=nn.ModuleDict(experts) if fixed else experts)
    return Setup(model, Adam(model.parameters(), 3e-3), batches, F.mse_loss, 250, r_squared(test, 0.85))


@case("not_updated")
def averaged_copy_is_run(fixed):
    """The training pass runs the copy that is kept for weight averaging, which the optimiser lacks."""
    batches, test = split(*melodies(), size=32)
    original = melody_net()
    averaged = torch.optim.swa_utils.AveragedModel(original)
    optimizer = AdamW(original.parameters(), 5e-3)
    return Setup(original if fixed else averaged, optimizer, batches, token_loss, 80, accuracy(test))


@case("not_updated")
def groups_miss_convolutions(fixed):
    """Parameter groups are sorted by the layer's type, and the rule forgets the convolutions."""
    batches, test = split(*tones())
    body = [nn.Conv1d(1, 4, 7), nn.GroupNorm(1, 4), nn.GELU(), nn.Conv1d(4, 8, 5), nn.GELU()]
    model = nn.Sequential(*body, nn.Conv1d(8, 4, 1), nn.AdaptiveAvgPool1d(1), nn.Flatten())

    def weights(*types):
        return [p for layer in model if isinstance(layer, types) for p in layer.parameters()]

    decayed = weights(nn.Linear, nn.Conv1d if fixed else nn.Conv2d)
    optimizer = AdamW([{"params": decayed}, {"params": weights(nn.GroupNorm), "weight_decay": 0}], 1e-2)
    return Setup(model, optimizer, batches, F.cross_entropy, 120, accuracy(test))


@case("not_updated")
def adapter_missing_from_optimizer(fixed):
    """A frozen network gets a trainable input adapter, but the optimiser is given the frozen part."""
    x, y = mixture()
    backbone = pretrained(mlp(12, 48, 5), split(x, y)[0]).requires_grad_(False)
    batches, test = split(x @ torch.linalg.qr(torch.randn(12, 12))[0], y)
    model = nn.Sequential(nn.Linear(12, 12), backbone)
    optimizer = Adam((model[0] if fixed else backbone).parameters(), 1e-2)
    return Setup(model, optimizer, batches, F.cross_entropy, 200, accuracy(test))


@case("stuck")
def code_drawn_with_sample(fixed):
    """A variational bottleneck draws its code with `sample`, so the labels never reach the encoder."""

    def run(net, x):
        mean, spread = net.encoder(x).chunk(2, -1)
        posterior = Normal(mean, F.softplus(spread) + 1e-3)
        code = posterior.rsample() if fixed else posterior.sample()
        return net.head(code if net.training else mean), kl_divergence(posterior, Normal(0, 1))

    def loss(outputs, labels):
        return F.cross_entropy(outputs[0], labels) + 0.01 * outputs[1].mean()

    batches, test = split(*mixture())
    model = Net(run, encoder=mlp(12, 48, 12), head=nn.Linear(6, 5))
    return Setup(model, Adam(model.parameters(), 5e-3), batches, loss, 150, accuracy(test, pick=first))


@case("stuck")
def state_detached_after_each_step(fixed):
    """A recurrent cell's state is detached after every step, where after every sequence was meant."""

    def run(net, x):
        state = None
        for word in net.words(x).unbind(1):
            state = net.cell(word, state)
            state = state if fixed else state.detach()
        return net.head(state)

    batches, test = split(*requests())
    model = Net(run, words=nn.Embedding(WORDS, 16), cell=nn.GRUCell(16, 32), head=nn.Linear(32, 4))
    return Setup(model, Adam(model.parameters(), 1e-2), batches, F.cross_entropy, 100, accuracy(test))


@case("stuck")
def terms_summed_as_numbers(fixed):
    """The main term is read with `item` for the log and then added, so only the side term trains."""

    def run(net, x):
        code = net.encoder(x)
        return net.head(code), F.mse_loss(net.decoder(code), x)

    def loss(outputs, labels):
        main = F.cross_entropy(outputs[0], labels, label_smoothing=0.1)
        return (main if fixed else main.item()) + 0.3 * outputs[1]

    batches, test = split(*mixture())
    model = NetWithLoss(run, loss, encoder=mlp(12, 48, 16), decoder=mlp(16, 32, 12), head=nn.Linear(16, 5))
    learned = accuracy(test, pick=lambda output: output[0][0])
    return Setup(model, Adam(model.parameters(), 3e-3), batches, None, 150, learned)


@case("stuck")
def hash_bits_from_sign(fixed):
    """A hashing network takes the sign of its code with no straight-through gradient."""

    def run(net, x):
        soft = net.encoder(x).tanh()
        return net.head(soft + (soft.sign() - soft).detach() if fixed else soft.sign())

    batches, test = split(*glyphs())
    model = Net(run, encoder=glyph_net(16), head=nn.Linear(16, 4))
    return Setup(model, Adam(model.parameters(), 5e-3), batches, F.cross_entropy, 150, accuracy(test))
