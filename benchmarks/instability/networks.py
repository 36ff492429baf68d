"""Networks, as settings that build a model when they are called with a task."""

import math
from dataclasses import dataclass

import torch
from torch import nn

from benchmarks.survey.networks import ACTIVATIONS, IMAGE_NORMS, Convolutional, later_positions


def reads_symbols(task):
    """Whether the task is to predict a symbol at every position, and not one answer for a sequence."""
    return not task.inputs.is_floating_point()


def input_layer(task, width):
    """The first layer of a sequence model."""
    return nn.Embedding(task.outputs, width) if reads_symbols(task) else nn.Linear(task.shape[-1], width)


class Block(nn.Module):
    """A transformer block with its norms before the branches, after the sums, or nowhere."""

    def __init__(self, width, heads, norm, activation, qk_norm):
        super().__init__()
        self.heads, self.post_norm = heads, norm == "post"
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.qk_norm = nn.LayerNorm(width // heads, elementwise_affine=False) if qk_norm else nn.Identity()
        self.mlp = nn.Sequential(
            nn.Linear(width, 2 * width), ACTIVATIONS[activation](), nn.Linear(2 * width, width)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(width) if norm else nn.Identity() for _ in range(2))

    def attend(self, x, mask):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        scores = self.qk_norm(q) @ self.qk_norm(k).mT / math.sqrt(q.shape[-1])
        if mask is not None:
            scores = scores.masked_fill(mask, -math.inf)
        return self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))

    def forward(self, x, mask):
        first, second = self.norms
        if self.post_norm:
            x = first(x + self.attend(x, mask))
            return second(x + self.mlp(x))
        x = x + self.attend(first(x), mask)
        return x + self.mlp(second(x))


class TransformerModel(nn.Module):
    """A causal model of symbols, or an encoder of vectors."""

    def __init__(self, task, width, blocks, final_norm):
        super().__init__()
        self.causal = reads_symbols(task)
        self.embed = input_layer(task, width)
        self.position = nn.Parameter(0.3 * torch.randn(task.shape[0], width))
        self.blocks = nn.ModuleList(blocks)
        self.norm = nn.LayerNorm(width) if final_norm else nn.Identity()
        self.head = nn.Linear(width, task.outputs)

    def forward(self, x):
        x = self.embed(x) + self.position
        mask = later_positions(x) if self.causal else None
        for block in self.blocks:
            x = block(x, mask)
        x = self.norm(x)
        return self.head(x if self.causal else x.mean(1))


class RecurrentModel(nn.Module):
    """A model of symbols, or an encoder of vectors that answers from its last state."""

    def __init__(self, task, rnn):
        super().__init__()
        self.every_step = reads_symbols(task)
        self.embed = input_layer(task, rnn.input_size)
        self.rnn = rnn
        self.head = nn.Linear(rnn.hidden_size, task.outputs)

    def forward(self, x):
        states, _ = self.rnn(self.embed(x))
        return self.head(states if self.every_step else states[:, -1])


@dataclass(frozen=True)
class Transformer:
    """A transformer of PyTorch's stock blocks, or of the blocks above."""

    family = "transformer"
    depth: int
    width: int
    norm: str | None = "pre"
    heads: int = 2
    activation: str = "relu"
    qk_norm: bool = False
    stock: bool = False

    def block(self):
        if not self.stock:
            return Block(self.width, self.heads, self.norm, self.activation, self.qk_norm)
        options = {"batch_first": True, "norm_first": self.norm == "pre"}
        return nn.TransformerEncoderLayer(
            self.width, self.heads, 2 * self.width, 0.0, self.activation, **options
        )

    def __call__(self, task):
        blocks = [self.block() for _ in range(self.depth)]
        return TransformerModel(task, self.width, blocks, final_norm=self.norm == "pre")


@dataclass(frozen=True)
class Recurrent:
    """An LSTM, a GRU, or a plain recurrent network with tanh or ReLU."""

    family = "recurrent"
    cell: str
    depth: int
    width: int

    def __call__(self, task):
        sizes = self.width, self.width, self.depth
        if self.cell in ("tanh", "relu"):
            return RecurrentModel(task, nn.RNN(*sizes, nonlinearity=self.cell, batch_first=True))
        return RecurrentModel(task, getattr(nn, self.cell.upper())(*sizes, batch_first=True))


@dataclass(frozen=True)
class VGG:
    """A plain stack of convolutions under a dense head with one hidden layer."""

    family = "convolutional"
    depth: int
    width: int
    norm: str | None = None
    activation: str = "relu"

    def __call__(self, task):
        channels, side, _ = task.shape
        width, stride, act = self.width, max(1, side // 7), ACTIVATIONS[self.activation]
        layers = [nn.Conv2d(channels, width, stride + 2, stride, padding=1), act()]
        for _ in range(self.depth):
            layers += [nn.Conv2d(width, width, 3, padding=1), IMAGE_NORMS[self.norm](width), act()]
        features = width * (side // stride // 2) ** 2
        head = [nn.Linear(features, 4 * width), act(), nn.Linear(4 * width, task.outputs)]
        return nn.Sequential(*layers, nn.MaxPool2d(2), nn.Flatten(), *head)


class ResNet(VGG):
    """The survey's convolutional network, with skip connections and a linear head."""

    def __call__(self, task):
        options = {"skips": True, "pooled": False, "shape": task.shape, "outputs": task.outputs}
        return Convolutional(self.depth, self.width, self.activation, self.norm, **options)


@dataclass(frozen=True)
class ScaleInvariant:
    """Convolutions, each under a batch norm with no parameters, and a frozen head.

    The output does not depend on the size of any trained weight, so the effective rate is the rate over the
    weight's squared norm. `scale` multiplies the initial weights.
    """

    family = "convolutional"
    depth: int
    width: int
    scale: float = 1.0

    def __call__(self, task):
        channels, side, _ = task.shape
        width, stride = self.width, max(1, side // 7)
        convs = [nn.Conv2d(channels, width, stride + 2, stride, padding=1, bias=False)]
        convs += [nn.Conv2d(width, width, 3, padding=1, bias=False) for _ in range(self.depth)]
        layers = []
        for conv in convs:
            conv.weight.data *= self.scale
            layers += [conv, nn.BatchNorm2d(width, affine=False), nn.ReLU()]
        head = nn.Linear(width * (side // stride) ** 2, task.outputs, bias=False).requires_grad_(False)
        head.weight *= 5
        return nn.Sequential(*layers, nn.Flatten(), head)
