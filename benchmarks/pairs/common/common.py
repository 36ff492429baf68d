"""Tasks, networks and judges that several unseen pairs share."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import Adam

from benchmarks.pairs.data import standard
from benchmarks.pairs.networks import Net, mlp
from benchmarks.pairs.registry import (
    Reaches,
    Setup,
    trains,
)

WORDS = 24


def mixture(count=1920):
    """Points in twelve dimensions from five classes, each of which has two opposite clusters."""
    y, signs = torch.randint(5, (count,)), torch.randn(count, 1).sign()
    return standard(signs * torch.randn(5, 12)[y] + 0.4 * torch.randn(count, 12)), y


def pendulum(count=1920):
    """A pendulum's angle, speed and torque, and its next angle and speed."""
    x = torch.randn(count, 3)
    speed = 0.5 * x[:, 1:2] - 1.5 * (1.5 * x[:, :1]).sin() + 0.4 * x[:, 2:]
    return x, torch.cat([standard(x[:, :1] + 0.5 * speed), standard(speed)], 1)


def yields(count=1920):
    """Six settings of a reactor, and its yield as a vector."""
    x = torch.randn(count, 6)
    return x, standard(x[:, 0].tanh() * x[:, 1] - 0.5 * x[:, 2] ** 2 + 0.7 * x[:, 3])


def tones(count=1920):
    """Noisy clips of 24 samples in one channel, and which of four pitches they have."""
    y = torch.randint(4, (count,))
    phase = (0.5 + 0.6 * y.view(-1, 1, 1)) * torch.arange(24) + 7 * torch.rand(count, 1, 1)
    return standard(phase.sin() + 0.3 * torch.randn_like(phase)), y


def glyphs(count=1920):
    """Noisy images of 6 by 6 pixels with a plus, a cross, a ring or a T somewhere, and which."""
    patterns = ["010111010", "101010101", "111101111", "111010010"]
    stamps = torch.tensor([[float(bit) for bit in pattern] for pattern in patterns]).view(4, 1, 3, 3)
    y, places = torch.randint(4, (count,)), F.one_hot(torch.randint(16, (count,))).view(-1, 1, 4, 4)
    images = F.conv_transpose2d((F.one_hot(y).view(-1, 4, 1, 1) * places).float(), stamps)
    return standard(images + 0.15 * torch.randn_like(images)), y


def fields(count=1408):
    """Smooth random images of 8 by 8 pixels: with noise, and without."""
    clean = standard(F.interpolate(torch.randn(count, 1, 3, 3), 8, mode="bilinear"))
    return standard(clean + 0.5 * torch.randn_like(clean)), clean


def factors(count=1920):
    """Sixteen readings that depend on three hidden factors."""
    return standard((0.6 * torch.randn(count, 3) @ torch.randn(3, 16)).tanh())


def requests(count=1920):
    """Eight words, of which one is among the keywords 1 to 4 and gives the intent."""
    x, y = torch.randint(5, WORDS, (count, 8)), torch.randint(4, (count,))
    return x.scatter(1, torch.randint(8, (count, 1)), y[:, None] + 1), y


def melodies(count=1920):
    """Twelve notes, most of which follow from the note before, and the next notes."""
    successor, notes = torch.randperm(WORDS), [torch.randint(WORDS, (count,))]
    for _ in range(12):
        notes.append(successor[notes[-1]].where(torch.rand(count) < 0.9, torch.randint(WORDS, (count,))))
    notes = torch.stack(notes, 1)
    return notes[:, :-1], notes[:, 1:]


def tone_net(outputs=4):
    body = [nn.Conv1d(1, 16, 7, 2), nn.Mish(), nn.Conv1d(16, 24, 3), nn.Mish()]
    return nn.Sequential(*body, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(24, outputs))


def glyph_net(outputs=4):
    body = [nn.Conv2d(1, 16, 3), nn.LeakyReLU(), nn.Conv2d(16, 24, 1), nn.LeakyReLU()]
    return nn.Sequential(*body, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(24, outputs))


def request_net(outputs=4):
    def run(net, x):
        return net.head(net.conv(net.words(x).mT).amax(-1))

    conv = nn.Conv1d(16, 32, 3, padding=1)
    return Net(run, words=nn.Embedding(WORDS, 16), conv=conv, head=mlp(32, 32, outputs))


def melody_net():
    def run(net, x):
        return net.head(net.norm(net.rnn(net.notes(x))[0]))

    rnn, head = nn.GRU(16, 32, batch_first=True), nn.Linear(32, WORDS)
    return Net(run, notes=nn.Embedding(WORDS, 16), rnn=rnn, norm=nn.LayerNorm(32), head=head)


def residual(*layers):
    return Net(lambda net, x: x + net.branch(x), branch=nn.Sequential(*layers))


def residual_mlp(inputs, outputs):
    """Two pre-norm blocks whose branches end in zeros."""
    blocks = [residual(nn.LayerNorm(32), *mlp(32, 64, 32, activation=nn.GELU)) for _ in range(2)]
    for block in blocks:
        nn.init.zeros_(block.branch[-1].weight)
    return nn.Sequential(nn.Linear(inputs, 32), *blocks, nn.Linear(32, outputs))


def scalar(model):
    """The model, with the axis of its single output removed."""
    return nn.Sequential(model, nn.Flatten(0))


def token_loss(logits, labels):
    return F.cross_entropy(logits.mT, labels)


def pretrained(model, batches, loss=F.cross_entropy, steps=80):
    trains(Setup(model, Adam(model.parameters(), 1e-2), batches, loss, steps, bool))
    model.zero_grad()
    return model


def retrieves(test, mark=0.85):
    """The share of held-out examples whose nearest neighbour by cosine has their label."""

    def measure(model):
        codes = F.normalize(model(test[0]))
        return (test[1][(codes @ codes.T).fill_diagonal_(-2).argmax(1)] == test[1]).float().mean()

    return Reaches(mark, measure)
