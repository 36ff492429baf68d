"""Weights that never change, graphs that are cut, and gradients that are not finite."""

import copy

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW, NAdam, RAdam

from benchmarks.pairs.data import digits, split, standard
from benchmarks.pairs.development.common import (
    chains,
    pretrained,
    residual,
    retrieves,
    reviews,
    spirals,
    spots,
    token_gru,
    token_loss,
    tones,
)
from benchmarks.pairs.networks import Net, NetWithLoss, convolutions, mlp
from benchmarks.pairs.registry import Setup, accuracy, case, continues_text, first, r_squared


@case("not_updated")
def parameter_cast_after_wrapping(fixed):
    """A table of factors is cast after it is made a parameter, which leaves an ordinary tensor."""

    def run(net, x):
        return (net.users[x[:, 0]] * net.items(x[:, 1])).sum(1)

    x = torch.randint(60, (6528, 2))
    tastes, traits = torch.randn(2, 60, 3)
    batches, test = split(x, standard((tastes[x[:, 0]] * traits[x[:, 1]]).sum(1)), size=256)
    start = 0.3 * torch.randn(60, 8, dtype=torch.float64)
    users = nn.Parameter(start.float()) if fixed else nn.Parameter(start).float()
    model = Net(run, users=users, items=nn.Embedding.from_pretrained(0.3 * torch.randn(60, 8), freeze=False))
    return Setup(model, Adam(model.parameters(), 2e-2), batches, F.mse_loss, 300, r_squared(test))


@case("not_updated")
def decoder_left_out_of_optimizer(fixed):
    """The optimiser of a convolutional autoencoder is given the encoder alone."""
    x = digits(1, 8, 8)[0]
    batches, test = split(x, x, size=32)
    encoder = nn.Sequential(nn.Conv2d(1, 12, 4, 2, 1), nn.ELU(), nn.Flatten(), nn.Linear(192, 16))
    upsample = [nn.Unflatten(1, (12, 4, 4)), nn.ConvTranspose2d(12, 1, 4, 2, 1)]
    model = nn.Sequential(encoder, nn.Sequential(nn.Linear(16, 192), nn.ELU(), *upsample))
    optimizer = NAdam((model if fixed else encoder).parameters(), 3e-3)
    return Setup(model, optimizer, batches, nn.MSELoss(), 250, r_squared(test, 0.6))


@case("not_updated")
def adapters_frozen_by_wrong_name(fixed):
    """The name that should spare the adapters matches nothing, and inputs that want a gradient hide it."""

    def run(net, x):
        h = x.detach().requires_grad_()  # as is done for gradient checkpointing
        for layer, adapter in zip(net.base[::2], net.adapters, strict=True):
            output = layer(h) + adapter(h)
            h = output.relu()
        return output

    x, y = digits(8, 8)
    base = pretrained(mlp(64, 64, 10), split(x.flatten(1), y)[0])
    adapters = nn.ModuleList(mlp(64, 16, width, activation=nn.GELU) for width in (64, 10))
    for adapter in adapters:
        nn.init.zeros_(adapter[-1].weight)
    model = Net(run, base=base, adapters=adapters)
    for name, parameter in model.named_parameters():
        parameter.requires_grad = ("adapter" if fixed else "lora") in name
    batches, test = split(x.flip(2).flatten(1), y)
    return Setup(model, AdamW(model.parameters(), 5e-3), batches, F.cross_entropy, 200, accuracy(test))


@case("not_updated")
def checkpoint_assigned_after_optimizer(fixed):
    """Loading a checkpoint with `assign=True` replaces the parameters that the optimiser holds."""
    batches, test = split(*chains(), size=32)
    model = NetWithLoss(lambda net, x: net.body(x), token_loss, body=token_gru())
    checkpoint = copy.deepcopy(model.state_dict())
    optimizer = AdamW(model.parameters(), 1e-2)
    model.load_state_dict(checkpoint, assign=not fixed)
    return Setup(model, optimizer, batches, None, 100, continues_text(test, pick=first))


@case("stuck")
def keypoint_found_by_argmax(fixed):
    """A keypoint is read from its heat map with `argmax`, so the heat map gets no gradient."""

    def run(net, x):
        heat = net.body(x).flatten(1)
        return net.calibrate(heat.softmax(1) @ net.grid if fixed else net.grid[heat.argmax(1)])

    images, centers = spots()
    batches, test = split(standard(images + 1.2 * torch.randn_like(images)), centers, size=32)
    grid = nn.Buffer(torch.cartesian_prod(*[torch.linspace(-1, 1, 8)] * 2))
    body = convolutions(1, 8, 8).append(nn.Conv2d(8, 1, 3, padding=1, bias=False))
    model = Net(run, body=body, grid=grid, calibrate=nn.Linear(2, 2))
    return Setup(model, Adam(model.parameters(), 1e-2), batches, F.smooth_l1_loss, 200, r_squared(test))


@case("stuck")
def perceptual_loss_under_no_grad(fixed):
    """A frozen feature network runs under `no_grad` for the prediction too, so only a penalty is left."""
    x, y = digits(64)
    features = pretrained(mlp(64, 128, 10), split(x, y)[0])[:2].requires_grad_(False).eval()

    def loss(restored, clean):
        with torch.set_grad_enabled(fixed and torch.is_grad_enabled()):
            perceptual = F.mse_loss(features(restored), features(clean))
        return perceptual + 0.01 * restored.square().mean()

    batches, test = split(x * (torch.rand_like(x) > 0.2), x)
    model = mlp(64, 128, 64, activation=nn.SiLU)
    return Setup(model, Adam(model.parameters(), 5e-3), batches, loss, 400, r_squared(test, 0.4))


@case("stuck")
def embeddings_pooled_in_numpy(fixed):
    """Word vectors are averaged in NumPy, so the embedding keeps its random start."""

    def run(net, x):
        words = net.words(x)
        pooled = words.mean(1) if fixed else torch.from_numpy(words.detach().numpy().mean(1))
        return net.head(pooled)

    batches, test = split(*reviews(4480))
    model = Net(run, words=nn.Embedding(200, 16, padding_idx=0), head=mlp(16, 32, 2))
    loss = nn.CrossEntropyLoss(label_smoothing=0.05)
    return Setup(model, AdamW(model.parameters(), 1e-2), batches, loss, 300, accuracy(test))


@case("stuck")
def gate_and_branch_both_zero(fixed):
    """Each residual branch has both a gate of zero and a last layer of zeros, which block each other."""

    def block():
        branch = nn.Sequential(nn.LayerNorm(32), *mlp(32, 64, 32))
        if not fixed:
            nn.init.zeros_(branch[-1].weight)
            nn.init.zeros_(branch[-1].bias)
        return residual(branch, Net(lambda net, x: net.gate * x, gate=nn.Parameter(torch.zeros(()))))

    batches, test = split(*spirals())
    model = nn.Sequential(nn.Linear(2, 32), block(), block(), block(), nn.Linear(32, 3))
    return Setup(model, Adam(model.parameters(), 5e-3), batches, F.cross_entropy, 250, accuracy(test))


@case("exploding_gradients")
def hyperbolic_distance_to_itself(fixed):
    """A triplet loss on a hyperboloid takes `acosh` of exactly one, where its slope is infinite."""

    def loss(codes, labels):
        heights = (1 + codes.square().sum(1)).sqrt()
        gaps = (codes[:, None] - codes).square().sum(-1) - (heights[:, None] - heights).square()
        distances = torch.acosh(1 + gaps / 2 + (1e-5 if fixed else 0))
        same = labels[:, None] == labels
        positive = (distances * same).sum(1) / same.sum(1)
        return F.softplus(positive - distances.masked_fill(same, 100).amin(1)).mean()

    batches, test = split(*tones())
    model = mlp(32, 64, 8, activation=nn.GELU)
    return Setup(model, RAdam(model.parameters(), 5e-3), batches, loss, 200, retrieves(test))


@case("exploding_gradients")
def magnitude_of_silence(fixed):
    """A learned filter bank takes the root of its power, which is zero where a clip is padded."""

    def run(net, x):
        real, imaginary = net.filters(x[:, None]).chunk(2, 1)
        return net.head(torch.sqrt(real**2 + imaginary**2 + (1e-8 if fixed else 0)).mean(-1))

    x, y = tones(length=48)
    batches, test = split(x * (torch.arange(48) < torch.randint(28, 49, (len(x), 1))), y)
    model = Net(run, filters=nn.Conv1d(1, 32, 12, 4, bias=False), head=mlp(16, 32, 4))
    optimizer = SGD(model.parameters(), 0.05, 0.9)
    return Setup(model, optimizer, batches, F.cross_entropy, 150, accuracy(test))


@case("exploding_gradients")
def gamma_curve_of_negative_light(fixed):
    """The unused side of `where` in the sRGB curve raises negative values to a fractional power."""

    def to_srgb(light):
        base = light.clamp(min=0.0031308) if fixed else light
        return torch.where(light > 0.0031308, 1.055 * base ** (1 / 2.4) - 0.055, 12.92 * light)

    def loss(light, pixels):
        return F.l1_loss(to_srgb(light), pixels)

    raw = torch.rand(2432, 3)
    light = 0.1 + 0.8 * raw**2 @ (3 * torch.eye(3)).softmax(0)
    batches, test = split(standard(raw), to_srgb(light))
    model = mlp(3, 48, 48, 3)
    learned = r_squared(test, pick=to_srgb)
    return Setup(model, Adam(model.parameters(), 2e-3), batches, loss, 300, learned)
