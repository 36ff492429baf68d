"""Losses that do not suit the output, that broadcast, or whose terms are out of balance."""

import copy

import torch
from torch import nn
from torch.distributions import Normal
from torch.nn import functional as F
from torch.optim import SGD, Adagrad, Adam, AdamW, NAdam, RMSprop

from benchmarks.pairs.data import bandit, split, standard
from benchmarks.pairs.networks import Net, NetWithLoss, mlp, segmenter
from benchmarks.pairs.registry import (
    Reaches,
    Setup,
    accuracy,
    case,
    continues_text,
    f_score,
    first,
    r_squared,
)
from benchmarks.pairs.varied.common import (
    COUNT,
    chains,
    pulse_features,
    pulse_net,
    pulses,
    recurrent_language_model,
    review_net,
    reviews,
    roads,
    sensors,
    token_loss,
    views,
)


@case("loss_mismatch")
def likelihood_loss_of_softmax(fixed):
    """A recurrent language model ends in `Softmax` where `NLLLoss` needs `LogSoftmax`."""
    batches, test = split(*chains(), size=32)
    model = nn.Sequential(recurrent_language_model(), nn.LogSoftmax(-1) if fixed else nn.Softmax(-1))

    def loss(outputs, targets):
        return F.nll_loss(outputs.mT, targets)

    optimizer = SGD(model.parameters(), 0.3, 0.9)
    return Setup(model, optimizer, batches, loss, 130, continues_text(test))


@case("loss_mismatch")
def sigmoid_twice_in_segmenter(fixed):
    """A segmenter of thin lines ends in a sigmoid, and its own loss expects logits."""

    def run(net, x):
        return net.body(x) if fixed else net.body(x).sigmoid()

    x, y = roads()
    batches, test = split(x, (y == 2).float()[:, None], size=32)
    model = NetWithLoss(run, nn.BCEWithLogitsLoss(), body=segmenter())
    learned = f_score(test, pick=lambda output: output[0] - (0 if fixed else 0.5))
    return Setup(model, SGD(model.parameters(), 0.05, 0.9), batches, None, 120, learned)


@case("loss_mismatch", "batch_mixing")
def log_softmax_over_examples(fixed):
    """A classifier takes its `log_softmax` over the batch, and is later run singly."""
    batches, test = split(*pulses())
    model = pulse_net().append(nn.LogSoftmax(1 if fixed else 0))
    learned = accuracy((test[0][:96], test[1][:96]))
    singly = Reaches(0.8, lambda model: learned.measure(lambda x: torch.cat([model(row[None]) for row in x])))
    return Setup(model, NAdam(model.parameters(), 5e-3), batches, F.nll_loss, 80, singly)


@case("loss_mismatch")
def cloning_log_probability_minimized(fixed):
    """A Gaussian policy is cloned by minimising the log-probability of the expert's actions."""

    def loss(outputs, actions):
        mean, spread = outputs.chunk(2, 1)
        likelihood = Normal(mean, F.softplus(spread) + 0.1, validate_args=False).log_prob(actions).mean()
        return -likelihood if fixed else likelihood

    batches, test = split(*sensors(2))
    model = mlp(6, 64, 4, activation=nn.GELU)
    learned = r_squared(test, pick=lambda output: output[:, :2])
    return Setup(model, Adam(model.parameters(), 5e-3), batches, loss, 200, learned)


@case("loss_broadcast")
def huber_loss_of_column_and_vector(fixed):
    """A convolutional regressor's column of outputs meets a vector of targets in a Huber loss."""
    x, y = pulses()
    batches, test = split(x, standard(y.float()))
    model = pulse_net(1).append(nn.Flatten(0)) if fixed else pulse_net(1)
    return Setup(model, AdamW(model.parameters(), 5e-3), batches, nn.HuberLoss(), 100, r_squared(test))


@case("loss_broadcast")
def bellman_target_becomes_matrix(fixed):
    """A vector of rewards is added to a column of the target network's values."""

    def run(net, x):
        with torch.no_grad():
            following = net.target(x[:, 1]).amax(1, keepdim=True)
        return net.online(x[:, 0]), following

    def loss(outputs, targets):
        (values, following), (actions, rewards) = outputs, targets
        goal = (rewards[:, None] if fixed else rewards) + 0.5 * following
        return (values.gather(1, actions) - goal).square().mean()

    states, best = bandit()
    actions = torch.randint(4, (len(states), 1))
    x = torch.stack([states, torch.randn_like(states)], 1)
    batches, test = split(x, (actions, (actions[:, 0] == best).float()))
    online = mlp(6, 48, 4)
    model = Net(run, online=online, target=copy.deepcopy(online).requires_grad_(False))
    learned = accuracy((test[0], best[-len(test[0]) :]), 0.7, first)
    return Setup(model, RMSprop(online.parameters(), 2e-3), batches, loss, 200, learned)


@case("loss_broadcast")
def hand_written_binary_entropy_broadcast(fixed):
    """A text model's own binary cross-entropy multiplies a vector of scores by a column of labels."""

    def loss(scores, labels):
        labels = labels[:, 0] if fixed else labels
        return -(labels * F.logsigmoid(scores) + (1 - labels) * F.logsigmoid(-scores)).mean()

    x, y = reviews()
    batches, test = split(x, (y == 0).float()[:, None])
    model = NetWithLoss(lambda net, x: net.body(x).squeeze(1), loss, body=review_net(1))
    return Setup(model, Adagrad(model.parameters(), 0.03), batches, None, 100, f_score(test, pick=first))


@case("loss_broadcast")
def depth_map_without_channel(fixed):
    """Height maps of shape (n, h, w) meet predictions of shape (n, 1, h, w) in an absolute error."""

    def loss(outputs, targets):
        return F.l1_loss(outputs[:, 0] if fixed else outputs, targets)

    x, y = roads()
    batches, test = split(x, torch.tensor([0.0, 2, -2])[y], size=32)
    model = segmenter()
    return Setup(model, Adam(model.parameters(), 5e-3), batches, loss, 120, r_squared(test))


@case("unbalanced_loss")
def activity_penalty_exponent_flipped(fixed):
    """A penalty on the size of the features gets the weight 1e2 where 1e-2 was meant."""

    def run(net, x):
        features = net.body(x)
        return net.head(features), features

    def loss(outputs, targets):
        penalty = outputs[1].abs().mean()
        return F.cross_entropy(outputs[0], targets, label_smoothing=0.1) + (1e-2 if fixed else 1e2) * penalty

    batches, test = split(*pulses())
    model = Net(run, body=pulse_features(), head=nn.Linear(24, 4))
    return Setup(model, Adam(model.parameters(), 5e-3), batches, loss, 100, accuracy(test, pick=first))


@case("unbalanced_loss")
def reconstruction_summed_beside_classes(fixed):
    """A summed reconstruction error drowns the averaged class loss in their shared code."""

    def run(net, x):
        code = net.encoder(x)
        return net.head(code), net.decoder(code)

    def loss(outputs, targets):
        error = F.mse_loss(outputs[1], targets[1], reduction="mean" if fixed else "sum")
        return F.cross_entropy(outputs[0], targets[0]) + error

    x = torch.cat([views()[0].flatten(1), torch.randn(COUNT, 2)], 1)
    y = (x[:, -1] > x[:, -2]).long()
    batches, test = split(x, (y, x))
    model = Net(run, encoder=mlp(22, 48, 4), head=nn.Linear(4, 2), decoder=mlp(4, 48, 22))
    learned = accuracy((test[0], test[1][0]), 0.85, first)
    return Setup(model, Adam(model.parameters(), 3e-3), batches, loss, 150, learned)


@case("unbalanced_loss")
def squared_weights_without_factor(fixed):
    """A language model adds the sum of its squared weights to the loss with no small factor."""

    def loss(outputs, targets):
        penalty = sum(parameter.square().sum() for parameter in model.parameters())
        return token_loss(outputs, targets) + (1e-5 if fixed else 1) * penalty

    batches, test = split(*chains(), size=32)
    model = recurrent_language_model()
    return Setup(model, Adam(model.parameters(), 1e-2), batches, loss, 80, continues_text(test))
