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
    whole,
)

SYMBOLS = 12


def rings(count=2432):
    """Points on four concentric rings, and their rings."""
    y = torch.randint(4, (count,))
    radius = 1 + y + 0.12 * torch.randn(count)
    return standard(F.normalize(torch.randn(count, 2)) * radius[:, None]), y


def arm(count=2432):
    """The three joint angles of a flat arm, and the place of its tip."""
    angles = torch.randn(count, 3)
    headings = 0.8 * angles.cumsum(1)
    return angles, torch.cat([standard(f(headings).sum(1, keepdim=True)) for f in (torch.cos, torch.sin)], 1)


def counting(count=1920):
    """Symbols that count up in steps of 1, 2 or 5 and wrap around, and the next symbols."""
    steps = torch.tensor([1, 2, 5])[torch.randint(3, (count, 1))]
    symbols = (torch.randint(SYMBOLS, (count, 1)) + steps * torch.arange(13)) % SYMBOLS
    return symbols[:, :-1], symbols[:, 1:]


def motifs(count=1920):
    """One-hot DNA of 20 bases that holds one of three motifs, and which."""
    y, bases = torch.randint(3, (count,)), torch.randint(4, (count, 20))
    bases.scatter_(1, torch.randint(15, (count, 1)) + torch.arange(6), torch.randint(4, (3, 6))[y])
    return F.one_hot(bases).float().mT, y


def stripes(count=1920):
    """Noisy images of 8 by 8 pixels with stripes in one of four directions, and the directions."""
    y, places = torch.randint(4, (count,)), torch.arange(8.0)
    angle = torch.pi / 4 * y.view(-1, 1, 1, 1)
    phase = 1.5 * (angle.cos() * places + angle.sin() * places[:, None]) + 7 * torch.rand(count, 1, 1, 1)
    return standard(phase.sin() + 0.4 * torch.randn_like(phase)), y


def clouds(count=1920):
    """Twelve points in space, and the axis along which they are stretched."""
    y = torch.randint(3, (count,))
    return standard(torch.randn(count, 12, 3) * (1 + 2 * F.one_hot(y)[:, None])), y


def motif_net(outputs=3):
    return nn.Sequential(
        nn.Conv1d(4, 24, 6), nn.GELU(), nn.AdaptiveMaxPool1d(1), nn.Flatten(), nn.Linear(24, outputs)
    )


def stripe_net(outputs=4):
    body = [nn.Conv2d(1, 12, 3), nn.SiLU(), nn.Conv2d(12, 16, 3, 2), nn.SiLU()]
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, outputs))


def cloud_net(outputs=3):
    return Net(
        lambda net, x: net.head(net.points(x).mean(1)), points=mlp(3, 32, 32), head=mlp(32, 32, outputs)
    )


def gated_mlp(inputs, outputs, depth=2):
    """A residual network of pre-norm SwiGLU blocks."""

    def run(net, x):
        gate, value = net.up(net.norm(x)).chunk(2, -1)
        return x + net.down(F.silu(gate) * value)

    blocks = [
        Net(run, norm=nn.RMSNorm(32), up=nn.Linear(32, 96), down=nn.Linear(48, 32)) for _ in range(depth)
    ]
    return nn.Sequential(nn.Linear(inputs, 32), *blocks, nn.Linear(32, outputs))


def symbol_lstm():
    def run(net, x):
        return net.head(net.rnn(net.symbols(x))[0])

    rnn = nn.LSTM(16, 40, batch_first=True)
    return Net(run, symbols=nn.Embedding(SYMBOLS, 16), rnn=rnn, head=nn.Linear(40, SYMBOLS))


def sequence_loss(logits, labels):
    return -logits.log_softmax(-1).gather(-1, labels[..., None]).mean()


def train_briefly(model, batches, loss=F.cross_entropy, steps=100):
    trains(Setup(model, Adam(model.parameters(), 5e-3), batches, loss, steps, bool))
    model.zero_grad()
    return model


def neighbors_agree(test, mark=0.85, pick=whole):
    """The share of each held-out example's five nearest neighbours that have its label."""

    def measure(model):
        codes = F.normalize(pick(model(test[0])))
        nearest = (codes @ codes.T).fill_diagonal_(-2).topk(5).indices
        return (test[1][nearest] == test[1][:, None]).float().mean()

    return Reaches(mark, measure)
