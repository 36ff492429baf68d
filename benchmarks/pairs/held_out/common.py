"""The generated tasks and small networks of the held-out pairs. No development pair uses them."""

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.pairs.data import standard
from benchmarks.pairs.networks import Net, mlp

COUNT = 1664
WORDS = 60
MOVES = 20


def wines(classes=6):
    """Eleven standard measurements, and a grape whose wines lie around two centres."""
    cluster = torch.randint(2 * classes, (COUNT,))
    centres = torch.randn(2 * classes, 11)
    return standard((centres - centres.mean(0))[cluster] + 0.45 * torch.randn(COUNT, 11)), cluster % classes


def concrete():
    """Six standard ingredients, and a standard strength as a column."""
    x = torch.randn(COUNT, 6)
    strength = 2 * (x[:, 0] - x[:, 1]).tanh() + x[:, 2].abs() + 0.6 * x[:, 3] + 0.1 * torch.randn(COUNT)
    return x, standard(strength)[:, None]


def frauds():
    """Ten standard features, and a column that says which payments are frauds, about a fifth."""
    x = torch.randn(COUNT, 10)
    return x, (x[:, :1].abs() + x[:, 1:2] - 0.5 * x[:, 2:3] > 1.9).float()


def genres():
    """Twelve standard features of a film, and which of five genres it has."""
    x = torch.randn(COUNT, 12)
    return x, (x @ F.normalize(torch.randn(12, 5), dim=0) > 0.5).float()


def spectra():
    """Standard spectra of 20 bands that mix three peaks, as both inputs and targets."""
    peaks = (-(((torch.arange(20) - torch.tensor([[3], [10], [16]])) / 3) ** 2)).exp()
    x = standard(torch.randn(COUNT, 3) @ peaks + 0.05 * torch.randn(COUNT, 20))
    return x, x


def heartbeats():
    """One lead of 24 samples with a beat that is narrow or wide and up or down, and which."""
    y = torch.randint(4, (COUNT,))
    width, sign = 1 + 2 * (y // 2).view(-1, 1, 1), 2 * (y % 2).view(-1, 1, 1) - 1
    beat = sign * (-(((torch.arange(24) - 5 - 14 * torch.rand(COUNT, 1, 1)) / width) ** 2)).exp()
    return standard(beat + 0.08 * torch.randn_like(beat)), y


def fabrics():
    """Colour images of 8 by 8 pixels with stripes in one of six directions, and which."""
    y = torch.randint(6, (COUNT,))
    angle, steps = torch.pi / 6 * y.view(-1, 1, 1, 1), torch.arange(8)
    phase = 1.4 * (angle.cos() * steps + angle.sin() * steps[:, None]) + 7 * torch.rand(COUNT, 1, 1, 1)
    return standard(phase.sin() * (0.5 + torch.rand(COUNT, 3, 1, 1)) + 0.3 * torch.randn(COUNT, 3, 8, 8)), y


def roads():
    """Noisy tiles of 8 by 8 pixels with a bright straight road, and the masks of the roads."""
    masks = (torch.arange(8) == torch.randint(8, (COUNT, 1, 1, 1))).float().expand(-1, 1, 8, 8)
    masks = torch.where(torch.rand(COUNT, 1, 1, 1) < 0.5, masks, masks.mT)
    return standard(masks + 0.25 * torch.randn(COUNT, 1, 8, 8)), masks


def clouds():
    """Twelve points that are stretched along one of three axes, and which."""
    y = torch.randint(3, (COUNT,))
    return standard(torch.randn(COUNT, 12, 3) * (1 + 2.5 * F.one_hot(y)[:, None])), y


def tanks():
    """Eight readings of inflow and outflow, and the standard level of a leaking tank as a column."""
    x = torch.randn(COUNT, 8, 2)
    return x, standard((x[..., 0] - x[..., 1]) @ 0.8 ** torch.arange(7.0, -1, -1))[:, None]


def tickets():
    """Eight words, two of which are keywords for one of five departments, and the department."""
    x, y = torch.randint(21, WORDS, (COUNT, 8)), torch.randint(5, (COUNT,))
    places = torch.rand(COUNT, 8).argsort(1)[:, :2]
    return x.scatter(1, places, 1 + 4 * y[:, None] + torch.randint(4, (COUNT, 2))), y


def games():
    """Twelve moves, each of which usually has one reply, and the moves that follow each."""
    reply, moves = torch.randperm(MOVES).argsort(), [torch.randint(MOVES, (COUNT,))]
    for _ in range(12):
        moves.append(torch.where(torch.rand(COUNT) < 0.85, reply[moves[-1]], torch.randint(MOVES, (COUNT,))))
    moves = torch.stack(moves, 1)
    return moves[:, :-1], moves[:, 1:]


def beat_net(outputs=4):
    layers = [m for a, b in ((1, 12), (12, 16)) for m in (nn.Conv1d(a, b, 5, 2, 2), nn.ReLU())]
    return nn.Sequential(*layers, nn.AdaptiveMaxPool1d(1), nn.Flatten(), nn.Linear(16, outputs))


def fabric_net(outputs=6, norm=nn.Identity):
    """A strided stem, one residual block and a head on the mean over pixels."""

    def run(net, x):
        h = net.stem(x)
        return net.fc(F.relu(h + net.block(h)).mean((2, 3)))

    stem = nn.Sequential(nn.Conv2d(3, 16, 3, 2), norm(16), nn.ReLU())
    block = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), norm(16), nn.ReLU(), nn.Conv2d(16, 16, 1))
    return Net(run, stem=stem, block=block, fc=nn.Linear(16, outputs))


def road_net(outputs=1):
    return nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1), nn.LeakyReLU(0.1), nn.Conv2d(8, outputs, 3, padding=1)
    )


def point_net(pool=lambda h: h.amax(1)):
    return Net(lambda net, x: net.head(pool(net.points(x))), points=mlp(3, 24, 24), head=mlp(24, 24, 3))


def tank_net(outputs=1, cell=nn.GRU):
    rnn = cell(2, 24, batch_first=True)
    return Net(lambda net, x: net.head(net.rnn(x)[0][:, -1]), rnn=rnn, head=nn.Linear(24, outputs))


def ticket_net(pool=lambda h: h.mean(1)):
    words = nn.Embedding(WORDS, 24, padding_idx=0)
    return Net(lambda net, x: net.head(pool(net.words(x))), words=words, head=mlp(24, 32, 5))


def game_net(mixer=None, mix=lambda rnn, h: rnn(h)[0]):
    """Predicts each next move from embeddings that `mix(mixer, embeddings)` joins, by default in an RNN."""

    def run(net, x):
        return net.head(mix(net.mixer, net.moves(x) + net.turns.weight[: x.shape[1]]))

    mixer = nn.RNN(32, 32, batch_first=True) if mixer is None else mixer
    tables = {"moves": nn.Embedding(MOVES, 32), "turns": nn.Embedding(12, 32)}
    return Net(run, **tables, mixer=mixer, head=nn.Linear(32, MOVES))


def adam(model, lr=5e-3, **options):
    return torch.optim.Adam(model.parameters(), lr, **options)


def sgd(model, lr=0.05, momentum=0.9, **options):
    return torch.optim.SGD(model.parameters(), lr, momentum, **options)
