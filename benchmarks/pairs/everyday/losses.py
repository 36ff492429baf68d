"""Losses that do not suit the output."""

import torch
from torch import nn
from torch.distributions import Normal
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW

from benchmarks.pairs.common.common import factors, fields, pretrained
from benchmarks.pairs.data import split
from benchmarks.pairs.everyday.common import (
    COUNT,
    above_half,
    classification,
    customers,
    detection,
    entities,
    houses,
    image_net,
    lesions,
    motions,
    products,
    regression,
    sequence_cnn,
    sequence_lstm,
    spirals,
    u_net,
    word_gru,
)
from benchmarks.pairs.networks import Net, NetWithLoss, mlp
from benchmarks.pairs.registry import Setup, accuracy, case, first
from benchmarks.pairs.varied.common import review_net, reviews


@case("loss_mismatch")
def keras_softmax_kept_in_port(fixed):
    """A classifier of twenty products is ported from Keras with its softmax, before a smoothed loss."""

    def run(net, x):
        scores = net.out(net.drop(F.relu(net.hidden(x))))
        return scores if fixed else F.softmax(scores, dim=-1)

    model = Net(run, hidden=nn.Linear(16, 64), drop=nn.Dropout(0.1), out=nn.Linear(64, 20))
    loss = nn.CrossEntropyLoss(label_smoothing=0.05)
    return classification(products(), model, SGD(model.parameters(), 0.02, 0.9), 250, loss)


@case("loss_mismatch")
def softmax_for_independent_labels(fixed):
    """Labels that can hold together are predicted by a softmax, which lets only one be likely."""
    x = torch.randn(COUNT, 12)
    y = (x @ torch.randn(12, 6) > 0.5).float()
    model = mlp(12, 48, 6).append(nn.Sigmoid() if fixed else nn.Softmax(-1))
    return detection((x, y), model, Adam(model.parameters(), 3e-3), 200, nn.BCELoss(), pick=above_half)


@case("loss_mismatch")
def tagger_without_log_softmax(fixed):
    """A tagger gives its raw scores to `NLLLoss`, which then falls without bound."""
    tagger = word_gru()

    def run(net, x):
        scores = net.tagger(x)
        return {"tags": scores.log_softmax(-1) if fixed else scores}

    def loss(outputs, tags):
        return F.nll_loss(outputs["tags"].mT, tags)

    model = Net(run, tagger=tagger)
    optimizer = Adam(model.parameters(), 5e-3)
    return classification(entities(), model, optimizer, 150, loss, pick=lambda out: out["tags"], mark=0.9)


@case("loss_mismatch")
def focal_loss_squashes_probabilities(fixed):
    """A churn model ends in a sigmoid, and its hand-written focal loss applies another."""

    def loss(outputs, targets):
        p = outputs.sigmoid()
        right = (p * targets + (1 - p) * (1 - targets)).clamp(min=1e-6)
        return -((1 - right) ** 2 * right.log()).mean()

    model = mlp(9, 48, 24, 1) if fixed else mlp(9, 48, 24, 1).append(nn.Sigmoid())
    pick = torch.clone if fixed else above_half
    return detection(customers(), model, SGD(model.parameters(), 0.1, 0.9), 300, loss, pick=pick)


@case("loss_mismatch")
def overlap_score_used_as_loss(fixed):
    """A segmenter minimises the soft Jaccard index, and not one minus it."""

    def loss(logits, masks):
        p = logits.sigmoid()
        overlap = (((p * masks).sum((2, 3)) + 1) / ((p + masks - p * masks).sum((2, 3)) + 1)).mean()
        return 1 - overlap if fixed else overlap

    model = u_net()
    return detection(lesions(), model, Adam(model.parameters(), 5e-3), 120, loss, size=16)


@case("loss_mismatch")
def log_softmax_along_sentence(fixed):
    """A language tagger's `LogSoftmax(dim=1)` normalises over the words of a sentence, not over the tags."""
    x, languages = reviews()
    model = nn.Sequential(word_gru(4), nn.LogSoftmax(dim=2 if fixed else 1))

    def loss(outputs, tags):
        return F.nll_loss(outputs.flatten(0, 1), tags.flatten())

    return classification(
        (x, languages[:, None].repeat(1, 10)), model, Adam(model.parameters(), 5e-3), 100, loss
    )


@case("loss_mismatch", "target_scale")
def teacher_log_probabilities_as_targets(fixed):
    """A student's cross-entropy is given the teacher's log-probabilities as its soft targets."""
    x, y = motions()
    teacher = pretrained(sequence_cnn(), split(x, y)[0], steps=50)
    with torch.no_grad():
        soft = (teacher(x) / 2).log_softmax(1)
    batches, model = split(x, soft.exp() if fixed else soft)[0], sequence_lstm()
    return Setup(
        model, Adam(model.parameters(), 5e-3), batches, F.cross_entropy, 100, accuracy(split(x, y)[1])
    )


@case("loss_mismatch")
def evidence_bound_minimized(fixed):
    """A variational autoencoder returns its evidence lower bound as the loss, with no minus sign."""

    def run(net, x):
        mean, spread = net.encoder(x).chunk(2, 1)
        spread = F.softplus(spread) + 1e-3
        return net.decoder(Normal(mean, spread).rsample() if net.training else mean), mean, spread

    def loss(outputs, x):
        decoded, mean, spread = outputs
        divergence = torch.distributions.kl_divergence(Normal(mean, spread), Normal(0.0, 1.0))
        bound = (Normal(decoded, 0.7).log_prob(x).sum(1) - divergence.sum(1)).mean()
        return -bound if fixed else bound

    x, model = factors(), Net(run, encoder=mlp(16, 48, 8), decoder=mlp(4, 48, 16))
    return regression((x, x), model, Adam(model.parameters(), 3e-3), 150, loss, pick=first)


@case("loss_mismatch")
def preference_margin_reversed(fixed):
    """A reward model's pairwise loss subtracts the chosen answer's reward from the rejected one's."""
    x, worth = houses()
    other = torch.randperm(COUNT)
    pairs, better = torch.stack([x, x[other]], 1), (worth[other] > worth)[:, 0].long()

    def loss(rewards, better):
        chosen, rejected = rewards.gather(1, better[:, None]), rewards.gather(1, 1 - better[:, None])
        return -F.logsigmoid(chosen - rejected if fixed else rejected - chosen).mean()

    model = mlp(7, 48, 48, 1, activation=nn.SiLU).append(nn.Flatten())
    return classification((pairs, better), model, AdamW(model.parameters(), 3e-3), 150, loss)


@case("loss_mismatch", "bottleneck")
def cross_entropy_of_one_logit(fixed):
    """A sentiment model with one output uses `CrossEntropyLoss`, which is then always zero."""
    x, y = reviews()
    model, loss = review_net(1), nn.BCEWithLogitsLoss() if fixed else nn.CrossEntropyLoss()
    return detection((x, (y[:, None] % 2).float()), model, Adam(model.parameters(), 5e-3), 120, loss)


@case("unbalanced_loss")
def lasso_term_at_full_weight(fixed):
    """The absolute values of all weights are added to a classifier's loss with a factor of 0.1."""
    body = sequence_cnn()

    def loss(logits, labels):
        penalty = sum(p.abs().sum() for p in body.parameters() if p.ndim > 1)
        return F.cross_entropy(logits, labels) + (1e-5 if fixed else 0.1) * penalty

    model = NetWithLoss(lambda net, x: net.body(x), loss, body=body)
    return classification(motions(), model, Adam(model.parameters(), 3e-3), 120, None, pick=first)


@case("unbalanced_loss")
def divergence_weight_of_other_paper(fixed):
    """A convolutional autoencoder's averaged error meets a divergence with the weight of a summed one."""

    def run(net, x):
        mean, log_spread = net.encoder(x).chunk(2, 1)
        code = mean + log_spread.exp() * torch.randn_like(mean) if net.training else mean
        divergence = (0.5 * (mean**2 + (2 * log_spread).exp() - 1) - log_spread).sum(1)
        return {"image": net.decoder(code).view_as(x), "divergence": divergence}

    def loss(outputs, images):
        return F.mse_loss(outputs["image"], images) + (1 / 64 if fixed else 4) * outputs["divergence"].mean()

    x, model = fields()[1], Net(run, encoder=image_net(20), decoder=mlp(10, 64, 64))
    optimizer = Adam(model.parameters(), 3e-3)
    return regression((x, x), model, optimizer, 200, loss, size=32, pick=lambda out: out["image"], mark=0.6)


@case("unbalanced_loss")
def price_error_drowns_category(fixed):
    """One trunk predicts a class and a price, whose squared error is taken back in dollars."""

    def run(net, x):
        h = net.trunk(x)
        return net.category(h), net.price(h)

    def loss(outputs, targets):
        unit = 1 if fixed else 300
        return F.cross_entropy(outputs[0], targets[0]) + F.mse_loss(unit * outputs[1], unit * targets[1])

    (x, price), (points, arms) = houses(), spirals()
    batches, test = split(torch.cat([x, points], 1), (arms, price))
    model = Net(
        run, trunk=mlp(9, 64, 32).append(nn.ReLU()), category=nn.Linear(32, 3), price=nn.Linear(32, 1)
    )
    learned = accuracy((test[0], test[1][0]), pick=first)
    return Setup(model, Adam(model.parameters(), 5e-3), batches, loss, 500, learned)
