"""Small data sets for the pairs: scikit-learn's digits, and generated ones."""

import random

import torch
from sklearn.datasets import load_digits

BATCH = 64
HELD_OUT = 384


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
