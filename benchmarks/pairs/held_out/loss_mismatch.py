"""Losses that do not suit the output, or that point the wrong way."""

import torch
from torch import nn
from torch.distributions import Bernoulli
from torch.nn import functional as F

from benchmarks.pairs.data import digits, split
from benchmarks.pairs.held_out.common import (
    MOVES,
    adam,
    beat_net,
    fabric_net,
    fabrics,
    frauds,
    game_net,
    games,
    genres,
    heartbeats,
    road_net,
    roads,
    sgd,
    spectra,
    wines,
)
from benchmarks.pairs.loops import backward
from benchmarks.pairs.networks import Net, NetWithLoss, mlp, word_loss
from benchmarks.pairs.registry import (
    Reaches,
    Setup,
    above_half,
    case,
    classification,
    detection,
    first,
    generation,
    regression,
)


@case("loss_mismatch")
def raw_logits_inside_adversarial_loop(fixed):
    """A sound loop adds the gradients of clean and of perturbed inputs, with `nll_loss` on logits."""

    def step(model, optimizer, batch):
        x, y = batch[0].clone().requires_grad_(), batch[1]
        optimizer.zero_grad()
        loss = backward(model, (x, y), F.nll_loss)
        backward(model, (x.detach() + 0.05 * x.grad.sign(), y), F.nll_loss)
        optimizer.step()
        return loss

    model = mlp(11, 48, 48, 6).append(nn.LogSoftmax(1) if fixed else nn.Identity())
    return classification(wines(), model, adam(model), 120, F.nll_loss, step=step)


@case("loss_mismatch")
def softmax_head_for_many_grapes(fixed):
    """A classifier of 40 grapes returns probabilities to a cross-entropy with label smoothing."""
    body = mlp(11, 96, 40)
    model = Net(lambda net, x: net.body(x) if fixed else F.softmax(net.body(x), dim=1), body=body)
    return classification(wines(40), model, sgd(model), 250, nn.CrossEntropyLoss(label_smoothing=0.05))


@case("loss_mismatch")
def sigmoid_after_every_layer(fixed):
    """The last layer gets a sigmoid like the hidden one, and cross-entropy takes it for logits."""
    layers = [nn.Linear(64, 48), nn.Sigmoid(), nn.Linear(48, 10), nn.Sigmoid()]
    model = nn.Sequential(*(layers[:-1] if fixed else layers))
    return classification(digits(64), model, sgd(model, 0.1, 0.0), 180)


@case("loss_mismatch")
def tutorial_loss_on_plain_head(fixed):
    """A tutorial's `NLLLoss` is kept when the model is replaced by one that returns logits."""
    model = fabric_net()
    return classification(
        fabrics(), model, sgd(model), 150, nn.CrossEntropyLoss() if fixed else nn.NLLLoss(), size=32
    )


@case("loss_mismatch")
def genre_probabilities_into_soft_margin(fixed):
    """`MultiLabelSoftMarginLoss` applies a sigmoid to outputs that have had one."""
    model = mlp(12, 32, 5) if fixed else mlp(12, 32, 5).append(nn.Sigmoid())
    pick = (lambda logits: logits) if fixed else above_half
    return detection(genres(), model, sgd(model), 200, nn.MultiLabelSoftMarginLoss(), pick=pick)


@case("loss_mismatch", "batch_mixing")
def implicit_softmax_axis_of_sequences(fixed):
    """A softmax over axis 0, the old default for three axes, makes each move compete across the batch."""
    model = nn.Sequential(game_net(), nn.Softmax(-1 if fixed else 0))

    def loss(probabilities, moves):
        return F.nll_loss((probabilities + 1e-8).log().mT, moves)

    batches, (x, y) = split(*games(), size=32)
    one_game_at_a_time = Reaches(
        0.6, lambda model: torch.cat([model(x[[i]]).argmax(-1) == y[[i]] for i in range(32)]).float().mean()
    )
    return Setup(model, adam(model), batches, loss, 100, one_game_at_a_time)


@case("loss_mismatch", "bottleneck", "stuck")
def mask_softmax_over_one_channel(fixed):
    """A segmenter for several classes is cut to one channel, and keeps its softmax."""
    model = road_net().append(nn.Sigmoid() if fixed else nn.Softmax2d())
    return detection(roads(), model, adam(model, 1e-2), 100, nn.BCELoss(), size=16, pick=above_half)


@case("loss_mismatch")
def bernoulli_likelihood_not_negated(fixed):
    """The log-likelihood of a distribution object is minimised."""

    def loss(logits, labels):
        likelihood = Bernoulli(logits=logits).log_prob(labels).mean()
        return -likelihood if fixed else likelihood

    model = mlp(10, 48, 1, activation=nn.SiLU)
    return detection(frauds(), model, adam(model, 1e-2), 200, loss)


@case("loss_mismatch")
def signal_to_noise_ratio_minimized(fixed):
    """A denoiser minimises its signal-to-noise ratio in decibels."""

    def loss(outputs, clean):
        ratio = 10 * (clean.square().sum(1) / ((outputs - clean).square().sum(1) + 1e-6)).log10().mean()
        return -ratio if fixed else ratio

    (x, y), model = spectra(), mlp(20, 32, 20, activation=nn.PReLU)
    return regression((x + 0.3 * torch.randn_like(x), y), model, adam(model), 120, loss)


@case("loss_mismatch")
def distillation_student_without_logarithm(fixed):
    """`kl_div` is given the student's logits where log-probabilities are due."""

    def loss(logits, labels):
        teacher = (4.0 * F.one_hot(labels, 4)).softmax(1)
        return F.kl_div(logits.log_softmax(1) if fixed else logits, teacher, reduction="batchmean")

    model = beat_net()
    return classification(heartbeats(), model, adam(model), 150, loss, size=32)


@case("loss_mismatch", "target_scale")
def binary_loss_arguments_in_keras_order(fixed):
    """The logistic loss is called with the labels first, as Keras has it."""

    def loss(logits, labels):
        return F.binary_cross_entropy_with_logits(*((logits, labels) if fixed else (labels, logits)))

    model = mlp(12, 40, 5, activation=nn.ELU)
    return detection(genres(), model, adam(model), 150, loss)


@case("loss_mismatch")
def move_logits_reshaped_for_loss(fixed):
    """Logits are reshaped, and not transposed, to put the classes on the second axis."""

    def loss(logits, moves):
        return F.cross_entropy(logits.mT if fixed else logits.reshape(len(logits), MOVES, -1), moves)

    model = game_net()
    return generation(games(), model, adam(model), 100, loss, size=32)


@case("loss_mismatch")
def prototype_distances_as_logits(fixed):
    """Distances to the classes' prototypes serve as logits without a minus, and the nearest is predicted."""

    def run(net, x):
        return (net.encoder(x)[:, None] - net.prototypes).square().sum(-1)

    def loss(distances, labels):
        return F.cross_entropy(-distances if fixed else distances, labels)

    model = Net(run, encoder=mlp(11, 32, 8), prototypes=nn.Parameter(0.3 * torch.randn(6, 8)))
    return classification(wines(), model, adam(model), 120, loss, pick=torch.neg)


@case("loss_mismatch")
def own_loss_of_model_takes_probabilities(fixed):
    """A model returns probabilities for its users, and hands the same to its own cross-entropy."""

    def loss(probabilities, moves):
        return word_loss(probabilities.log() if fixed else probabilities, moves)

    model = NetWithLoss(lambda net, x: net.body(x).softmax(-1), loss, body=game_net())
    return generation(games(), model, sgd(model), 120, None, size=32, pick=first, mark=0.75)
