"""Losses that do not suit the output, or that point the wrong way."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW, NAdam, RMSprop

from benchmarks.pairs.data import (
    COUNT,
    LETTERS,
    WORDS,
    articles,
    digit_properties,
    digits,
    houses,
    motifs,
    motions,
    prose,
    requests,
    split,
    squares,
    table,
    yields,
)
from benchmarks.pairs.networks import (
    Net,
    NetWithLoss,
    mlp,
    motif_net,
    request_net,
    segmenter,
    sequence_cnn,
    sequence_lstm,
    small_cnn,
    word_bag,
)
from benchmarks.pairs.registry import (
    Reaches,
    Setup,
    above_half,
    accuracy,
    case,
    classification,
    detection,
    f_score,
    pretrained,
    r_squared,
    retrieves,
)


@case("loss_mismatch", fitted=True, reported=True)
def softmax_before_cross_entropy(fixed):
    """The model ends in a softmax, and the loss applies another."""
    batches, test = split(*digits(1, 8, 8))
    model = small_cnn() if fixed else small_cnn().append(nn.Softmax(1))
    return Setup(model, SGD(model.parameters(), 0.01, 0.9), batches, F.cross_entropy, 250, accuracy(test))


@case("loss_mismatch", fitted=True)
def nll_of_raw_logits(fixed):
    """A tagger gives `NLLLoss` its logits, with no `log_softmax`. A tag is a letter's place in its word."""

    def run(net, x):
        scores = net.head(net.rnn(net.letters(x))[0]).mT
        return F.log_softmax(scores, 1) if fixed else scores

    x = prose()[0]
    gap = x == LETTERS.index(" ")
    tags = torch.where(gap, 0, 1 + F.pad(gap, (1, -1)) + 2 * F.pad(gap, (-1, 1)))
    batches, test = split(x, tags, size=32)
    rnn = nn.GRU(16, 16, batch_first=True, bidirectional=True)
    model = Net(run, letters=nn.Embedding(len(LETTERS), 16), rnn=rnn, head=nn.Linear(32, 5))
    learned = accuracy(test, 0.9, lambda scores: scores.mT)
    return Setup(model, Adam(model.parameters(), 1e-2), batches, nn.NLLLoss(), 80, learned)


@case("loss_mismatch", fitted=True)
def sigmoid_before_loss_with_logits(fixed):
    """A multi-label model ends in a hand-written sigmoid, and the loss applies another."""
    x, y = digits(64)
    batches, test = split(x, digit_properties(y))
    model = Net(lambda net, x: 1 / (1 + torch.exp(-net.body(x))), body=mlp(64, 64, 4))
    loss = F.binary_cross_entropy if fixed else F.binary_cross_entropy_with_logits
    learned = f_score(test, pick=lambda probabilities: probabilities - 0.5)
    return Setup(model, SGD(model.parameters(), 0.1, 0.9), batches, loss, 200, learned)


@case("loss_mismatch", fitted=True)
def softmax_over_width(fixed):
    """A segmenter takes its softmax over the last axis, which is the width and not the classes."""
    images, masks = squares()
    batches, test = split(images, masks[:, 0].long(), size=32)
    model = segmenter(2).append(nn.LogSoftmax(1 if fixed else -1))
    learned = f_score(test, pick=lambda scores: scores[:, 1] - scores[:, 0])
    return Setup(model, AdamW(model.parameters(), 5e-3), batches, F.nll_loss, 150, learned)


@case("loss_mismatch", fitted=True)
def cross_entropy_without_minus(fixed):
    """A cross-entropy with smoothed labels is written by hand, and lacks its minus sign."""

    def loss(logits, soft_labels):
        likelihood = (soft_labels * logits.log_softmax(-1)).sum(-1).mean()
        return -likelihood if fixed else likelihood

    x, y = digits(1, 8, 8)
    batches, test = split(x, 0.9 * F.one_hot(y) + 0.01)
    model = small_cnn()
    learned = accuracy((test[0], test[1].argmax(1)))
    return Setup(model, RMSprop(model.parameters(), 1e-3), batches, loss, 150, learned)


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
def loss_arguments_swapped(fixed):
    """A binary cross-entropy is called in the order of Keras, with the masks before the logits."""

    def loss(logits, masks):
        return F.binary_cross_entropy_with_logits(*((logits, masks) if fixed else (masks, logits)))

    batches, test = split(*squares(), size=16)
    model = segmenter()
    return Setup(model, NAdam(model.parameters(), 5e-3), batches, loss, 150, f_score(test))


@case("loss_mismatch")
def mixture_likelihood_minimized(fixed):
    """A mixture density network returns its log-likelihood as the loss, with no minus sign."""

    def run(net, x):
        weights, means, spreads = net.body(x).chunk(3, -1)
        return weights.log_softmax(-1), means, F.softplus(spreads) + 0.05

    def loss(outputs, targets):
        weights, means, spreads = outputs
        likelihood = (weights - spreads.log() - ((targets - means) / spreads) ** 2 / 2).logsumexp(-1).mean()
        return -likelihood if fixed else likelihood

    def mean(output):
        weights, means, _ = output[0]
        return (weights.exp() * means).sum(-1)

    batches, test = split(*table())
    model = NetWithLoss(run, loss, body=mlp(8, 64, 64, 9, activation=nn.SiLU))
    return Setup(model, Adam(model.parameters(), 3e-3), batches, None, 250, r_squared(test, pick=mean))


@case("loss_mismatch")
def similarity_given_as_distance(fixed):
    """A triplet loss is given the cosine similarity as its distance, and pushes like examples apart."""

    def distance(a, b):
        return 1 - F.cosine_similarity(a, b) if fixed else F.cosine_similarity(a, b)

    def loss(codes, _):
        return F.triplet_margin_with_distance_loss(*codes.unbind(1), distance_function=distance, margin=0.5)

    x, y = digits(64)
    same = (y[:1400, None] == y[:1400]).float()
    partners = [x[torch.multinomial(chances, 1)[:, 0]] for chances in (same, 1 - same)]
    batches, test = split(torch.stack([x[:1400], *partners], 1), y[:1400])[0], (x[1400:], y[1400:])
    model = mlp(64, 64, 16)
    return Setup(model, Adam(model.parameters(), 3e-3), batches, loss, 200, retrieves(test))


@case("loss_mismatch")
def tversky_loss_of_logits(fixed):
    """A Tversky loss, which needs probabilities, is given the logits."""

    def loss(logits, masks):
        p = logits.sigmoid() if fixed else logits
        hits, extra, missed = (p * masks).sum(), (p * (1 - masks)).sum(), ((1 - p) * masks).sum()
        return 1 - (hits + 1) / (hits + 0.3 * extra + 0.7 * missed + 1)

    batches, test = split(*squares(), size=32)
    model = nn.Sequential(
        nn.Conv2d(1, 12, 4, 2, 1), nn.GroupNorm(3, 12), nn.SiLU(), nn.ConvTranspose2d(12, 1, 4, 2, 1)
    )
    return Setup(model, Adam(model.parameters(), 1e-2), batches, loss, 200, f_score(test))


@case("loss_mismatch", "target_scale")
def poisson_rate_taken_for_logarithm(fixed):
    """A model gives positive rates to a Poisson loss that expects their logarithms by default."""
    x = torch.randn(2432, 6)
    rates = 3 * (1.5 * x[:, :1] - x[:, 1:2].abs()).sigmoid()
    batches, test = split(x, torch.poisson(rates))[0], split(x, rates)[1]
    model = mlp(6, 32, 32, 1).append(nn.Softplus())
    loss = nn.PoissonNLLLoss(log_input=not fixed)
    return Setup(model, RMSprop(model.parameters(), 2e-3), batches, loss, 200, r_squared(test))


@case("loss_mismatch")
def logits_given_to_probability_loss(fixed):
    """A multi-label loss written for probabilities clamps the logits that it is given into 0 to 1."""

    def loss(logits, labels):
        p = (logits.sigmoid() if fixed else logits).clamp(1e-6, 1 - 1e-6)
        return -(labels * p.log() + (1 - labels) * (1 - p).log()).mean()

    x = requests()[0]
    batches, test = split(x, F.one_hot(x, WORDS).amax(1)[:, 1:9].float())
    model = request_net(8)
    return Setup(model, Adam(model.parameters(), 5e-3), batches, loss, 250, f_score(test, 0.9))


@case("loss_mismatch")
def ranking_target_of_wrong_sign(fixed):
    """A margin ranking loss is told with -1 that the first score should be higher, which means lower."""

    def run(net, x):
        return net.score(x)[..., 0]

    def loss(scores, winners):
        signs = 1.0 - 2 * winners
        return F.margin_ranking_loss(scores[:, 0], scores[:, 1], signs if fixed else -signs, margin=0.5)

    x, y = yields(3840)
    batches, test = split(x.view(-1, 2, 6), y.view(-1, 2).argmax(1))
    model = Net(run, score=mlp(6, 48, 1, activation=nn.GELU))
    return Setup(model, Adam(model.parameters(), 5e-3), batches, loss, 200, accuracy(test))


@case("loss_mismatch", "batch_mixing")
def log_softmax_over_examples(fixed):
    """A classifier takes its `log_softmax` over the batch, and is later run singly."""
    batches, test = split(*motifs())
    model = motif_net().append(nn.LogSoftmax(1 if fixed else 0))
    learned = accuracy((test[0][:96], test[1][:96]))
    singly = Reaches(0.8, lambda model: learned.measure(lambda x: torch.cat([model(row[None]) for row in x])))
    return Setup(model, NAdam(model.parameters(), 5e-3), batches, F.nll_loss, 80, singly)


@case("loss_mismatch")
def double_softmax_inside_mixup_loop(fixed):
    """A sound loop mixes pairs of examples and their losses, for a model that ends in a softmax."""

    def step(model, optimizer, batch):
        (x, y), share, other = batch, 1 - 0.3 * torch.rand(()), torch.randperm(len(batch[0]))
        outputs = model(share * x + (1 - share) * x[other])
        loss = share * F.cross_entropy(outputs, y) + (1 - share) * F.cross_entropy(outputs, y[other])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    model = mlp(64, 64, 10) if fixed else mlp(64, 64, 10).append(nn.Softmax(-1))
    return classification(digits(64), model, SGD(model.parameters(), 0.01, 0.9), 150, step=step)


@case("loss_mismatch")
def softmax_for_independent_labels(fixed):
    """Labels that can hold together are predicted by a softmax, which lets only one be likely."""
    x = torch.randn(COUNT, 12)
    y = (x @ torch.randn(12, 6) > 0.5).float()
    model = mlp(12, 48, 6).append(nn.Sigmoid() if fixed else nn.Softmax(-1))
    return detection((x, y), model, Adam(model.parameters(), 3e-3), 200, nn.BCELoss(), pick=above_half)


@case("loss_mismatch", "target_scale")
def teacher_log_probabilities_as_targets(fixed):
    """A student's cross-entropy is given the teacher's log-probabilities as its soft targets."""
    x, y = motions()
    teacher = pretrained(sequence_cnn(), split(x, y)[0], steps=50, lr=1e-2)
    with torch.no_grad():
        soft = (teacher(x) / 2).log_softmax(1)
    batches, model = split(x, soft.exp() if fixed else soft)[0], sequence_lstm()
    return Setup(
        model, Adam(model.parameters(), 5e-3), batches, F.cross_entropy, 100, accuracy(split(x, y)[1])
    )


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
    x, y = articles()
    model, loss = word_bag(1), nn.BCEWithLogitsLoss() if fixed else nn.CrossEntropyLoss()
    return detection((x, (y[:, None] % 2).float()), model, Adam(model.parameters(), 5e-3), 120, loss)
