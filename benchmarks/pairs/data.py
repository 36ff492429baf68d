"""Small data sets for the pairs: scikit-learn's digits, and generated ones."""

import random

import torch
from sklearn.datasets import load_digits
from torch.nn import functional as F

BATCH = 64
HELD_OUT = 384
COUNT = 1920
WORDS = 24


def rows(data, index):
    """Some examples of a tensor, or of a tuple or dict of tensors."""
    if isinstance(data, dict):
        return {name: rows(part, index) for name, part in data.items()}
    return tuple(rows(part, index) for part in data) if isinstance(data, tuple) else data[index]


def split(x, y, size=BATCH):
    """Whole training batches, and the last examples held out."""
    starts = range(0, len(x) - HELD_OUT - size + 1, size)
    return [rows((x, y), slice(i, i + size)) for i in starts], rows((x, y), slice(-HELD_OUT, None))


def standard(x):
    return (x - x.mean()) / x.std()


def digits(*shape):
    x, y = load_digits(return_X_y=True)
    order = torch.randperm(len(x))
    return standard(torch.tensor(x).float()).view(-1, *shape)[order], torch.tensor(y)[order]


LETTERS = "_ .abcdefghijklmnopqrstuvwxyz"  # the first is padding
TOPICS = [
    ["goat", "horse", "rabbit", "badger"],
    ["violin", "drum", "trumpet", "flute"],
    ["sailor", "anchor", "ship", "whale"],
    ["baker", "onion", "kitchen", "spoon"],
]


VERBS = ["follows", "is near", "hides", "wakes"]


def sentence(topic):
    subject, other = random.sample(TOPICS[topic], 2)
    return f"the {subject} {random.choice(VERBS)} a {other}."


def encode(text):
    return torch.tensor([LETTERS.index(letter) for letter in text])


def topics():
    """Sentences padded to 32 letters, and their topics."""
    y = torch.randint(len(TOPICS), (1408,))
    return torch.stack([encode(sentence(topic).ljust(32, "_")) for topic in y.tolist()]), y


def prose():
    """Windows of 16 letters, and the letters that follow each."""
    text = encode(" ".join(sentence(random.randrange(len(TOPICS))) for _ in range(2000)))
    windows = text.unfold(0, 17, 17)
    return windows[:, :-1], windows[:, 1:]


def graphs(features):
    """Each node's row of a random adjacency matrix, and then its features."""
    count, nodes, _ = features.shape
    edges = (torch.rand(count, nodes, nodes) < 0.3).triu(1)
    return torch.cat([(edges | edges.mT).float(), features], -1)


def bandit():
    """States, and the one action of four that each rewards."""
    states = torch.randn(2432, 6)
    return states, (states @ torch.randn(6, 4)).argmax(-1)


def table(count=2432):
    """Eight standard features, and a standard target that is a smooth function of four."""
    x = torch.randn(count, 8)
    return x, standard(x[:, :1] * x[:, 1:2] + 2 * x[:, 2:3].sin() + x[:, 3:4].abs())


def digit_properties(labels):
    """Whether each digit is prime, is a square, is above 6 and is a multiple of 4."""
    groups = [(2, 3, 5, 7), (1, 4, 9), (7, 8, 9), (4, 8)]
    return torch.stack([torch.isin(labels, torch.tensor(group)) for group in groups], 1).float()


def waves(length, count=1920):
    """Noisy sine waves of random frequency and phase, with unit variance."""
    angles = (0.5 + 1.5 * torch.rand(count, 1)) * torch.arange(length) + 2 * torch.pi * torch.rand(count, 1)
    return standard(angles.sin() + 0.05 * torch.randn(count, length))


def squares(count=1408):
    """Noisy images of 8 by 8 pixels with a bright square, and the masks of the squares."""
    offsets = torch.arange(8) - torch.randint(6, (count, 2, 1))
    inside = (offsets >= 0) & (offsets < 3)
    masks = (inside[:, :1, :, None] & inside[:, 1:, None, :]).float()
    return standard(masks + 0.4 * torch.randn_like(masks)), masks


def houses():
    """Seven standard features, and a standard price as a column."""
    x = torch.randn(COUNT, 7)
    price = x[:, 0] + x[:, 1] * x[:, 2] + 2 * x[:, 3].relu() + 0.15 * torch.randn(COUNT)
    return x, standard(price)[:, None]


def customers():
    """Nine standard features, and a column that says which customers leave, about a quarter."""
    x = torch.randn(COUNT, 9)
    return x, (x[:, :1] * x[:, 1:2] + x[:, 2:3] - 0.5 * x[:, 3:4] > 0.9).float()


def friedman(count=2432):
    """Ten standard features, and Friedman's first function of five of them."""
    x = torch.rand(count, 10)
    a, b, c, d, e = x[:, :5].T
    return standard(x), standard(10 * (torch.pi * a * b).sin() + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e)


def yields(count=1920):
    """Six settings of a reactor, and its yield as a vector."""
    x = torch.randn(count, 6)
    return x, standard(x[:, 0].tanh() * x[:, 1] - 0.5 * x[:, 2] ** 2 + 0.7 * x[:, 3])


def arm(count=2432):
    """The three joint angles of a flat arm, and the place of its tip."""
    angles = torch.randn(count, 3)
    headings = 0.8 * angles.cumsum(1)
    return angles, torch.cat([standard(f(headings).sum(1, keepdim=True)) for f in (torch.cos, torch.sin)], 1)


def pendulum(count=1920):
    """A pendulum's angle, speed and torque, and its next angle and speed."""
    x = torch.randn(count, 3)
    speed = 0.5 * x[:, 1:2] - 1.5 * (1.5 * x[:, :1]).sin() + 0.4 * x[:, 2:]
    return x, torch.cat([standard(x[:, :1] + 0.5 * speed), standard(speed)], 1)


def factors(count=1920):
    """Sixteen readings that depend on three hidden factors."""
    return standard((0.6 * torch.randn(count, 3) @ torch.randn(3, 16)).tanh())


def views():
    """Two noisy linear views of the same four causes, side by side, and the causes."""
    causes = torch.randn(1664, 4)
    x = torch.einsum("nc,vcf->nvf", causes, torch.randn(2, 4, 10))
    return standard(x + 0.1 * torch.randn_like(x)), causes


def mixture(count=1920):
    """Points in twelve dimensions from five classes, each of which has two opposite clusters."""
    y, signs = torch.randint(5, (count,)), torch.randn(count, 1).sign()
    return standard(signs * torch.randn(5, 12)[y] + 0.4 * torch.randn(count, 12)), y


def products(classes=20):
    """Sixteen standard features around one centre for each of many classes, and the classes."""
    y = torch.randint(classes, (COUNT,))
    return standard(torch.randn(classes, 16)[y] + 0.5 * torch.randn(COUNT, 16)), y


def rings(count=2432):
    """Points on four concentric rings, and their rings."""
    y = torch.randint(4, (count,))
    radius = 1 + y + 0.12 * torch.randn(count)
    return standard(F.normalize(torch.randn(count, 2)) * radius[:, None]), y


def spirals():
    """Points on the three arms of a spiral, and their arms."""
    y, radius = torch.randint(3, (COUNT,)), 0.2 + torch.rand(COUNT)
    angle = 2 * torch.pi / 3 * y + 4 * radius + 0.15 * torch.randn(COUNT)
    return standard(radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1)), y


def clouds(count=1920):
    """Twelve points in space, and the axis along which they are stretched."""
    y = torch.randint(3, (count,))
    return standard(torch.randn(count, 12, 3) * (1 + 2 * F.one_hot(y)[:, None])), y


def stripes(count=1920):
    """Noisy images of 8 by 8 pixels with stripes in one of four directions, and the directions."""
    y, places = torch.randint(4, (count,)), torch.arange(8.0)
    angle = torch.pi / 4 * y.view(-1, 1, 1, 1)
    phase = 1.5 * (angle.cos() * places + angle.sin() * places[:, None]) + 7 * torch.rand(count, 1, 1, 1)
    return standard(phase.sin() + 0.4 * torch.randn_like(phase)), y


def fields(count=1408):
    """Smooth random images of 8 by 8 pixels: with noise, and without."""
    clean = standard(F.interpolate(torch.randn(count, 1, 3, 3), 8, mode="bilinear"))
    return standard(clean + 0.5 * torch.randn_like(clean)), clean


def tones(count=1920, length=32):
    """Noisy tones of four pitches, and their pitches."""
    y = torch.randint(4, (count,))
    angles = 0.5 * (1 + y[:, None]) * torch.arange(length) + 2 * torch.pi * torch.rand(count, 1)
    return standard(angles.sin() + 0.3 * torch.randn(count, length)), y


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


def motifs(count=1920):
    """One-hot DNA of 20 bases that holds one of three motifs, and which."""
    y, bases = torch.randint(3, (count,)), torch.randint(4, (count, 20))
    bases.scatter_(1, torch.randint(15, (count, 1)) + torch.arange(6), torch.randint(4, (3, 6))[y])
    return F.one_hot(bases).float().mT, y


def reviews(count=2432, words=200):
    """Six to twelve words and then padding, and whether the words' hidden scores have a positive sum."""
    x = torch.randint(1, words, (count, 12)) * (torch.arange(12) < torch.randint(6, 13, (count, 1)))
    scores = F.pad(standard(torch.randn(words - 1)), (1, 0))
    return x, (scores[x].sum(1) > 0).long()


def articles():
    """Ten tokens, most of them from the five that belong to the class, and the class of four."""
    y = torch.randint(4, (1664,))
    typical = 4 + 5 * y[:, None] + torch.randint(5, (1664, 10))
    return typical.where(torch.rand(1664, 10) < 0.7, torch.randint_like(typical, 1, WORDS)), y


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


def counting(count=1920):
    """Symbols that count up in steps of 1, 2 or 5 and wrap around, and the next symbols."""
    steps = torch.tensor([1, 2, 5])[torch.randint(3, (count, 1))]
    symbols = (torch.randint(12, (count, 1)) + steps * torch.arange(13)) % 12
    return symbols[:, :-1], symbols[:, 1:]
