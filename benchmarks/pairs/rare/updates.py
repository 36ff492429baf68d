"""Weights that never change, and gradients that are cut or not finite."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW, NAdam

from benchmarks.pairs.data import digits, split, squares, standard, table, waves
from benchmarks.pairs.networks import Net, NetWithLoss, convolutions, mlp
from benchmarks.pairs.rare.common import (
    arm,
    cloud_net,
    clouds,
    gated_mlp,
    motif_net,
    motifs,
    neighbors_agree,
    stripes,
    train_briefly,
)
from benchmarks.pairs.registry import (
    Setup,
    accuracy,
    case,
    f_score,
    first,
    r_squared,
)


@case("not_updated")
def optimizer_given_state_dict(fixed):
    """The optimiser is given the values of `state_dict`, which are detached from the parameters."""
    batches, test = split(*clouds())
    model = cloud_net()
    optimizer = AdamW(list(model.state_dict(keep_vars=fixed).values()), 3e-3)
    return Setup(model, optimizer, batches, nn.CrossEntropyLoss(label_smoothing=0.1), 120, accuracy(test))


@case("not_updated")
def weight_norm_applied_after_optimizer(fixed):
    """Weight normalisation makes new parameters after the optimiser was built, so only biases train."""
    batches, test = split(*arm())
    model = mlp(3, 48, 48, 2, activation=nn.ELU)
    early = NAdam(model.parameters(), 5e-3)
    for layer in model[::2]:
        nn.utils.parametrizations.weight_norm(layer)
    optimizer = NAdam(model.parameters(), 5e-3) if fixed else early
    return Setup(model, optimizer, batches, F.smooth_l1_loss, 200, r_squared(test, 0.8))


@case("not_updated")
def head_built_in_forward(fixed):
    """The head is built inside the forward pass, to suit the width that comes, and so is new each time."""

    def run(net, x):
        features = net.body(x).flatten(1)
        return (net.head if fixed else nn.Linear(features.shape[1], 4))(features)

    batches, test = split(*stripes())
    parts = {"head": nn.Linear(128, 4)} if fixed else {}
    model = Net(run, body=convolutions(1, 8).append(nn.MaxPool2d(2)), **parts)
    return Setup(model, SGD(model.parameters(), 0.03, 0.9), batches, F.cross_entropy, 100, accuracy(test))


@case("not_updated")
def unfrozen_after_optimizer(fixed):
    """Blocks are unfrozen for a new task, but the optimiser holds only what was trainable before."""
    x, y = table()
    batches, test = split(x, y)
    model = train_briefly(gated_mlp(8, 1), split(x, x[:, 7:])[0], F.mse_loss, 40)
    model[:-1].requires_grad_(False)
    early = [p for p in model.parameters() if p.requires_grad]
    model[1:].requires_grad_(True)
    optimizer = AdamW([p for p in model.parameters() if p.requires_grad] if fixed else early, 5e-3)
    return Setup(model, optimizer, batches, F.mse_loss, 200, r_squared(test, 0.8))


@case("stuck")
def straight_through_detached_whole(fixed):
    """A misplaced bracket detaches the whole straight-through estimate of each quantised weight."""

    def run(net, x):
        weight = net.linear.weight
        step = weight.detach().abs().max() / 7
        rounded = (weight / step).round() * step
        weight = weight + (rounded - weight).detach() if fixed else (weight + rounded - weight).detach()
        return F.linear(x, weight, net.linear.bias)

    batches, test = split(*digits(64))
    model = nn.Sequential(Net(run, linear=nn.Linear(64, 48)), nn.ReLU(), Net(run, linear=nn.Linear(48, 10)))
    return Setup(model, Adam(model.parameters(), 3e-3), batches, F.cross_entropy, 150, accuracy(test))


@case("stuck", "not_updated")
def pruned_kernel_wrapped_as_parameter(fixed):
    """A pruned kernel is wrapped in `nn.Parameter` at each call, which starts a new graph."""

    def run(net, x):
        kernel = net.conv.weight * net.mask
        return F.conv2d(x, kernel if fixed else nn.Parameter(kernel), net.conv.bias, padding=1)

    def pruned(a, b):
        layer = Net(run, conv=nn.Conv2d(a, b, 3))
        layer.register_buffer("mask", (torch.rand(b, a, 3, 3) < 0.7).float())
        return layer

    batches, test = split(*squares(), size=32)
    model = nn.Sequential(pruned(1, 12), nn.LeakyReLU(), pruned(12, 1))
    return Setup(model, Adam(model.parameters(), 1e-2), batches, nn.BCEWithLogitsLoss(), 150, f_score(test))


@case("stuck")
def student_detached_for_teacher(fixed):
    """A distillation loss detaches the student's logits in place of the teacher's."""

    def run(net, x):
        return net.student(x), net.teacher(x)

    def loss(outputs, _):
        student, teacher = outputs
        student, teacher = (student, teacher.detach()) if fixed else (student.detach(), teacher)
        return 4 * F.cross_entropy(student / 2, (teacher / 2).softmax(-1))

    batches, test = split(*digits(64))
    model = Net(run, student=mlp(64, 24, 10), teacher=train_briefly(mlp(64, 96, 10), batches))
    optimizer = Adam(model.student.parameters(), 5e-3)
    return Setup(model, optimizer, batches, loss, 150, accuracy(test, pick=first))


@case("stuck")
def forces_without_create_graph(fixed):
    """Forces are the gradient of an energy, taken without `create_graph`, so their error trains nothing."""

    @torch.enable_grad()
    def run(net, x):
        x = x.detach().requires_grad_()
        energy = net.energy(x)
        return -torch.autograd.grad(energy.sum(), x, retain_graph=True, create_graph=fixed)[0], energy

    def loss(outputs, forces):
        return F.mse_loss(outputs[0], forces) + 0.01 * outputs[1].mean() ** 2

    x = torch.randn(2432, 3)
    batches, test = split(x, -x.sin() - 0.3 * (x.roll(1, 1) + x.roll(-1, 1)))
    model = Net(run, energy=mlp(3, 48, 48, 1, activation=nn.SiLU))
    return Setup(model, Adam(model.parameters(), 5e-3), batches, loss, 200, r_squared(test, pick=first))


@case("exploding_gradients")
def generalized_mean_without_floor(fixed):
    """Generalised mean pooling with a learned power takes the root of channels that are all zero."""

    def run(net, x):
        h = net.body(x).clamp(min=1e-6) if fixed else net.body(x)
        return net.head(h.pow(net.power).mean((2, 3)).pow(1 / net.power))

    batches, test = split(*stripes(), size=32)
    body = nn.Sequential(nn.Conv2d(1, 12, 3), nn.ReLU(), nn.Conv2d(12, 24, 3, 2), nn.ReLU())
    model = Net(run, body=body, power=nn.Parameter(torch.tensor(3.0)), head=nn.Linear(24, 4))
    return Setup(model, Adam(model.parameters(), 5e-3), batches, F.cross_entropy, 100, accuracy(test))


@case("exploding_gradients", "overflow")
def angular_error_without_clamp(fixed):
    """An angular error lets the cosine reach one, where the slope of `acos` is infinite."""

    def loss(outputs, directions):
        cosines = F.cosine_similarity(outputs, directions)
        return (cosines.clamp(-1 + 1e-6, 1 - 1e-6) if fixed else cosines).acos().mean()

    x, y = arm()
    batches, test = split(x, F.normalize(y))
    model = mlp(3, 48, 48, 2, activation=nn.GELU)
    learned = r_squared(test, pick=F.normalize)
    return Setup(model, Adam(model.parameters(), 3e-3), batches, loss, 300, learned)


@case("exploding_gradients", "bad_data")
def missing_assays_masked_after_square(fixed):
    """Missing targets are skipped by `nanmean` after the square, which leaves their NaN in the gradient."""

    def loss(outputs, targets):
        known = ~targets.isnan()
        return F.mse_loss(outputs[known], targets[known]) if fixed else (outputs - targets).square().nanmean()

    x = torch.randn(2432, 10)
    batches, test = split(x, standard((x @ torch.randn(10, 5) / 3).tanh()))
    batches = [(x, y.masked_fill(torch.rand_like(y) < 0.3, torch.nan)) for x, y in batches]
    model = gated_mlp(10, 5, 1)
    return Setup(model, AdamW(model.parameters(), 3e-3), batches, loss, 120, r_squared(test))


@case("overflow")
def contrastive_exponentials_by_hand(fixed):
    """A contrastive loss exponentiates the products of codes that it forgot to normalise."""

    def loss(codes, labels):
        codes = F.normalize(codes) if fixed else codes
        others = 1 - torch.eye(len(codes))
        weights = (codes @ codes.T / 0.1).exp() * others
        same = (labels[:, None] == labels) * others
        return -(same * (weights / weights.sum(1, keepdim=True) + 1e-9).log()).sum() / same.sum()

    batches, test = split(*motifs())
    model = motif_net(16).append(nn.BatchNorm1d(16))
    return Setup(model, Adam(model.parameters(), 5e-3), batches, loss, 150, neighbors_agree(test))


@case("overflow")
def likelihood_multiplied_before_logarithm(fixed):
    """The probabilities of 256 pixels are multiplied before the logarithm, and the product is zero."""

    def loss(logits, pixels):
        signed = logits * (2 * pixels - 1)
        return -(F.logsigmoid(signed).sum(1) if fixed else signed.sigmoid().prod(1).log()).mean()

    pixels = F.interpolate(squares()[1], scale_factor=2).flatten(1)
    batches, test = split(standard(pixels), pixels)
    model = NetWithLoss(
        lambda net, x: net.decoder(net.encoder(x)), loss, encoder=mlp(256, 48, 16), decoder=mlp(16, 48, 256)
    )
    return Setup(model, Adam(model.parameters(), 3e-3), batches, None, 200, f_score(test, pick=first))


@case("overflow")
def deviation_of_single_frame(fixed):
    """Strides leave a single frame, whose standard deviation in statistics pooling is NaN."""

    def run(net, x):
        h = net.body(x[:, None])
        return net.head(torch.cat([h.mean(-1), h.std(-1)], 1))

    x = waves(24)
    batches, test = split(x, standard((x[:, 1:] * x[:, :-1]).mean(1, keepdim=True)))
    stride = 2 if fixed else 4
    body = nn.Sequential(nn.Conv1d(1, 16, 5, stride), nn.GELU(), nn.Conv1d(16, 16, 3, stride), nn.Tanh())
    model = Net(run, body=body, head=nn.Linear(32, 1))
    return Setup(model, Adam(model.parameters(), 5e-3), batches, F.huber_loss, 120, r_squared(test))
