"""Losses that take the wrong form of output, broadcast, lose one of their terms or stop being finite."""

import torch
from torch import nn
from torch.distributions import Categorical, Normal
from torch.nn import functional as F
from torch.optim import SGD, Adam, Adamax, AdamW, NAdam, RMSprop

from benchmarks.pairs.data import bandit, digits, split, squares, standard, waves
from benchmarks.pairs.development.common import (
    VOCABULARY,
    chains,
    friedman,
    pretrained,
    reviews,
    spots,
    token_loss,
    tone_net,
    tones,
)
from benchmarks.pairs.networks import Net, NetWithLoss, convolutions, mlp, segmenter
from benchmarks.pairs.registry import Setup, accuracy, case, continues_text, f_score, first, r_squared


@case("loss_mismatch")
def divergence_given_probabilities(fixed):
    """A student gives `kl_div` its probabilities, where their logarithms are due."""

    def loss(logits, soft_labels):
        student = logits.log_softmax(1) if fixed else logits.softmax(1)
        return F.kl_div(student, soft_labels, reduction="batchmean")

    x, y = digits(64)
    teacher = pretrained(mlp(64, 128, 10), split(x, y)[0])
    batches, test = split(x, (teacher(x).detach() / 4).softmax(1))
    model = mlp(64, 32, 10)
    learned = r_squared(test, pick=lambda logits: logits.softmax(1))
    return Setup(model, Adam(model.parameters(), 3e-3), batches, loss, 250, learned)


@case("loss_mismatch")
def classes_on_last_axis(fixed):
    """Logits and one-hot tags of shape (n, steps, classes) make `cross_entropy` normalise over steps."""

    def run(net, x):
        return net.head(net.body(x[:, None]).mT)

    def loss(logits, tags):
        return F.cross_entropy(logits.mT, tags.mT) if fixed else F.cross_entropy(logits, tags)

    levels = torch.randn(1920, 1) + 0.3 * torch.randn(1920, 12)
    tags = torch.bucketize(levels, torch.tensor([-1.3, 1.3]))
    batches = split(levels, F.one_hot(tags).float())[0]
    body = nn.Sequential(nn.Conv1d(1, 24, 3, padding=1), nn.GELU())
    model = Net(run, body=body, head=nn.Linear(24, 3))
    learned = accuracy(split(levels, tags)[1], 0.92)
    return Setup(model, AdamW(model.parameters(), 1e-2), batches, loss, 200, learned)


@case("loss_mismatch")
def similarity_minimized(fixed):
    """The cosine between a sound's code and its class's vector is used as the loss with no minus sign."""

    def loss(codes, vectors):
        similarity = F.cosine_similarity(codes, vectors).mean()
        return 1 - similarity if fixed else similarity

    x, y = tones()
    vectors = F.normalize(torch.randn(4, 12))
    model = tone_net(12)
    learned = accuracy(split(x, y)[1], pick=lambda codes: codes @ vectors.T)
    return Setup(model, Adamax(model.parameters(), 5e-3), split(x, vectors[y])[0], loss, 150, learned)


@case("loss_mismatch")
def language_model_returns_probabilities(fixed):
    """A language model normalises its scores for sampling, and its own loss takes them for logits."""

    def run(net, x):
        scores = net.head(F.gelu(net.window(F.pad(net.tokens(x).mT, (2, 0)))).mT)
        return scores if fixed else scores.exp() / scores.exp().sum(-1, keepdim=True)

    batches, test = split(*chains(), size=32)
    parts = {"window": nn.Conv1d(24, 48, 3), "head": nn.Linear(48, VOCABULARY)}
    model = NetWithLoss(run, token_loss, tokens=nn.Embedding(VOCABULARY, 24), **parts)
    return Setup(
        model, SGD(model.parameters(), 0.1, 0.9), batches, None, 150, continues_text(test, pick=first)
    )


@case("loss_mismatch")
def loss_arguments_swapped(fixed):
    """A binary cross-entropy is called in the order of Keras, with the masks before the logits."""

    def loss(logits, masks):
        return F.binary_cross_entropy_with_logits(*((logits, masks) if fixed else (masks, logits)))

    batches, test = split(*squares(), size=16)
    model = segmenter()
    return Setup(model, NAdam(model.parameters(), 5e-3), batches, loss, 150, f_score(test))


@case("loss_broadcast")
def advantages_as_column(fixed):
    """A clipped policy loss multiplies ratios of shape (n,) by advantages of shape (n, 1)."""

    def loss(logits, rollout):
        ratios = (Categorical(logits=logits).log_prob(rollout["action"]) - rollout["log_prob"]).exp()
        advantages = rollout["advantage"].squeeze(1) if fixed else rollout["advantage"]
        return -torch.min(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages).mean()

    states, best = bandit()
    model = mlp(6, 64, 64, 4, activation=nn.Tanh)
    policy = Categorical(logits=model(states).detach())
    action = policy.sample()
    advantage = standard((action == best).float())[:, None]
    batches = split(states, {"action": action, "log_prob": policy.log_prob(action), "advantage": advantage})[
        0
    ]
    learned = accuracy(split(states, best)[1], 0.7)
    return Setup(model, Adam(model.parameters(), 1e-3, eps=1e-5), batches, loss, 160, learned)


@case("loss_broadcast")
def likelihood_of_every_target(fixed):
    """A normal distribution of shape (n, 1) scores targets of shape (n,)."""

    def run(net, x):
        mean, spread = net.body(x).split(1, -1)
        return mean, F.softplus(spread) + 0.05

    def loss(output, targets):
        return -Normal(*output).log_prob(targets.unsqueeze(-1) if fixed else targets).mean()

    x, y = friedman()
    batches, test = split(x, y + 0.2 * torch.randn_like(y))
    model = NetWithLoss(run, loss, body=mlp(10, 64, 64, 2, activation=nn.SiLU))
    learned = r_squared(test, pick=lambda output: output[0][0])
    return Setup(model, AdamW(model.parameters(), 3e-3), batches, None, 250, learned)


@case("loss_broadcast")
def forecast_keeps_layer_axis(fixed):
    """A GRU's last state keeps its layer axis, so forecasts of shape (1, n, 2) meet targets of (n, 1, 2)."""

    def loss(forecasts, targets):
        errors = targets - (forecasts.transpose(0, 1) if fixed else forecasts)
        return errors.cosh().log().mean()

    series = waves(10)
    batches, test = split(series[:, :8, None], series[:, None, 8:])
    rnn = nn.GRU(1, 32, batch_first=True)
    model = Net(lambda net, x: net.head(net.rnn(x)[1]), rnn=rnn, head=nn.Linear(32, 2))
    return Setup(model, RMSprop(model.parameters(), 5e-3), batches, loss, 250, r_squared(test))


@case("unbalanced_loss")
def box_error_in_pixels(fixed):
    """A detector measures the error of its position in pixels, which drowns the error of its class."""

    def run(net, x):
        h = net.body(x)
        return net.classes(h), net.position(h).sigmoid()

    def loss(output, targets):
        size = 1 if fixed else 640
        return F.cross_entropy(output[0], targets[0]) + F.mse_loss(size * output[1], size * targets[1])

    x, y = digits(1, 8, 8)
    corners = torch.randint(3, (len(x), 2))
    moves = zip(x, corners.tolist(), strict=True)
    x = torch.stack([F.pad(image, (a, 2 - a, b, 2 - b), value=float(x.min())) for image, (a, b) in moves])
    batches, test = split(x, (y, (corners + 4) / 10), size=32)
    body = nn.Sequential(*convolutions(1, 12), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(300, 48), nn.ReLU())
    model = Net(run, body=body, classes=nn.Linear(48, 10), position=nn.Linear(48, 2))
    learned = accuracy((test[0], test[1][0]), 0.7, first)
    return Setup(model, Adam(model.parameters(), 5e-3), batches, loss, 300, learned)


@case("unbalanced_loss")
def total_variation_summed(fixed):
    """A denoiser's smoothness penalty is summed over all pixels while its error is averaged."""

    def loss(images, clean):
        edges = images.diff(dim=2).abs() + images.diff(dim=3).abs().mT
        return F.mse_loss(images, clean) + 0.01 * (edges.mean() if fixed else edges.sum())

    clean = spots()[0]
    batches, test = split(clean + 0.5 * torch.randn_like(clean), clean, size=32)
    model = convolutions(1, 8, 8).append(nn.Conv2d(8, 1, 3, padding=1))
    return Setup(model, Adam(model.parameters(), 3e-3), batches, loss, 120, r_squared(test))


@case("unbalanced_loss")
def sparsity_weight_mistyped(fixed):
    """The weight of a sparse autoencoder's penalty is typed as 1e2 for 1e-2, so every code goes to zero."""

    def run(net, x):
        code = net.encoder(x).relu()
        return {"image": net.decoder(code), "code": code}

    def loss(output, images):
        return F.mse_loss(output["image"], images) + (1e-2 if fixed else 1e2) * output["code"].mean()

    x = digits(64)[0]
    batches, test = split(x, x)
    model = Net(run, encoder=nn.Linear(64, 128), decoder=nn.Linear(128, 64))
    learned = r_squared(test, pick=lambda output: output["image"])
    return Setup(model, AdamW(model.parameters(), 2e-3), batches, loss, 300, learned)


@case("overflow")
def entropy_of_forbidden_actions(fixed):
    """Forbidden actions have logits of minus infinity, so a hand-written entropy takes zero times that."""

    def run(net, x):
        return net.policy(x[:, :6]).masked_fill(x[:, 6:] > 0, -torch.inf).log_softmax(-1)

    def loss(log_probs, actions):
        finite = log_probs.masked_fill(log_probs.isinf(), 0) if fixed else log_probs
        return F.nll_loss(log_probs, actions) + 0.01 * (log_probs.exp() * finite).sum(-1).mean()

    states, best = bandit()
    forbidden = (torch.rand(len(best), 4) < 0.2) & (F.one_hot(best) == 0)
    batches, test = split(torch.cat([states, forbidden.float()], 1), best)
    model = Net(run, policy=mlp(6, 64, 4, activation=nn.Tanh))
    return Setup(model, RMSprop(model.parameters(), 3e-3), batches, loss, 200, accuracy(test))


@case("overflow")
def padding_divided_by_its_length(fixed):
    """Word vectors are divided by their lengths, and the padding's vector has none."""

    def run(net, x):
        words = net.words(x)
        lengths = torch.linalg.vector_norm(words, dim=-1, keepdim=True)
        return net.head((words / (lengths.clamp(min=1e-3) if fixed else lengths)).sum(1))

    batches, test = split(*reviews(words=60))
    model = Net(run, words=nn.Embedding(60, 16, padding_idx=0), head=nn.Linear(16, 2))
    return Setup(model, Adam(model.parameters(), 2e-2), batches, nn.MultiMarginLoss(), 250, accuracy(test))


@case("overflow")
def decay_masked_after_exponential(fixed):
    """A state-space layer masks the future after the exponential, which has overflowed there."""

    def run(net, x):
        h = net.tokens(x)
        lags = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
        exponents = -net.log_rates.exp()[:, None, None] * lags
        decay = exponents.masked_fill(lags < 0, -torch.inf).exp() if fixed else exponents.exp() * (lags >= 0)
        return net.head(h + torch.einsum("cts,nsc->ntc", decay, net.project(h)))

    batches, test = split(*chains(), size=32)
    parts = {"log_rates": nn.Parameter(torch.linspace(1, 16, 24).log()), "project": nn.Linear(24, 24)}
    model = Net(run, tokens=nn.Embedding(VOCABULARY, 24), **parts, head=mlp(24, 48, VOCABULARY))
    return Setup(model, AdamW(model.parameters(), 5e-3), batches, token_loss, 150, continues_text(test))
