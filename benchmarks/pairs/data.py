"""Small data sets for the pairs: scikit-learn's digits, and generated ones."""

import random

import torch
from sklearn.datasets import load_digits

BATCH = 64
HELD_OUT = 384


def split(x, y, size=BATCH):
    """Whole training batches, and the last examples held out."""
    starts = range(0, len(x) - HELD_OUT - size + 1, size)
    return [(x[i : i + size], y[i : i + size]) for i in starts], (x[-HELD_OUT:], y[-HELD_OUT:])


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
