"""Generated tasks, small networks and short forms of `Setup` that the pairs of this group share."""

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.pairs.data import split, standard, waves
from benchmarks.pairs.networks import Net, mlp
from benchmarks.pairs.registry import Setup, accuracy, continues_text, f_score, r_squared, whole

COUNT = 1920
TERMS = 24


def spirals():
    """Points on the three arms of a spiral, and their arms."""
    y, radius = torch.randint(3, (COUNT,)), 0.2 + torch.rand(COUNT)
    angle = 2 * torch.pi / 3 * y + 4 * radius + 0.15 * torch.randn(COUNT)
    return standard(radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1)), y


def houses():
    """Seven standard features, and a standard price as a column."""
    x = torch.randn(COUNT, 7)
    price = x[:, 0] + x[:, 1] * x[:, 2] + 2 * x[:, 3].relu() + 0.15 * torch.randn(COUNT)
    return x, standard(price)[:, None]


def customers():
    """Nine standard features, and a column that says which customers leave, about a quarter."""
    x = torch.randn(COUNT, 9)
    return x, (x[:, :1] * x[:, 1:2] + x[:, 2:3] - 0.5 * x[:, 3:4] > 0.9).float()


def products(classes=20):
    """Sixteen standard features around one centre for each of many classes, and the classes."""
    y = torch.randint(classes, (COUNT,))
    return standard(torch.randn(classes, 16)[y] + 0.5 * torch.randn(COUNT, 16)), y


def motions():
    """Ten readings of three axes that swing slowly or fast and in one of two orders, and which."""
    y = torch.randint(4, (COUNT,))
    speed, order = 0.5 + 0.7 * (y // 2).view(-1, 1, 1), 2 * (y % 2).view(-1, 1, 1) - 1
    phase = speed * torch.arange(10)[:, None] + order * torch.arange(3) + 7 * torch.rand(COUNT, 1, 1)
    return standard(phase.sin() + 0.2 * torch.randn_like(phase)), y


def demand():
    """Ten values of a series with one channel, and the next value."""
    series = waves(11)[..., None]
    return series[:, :-1], series[:, -1]


def entities():
    """Eight words and their tags: 0 for most, 1 for a name, and 2 for a name that follows a name."""
    x = torch.randint(1, TERMS, (COUNT, 8))
    name = x < 9
    return x, name * (1 + F.pad(name, (1, -1)).long())


def lesions():
    """Noisy images of 8 by 8 pixels with a bright disc, and the masks of the discs."""
    offsets = torch.arange(8) - 1 - 5 * torch.rand(1408, 2, 1)
    masks = (offsets[:, :1, :, None] ** 2 + offsets[:, 1:, None, :] ** 2 < 3.5).float()
    return standard(masks + 0.3 * torch.randn_like(masks)), masks


def sequence_lstm(inputs=3, outputs=4):
    rnn = nn.LSTM(inputs, 32, batch_first=True)
    return Net(lambda net, x: net.head(net.rnn(x)[1][0][-1]), rnn=rnn, head=nn.Linear(32, outputs))


def sequence_cnn(inputs=3, outputs=4):
    body = nn.Sequential(nn.Conv1d(inputs, 16, 3), nn.ReLU(), nn.Conv1d(16, 16, 3), nn.ReLU(), nn.Flatten())
    return Net(lambda net, x: net.head(net.body(x.mT)), body=body, head=nn.Linear(96, outputs))


def image_net(outputs=10, norm=nn.Identity):
    """Two strided convolutions and a dense head, for images of 8 by 8 pixels."""
    layers = [m for a, b in ((1, 12), (12, 24)) for m in (nn.Conv2d(a, b, 3, 2, 1), norm(b), nn.ReLU())]
    body = nn.Sequential(*layers, nn.Flatten())
    return Net(lambda net, x: net.head(net.body(x)), body=body, head=mlp(96, 48, outputs))


def u_net(outputs=1):
    def run(net, x):
        fine = F.relu(net.stem(x))
        return net.head(torch.cat([fine, F.relu(net.up(F.relu(net.down(fine))))], 1))

    down, up = nn.Conv2d(8, 12, 2, 2), nn.ConvTranspose2d(12, 8, 2, 2)
    return Net(run, stem=nn.Conv2d(1, 8, 3, padding=1), down=down, up=up, head=nn.Conv2d(16, outputs, 1))


def word_gru(outputs=3):
    rnn, head = nn.GRU(16, 32, batch_first=True), nn.Linear(32, outputs)
    return Net(
        lambda net, x: net.head(net.rnn(net.words(x))[0]), words=nn.Embedding(TERMS, 16), rnn=rnn, head=head
    )


def transformer(attend, outputs=TERMS):
    """One pre-norm block with two heads, whose attention is `attend(queries, keys, values)`."""

    def run(net, x):
        h = net.words(x) + net.places.weight[: x.shape[1]]
        queries, keys, values = net.project(h).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        h = h + net.merge(attend(queries, keys, values).transpose(1, 2).flatten(2))
        return net.head(h + net.feed(h))

    def normed(*widths):
        return nn.Sequential(nn.LayerNorm(32), *mlp(32, *widths, activation=nn.GELU))

    tables = {"words": nn.Embedding(TERMS, 32), "places": nn.Embedding(16, 32)}
    return Net(
        run, **tables, project=normed(96), merge=nn.Linear(32, 32), feed=normed(64, 32), head=normed(outputs)
    )


def causal(queries, keys, values):
    return F.scaled_dot_product_attention(queries, keys, values, is_causal=True)


def word_loss(logits, labels):
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.reshape(-1))


def task(judge, usual_loss):
    """A function that splits the data and makes a `Setup` with this judge."""

    def setup(data, model, optimizer, steps, loss=usual_loss, *, size=64, pick=whole, step=None, **mark):
        batches, test = split(*data, size=size)
        return Setup(model, optimizer, batches, loss, steps, judge(test, pick=pick, **mark), step)

    return setup


classification = task(accuracy, F.cross_entropy)
regression = task(r_squared, F.mse_loss)
detection = task(f_score, F.binary_cross_entropy_with_logits)
generation = task(continues_text, word_loss)


def above_half(probabilities):
    return probabilities - 0.5
