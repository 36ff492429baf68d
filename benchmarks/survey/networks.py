"""The survey's families of networks, written in the styles that users write."""

import math
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

ACTIVATIONS = {
    "relu": nn.ReLU,
    "leaky_relu": lambda: nn.LeakyReLU(0.1),
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "elu": nn.ELU,
    "selu": nn.SELU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "softplus": nn.Softplus,
}
NORMS = {None: nn.Identity, "batch": nn.BatchNorm1d, "layer": nn.LayerNorm, "rms": nn.RMSNorm}
IMAGE_NORMS = {None: nn.Identity, "batch": nn.BatchNorm2d, "group": lambda width: nn.GroupNorm(2, width)}
INITS = {
    "he": nn.init.kaiming_normal_,
    "xavier": nn.init.xavier_uniform_,
    "lecun": lambda weight: nn.init.kaiming_normal_(weight, nonlinearity="linear"),
    "orthogonal": nn.init.orthogonal_,
    "small": lambda weight: nn.init.normal_(weight, std=0.02),
    "large": lambda weight: nn.init.normal_(weight, std=2.5 / math.sqrt(weight[0].numel())),
    "unit": nn.init.normal_,
}


def dense(depth, width, activation, norm, dropout, taper, shape=(784,), outputs=10):
    widths = [math.prod(shape), *(round(width * taper ** (i / depth)) for i in range(depth))]
    layers = [nn.Flatten()]
    for before, after in pairwise(widths):
        layers += [nn.Linear(before, after), *([NORMS[norm](after)] if norm else [])]
        layers += [ACTIVATIONS[activation](), *([nn.Dropout(dropout)] if dropout else [])]
    return nn.Sequential(*layers, nn.Linear(widths[-1], outputs))


class Convolutional(nn.Module):
    """A strided stem and a stack on a quarter of the side, with one activation object for all layers."""

    def __init__(self, depth, width, activation, norm, skips, pooled, shape, outputs):
        super().__init__()
        self.stem = nn.Conv2d(shape[0], width, 4, stride=4)
        self.convs = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in range(depth))
        self.norms = nn.ModuleList(IMAGE_NORMS[norm](width) for _ in range(depth))
        self.act = ACTIVATIONS[activation]()
        self.skips, self.pooled = skips, pooled
        self.fc = nn.Linear(width * (3 if pooled else shape[-1] // 4) ** 2, outputs)

    def forward(self, x):
        x = shortcut = self.act(self.stem(x))
        for i, (conv, norm) in enumerate(zip(self.convs, self.norms, strict=True)):
            x = norm(conv(x))
            if self.skips and i % 2:
                x += shortcut
                x = shortcut = self.act(x)
            else:
                x = self.act(x)
        return self.fc(torch.flatten(F.max_pool2d(x, 3, 2) if self.pooled else x, 1))


class Gated(nn.Module):
    """A highway layer in either convention, or a gated linear unit with no carry."""

    def __init__(self, width, activation, form):
        super().__init__()
        self.form, self.act = form, ACTIVATIONS[activation]()
        if form in ("fused", "glu"):
            self.both = nn.Linear(width, 2 * width)
        else:
            self.candidate, self.switch = nn.Linear(width, width), nn.Linear(width, width)

    def close(self, amount):
        if self.form == "fused":
            self.both.bias.data.chunk(2)[1].fill_(-amount)
        elif self.form != "glu":
            self.switch.bias.data.fill_(amount if self.form == "carry" else -amount)

    def forward(self, x):
        if self.form == "glu":
            return F.glu(self.both(x))
        h, gate = self.both(x).chunk(2, -1) if self.form == "fused" else (self.candidate(x), self.switch(x))
        h, gate = self.act(h), gate.sigmoid()
        if self.form == "carry":
            return gate * x + (1 - gate) * h
        return x + gate * (h - x) if self.form == "fused" else h * gate + x * (1.0 - gate)


class Residual(nn.Module):
    def __init__(self, width, activation, norm, form, scale):
        super().__init__()
        self.form, self.scale = form, scale
        self.fc1, self.fc2 = nn.Linear(width, width), nn.Linear(width, width)
        self.norm, self.act = NORMS[norm](width), ACTIVATIONS[activation]()

    def forward(self, x):
        h = self.fc2(self.act(self.fc1(self.norm(x) if self.form == "pre" else x)))
        if self.scale != 1:
            h = self.scale * h
        if self.form == "pre":
            return x + h
        return self.norm(x + h) if self.form == "post" else F.relu(self.norm(h) + x)


class Attention(nn.Module):
    """A transformer block written by hand, with or without its skip connections."""

    def __init__(self, width, activation, form, causal):
        super().__init__()
        self.form, self.causal = form, causal
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, width), ACTIVATIONS[activation](), nn.Linear(width, width))
        self.norms = nn.ModuleList(nn.Identity() if form == "bare" else nn.LayerNorm(width) for _ in range(2))

    def attend(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        scores = q @ k.transpose(1, 2) / math.sqrt(x.shape[-1])
        if self.causal:
            scores = scores.masked_fill(later_positions(x), -math.inf)
        return self.out(scores.softmax(-1) @ v)

    def forward(self, x):
        for norm, branch in zip(self.norms, (self.attend, self.mlp), strict=True):
            if self.form == "skipless":
                x = branch(norm(x))
            else:
                x = norm(x + branch(x)) if self.form == "post" else x + branch(norm(x))
        return x


def later_positions(tokens):
    return torch.ones(tokens.shape[1], tokens.shape[1], dtype=torch.bool).triu(1)


class Transformer(nn.Module):
    """Reads an input as four tokens or, if it is text, predicts each next letter."""

    def __init__(self, depth, width, activation, form, stock, shape, outputs, text=False):
        super().__init__()
        self.text, self.stock = text, stock and form in ("pre", "post")
        self.embed = nn.Embedding(outputs, width) if text else nn.Linear(math.prod(shape) // 4, width)
        self.position = nn.Parameter(0.3 * torch.randn(shape[0] if text else 4, width))
        options = {"batch_first": True, "norm_first": form == "pre"}
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, width, 0.0, activation, **options)
            if self.stock
            else Attention(width, activation, form, causal=text)
            for _ in range(depth)
        )
        self.norm = nn.LayerNorm(width) if form == "pre" else nn.Identity()
        self.head = nn.Linear(width, outputs)

    def forward(self, x):
        if x.ndim == 4:
            x = x.permute(0, 2, 3, 1)  # so that a token is a band of rows, in all colours
        x = self.embed(x if self.text else x.reshape(len(x), 4, -1)) + self.position
        for block in self.blocks:
            x = block(x, later_positions(x)) if self.stock and self.text else block(x)
        return self.head(self.norm(x) if self.text else self.norm(x).mean(1))


class Recurrent(nn.Module):
    """A language model."""

    def __init__(self, depth, width, cell, dropout, shape, outputs):
        super().__init__()
        self.embed, self.head = nn.Embedding(outputs, width), nn.Linear(width, outputs)
        self.rnn = getattr(nn, cell)(width, width, depth, batch_first=True, dropout=dropout * (depth > 1))

    def forward(self, x):
        return self.head(self.rnn(self.embed(x))[0])


class Windows(nn.Module):
    """A language model that gives the last few letters to a network without a sequence axis."""

    LETTERS, WIDTH = 4, 16

    def __init__(self, build, outputs):
        super().__init__()
        self.embed = nn.Embedding(outputs, self.WIDTH)
        self.body = build(shape=(self.LETTERS * self.WIDTH,), outputs=outputs)

    def forward(self, x):
        windows = F.pad(self.embed(x), (0, 0, self.LETTERS - 1, 0)).unfold(1, self.LETTERS, 1)
        return self.body(windows.flatten(0, 1)).unflatten(0, x.shape)


def stack(block, depth, width, shape=(784,), outputs=10, **options):
    blocks = (block(width, **options) for _ in range(depth))
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), width), *blocks, nn.Linear(width, outputs))


FAMILIES = {
    "dense": dense,
    "convolutional": Convolutional,
    "gated": partial(stack, Gated),
    "residual": partial(stack, Residual),
    "transformer": Transformer,
    "recurrent": Recurrent,
}


def build(family, options, task):
    if task.name != "text" or family == "recurrent":
        return FAMILIES[family](**options, shape=task.shape, outputs=task.outputs)
    if family == "transformer":
        return Transformer(**options, shape=task.shape, outputs=task.outputs, text=True)
    return Windows(partial(FAMILIES[family], **options), task.outputs)
