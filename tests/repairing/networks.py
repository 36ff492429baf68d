"""Networks for 8 x 8 digits that do not train as they are written, and a short run that shows it."""

from functools import cache
from itertools import pairwise

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.utils import parametrizations

WIDTH = 40
DEPTH = 24


@cache
def digits():
    images, labels = load_digits(return_X_y=True)
    images = torch.tensor(images, dtype=torch.float32)
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    return ((images - images.mean()) / images.std())[order], torch.tensor(labels)[order]


def batch():
    return digits()[0][:48]


def train(model, steps=90, optimizer=None):
    """The accuracy, in eval mode, on 300 digits that were not trained on."""
    images, labels = digits()
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    model.train()
    for chosen in torch.randint(300, len(images), (steps, 48), generator=torch.Generator().manual_seed(0)):
        optimizer.zero_grad()
        F.cross_entropy(model(images[chosen]), labels[chosen]).backward()
        optimizer.step()
    with torch.no_grad():
        return (model.eval()(images[:300]).argmax(1) == labels[:300]).float().mean().item()


class Block(nn.Module):
    """`function(x, *modules)` as a module, so that no name says what it does."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, x):
        return self.function(x, *self.parts)


class Transposed(nn.Module):
    """A linear layer with its weight stored as [inputs, outputs]."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.w, self.b = nn.Parameter(0.02 * torch.randn(WIDTH, WIDTH)), nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        return self.function(x, self.w, self.b)


def linear(outputs=WIDTH, **options):
    return nn.Linear(WIDTH, outputs, **options)


def stack(block, depth=DEPTH):
    return nn.Sequential(nn.Linear(64, WIDTH), *(block() for _ in range(depth)), linear(10))


def plain(function, layer=linear, depth=DEPTH):
    return stack(lambda: Block(lambda x, f: function(f(x)), layer()), depth)


def blocks(function, *makers, depth=DEPTH):
    return stack(lambda: Block(function, *(make() for make in makers)), depth)


def loud(model, gain=2.5):
    for weight in model.parameters():
        if weight.ndim > 1:
            nn.init.normal_(weight, std=gain / weight[0].numel() ** 0.5)
    return model


def of_widths(*widths):
    layers = [part for sizes in pairwise([64, *widths]) for part in (nn.Linear(*sizes), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(widths[-1], 10))


def convolutional():
    layers = [nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 16, 3, stride=2, padding=1)]
    for index in range(12):
        layers += [nn.ReLU(inplace=True), nn.Conv2d(16, 16, 3, padding=1, groups=(1, 2, 16)[index % 3])]
        layers += [nn.MaxPool2d(2)] if index == 4 else []
    return nn.Sequential(*layers, nn.ReLU(), nn.Flatten(), nn.Linear(64, 10))


def transformer(norm_first):
    layers = [
        nn.TransformerEncoderLayer(32, 2, 32, 0.0, batch_first=True, norm_first=norm_first) for _ in range(6)
    ]
    body = nn.Sequential(nn.Unflatten(1, (2, 32)), nn.Linear(32, 32), *layers, nn.Flatten())
    return loud(nn.Sequential(body, nn.Linear(64, 10)), gain=6)


def shared():
    layer = linear()
    return plain(F.relu, lambda: layer)


def fused_gate(x, both):
    content, gate = both(x).chunk(2, -1)
    return x + gate.sigmoid() * (content.relu() - x)


def carry_gate(x, content, gate):
    keep = gate(x).sigmoid().unsqueeze(0).squeeze(0)
    return keep * x + (1 - keep) * content(x).tanh()


def highway(x, content, gate):
    opening = gate(x).sigmoid()
    return opening * content(x).relu() + (1 - opening) * x


def batch_norm(**options):
    return lambda: nn.BatchNorm1d(WIDTH, **options)


def unbiased():
    return linear(bias=False)


SICK = {
    "relu": lambda: plain(F.relu),
    "tanh": lambda: plain(torch.tanh),
    "sigmoid": lambda: plain(torch.sigmoid, depth=12),
    "elu": lambda: plain(F.elu),
    "softplus": lambda: plain(F.softplus),
    "abs": lambda: plain(torch.abs),
    "prelu": lambda: stack(lambda: nn.Sequential(linear(), nn.PReLU(WIDTH))),
    "gelu_by_hand": lambda: plain(lambda x: 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.045 * x.pow(3))))),
    "relu_by_comparison": lambda: plain(lambda x: x * (x > 0).float()),
    "odd_and_changing_widths": lambda: of_widths(*[33, 61, 47] * 8),
    "no_biases": lambda: plain(F.silu, unbiased),
    "addmm": lambda: plain(F.gelu, lambda: Transposed(lambda x, w, b: torch.addmm(b, x, w))),
    "matmul": lambda: plain(F.relu, lambda: Transposed(lambda x, w, b: x @ (0.5 * w) + b)),
    "weight_norm": lambda: plain(F.relu, lambda: parametrizations.weight_norm(linear())),
    "shared_layer": shared,
    "convolutional": convolutional,
    "norm_before_activation": lambda: blocks(lambda x, f, n: n(f(x)).relu(), linear, batch_norm(), depth=36),
    "norm_after_activation": lambda: blocks(lambda x, f, n: n(f(x).relu()), linear, batch_norm(), depth=36),
    "absurd_eps": lambda: blocks(lambda x, f, n: n(f(x)).relu(), linear, batch_norm(eps=WIDTH), depth=10),
    "branch_ends_in_linear": lambda: loud(blocks(lambda x, f, g: x + g(f(x).relu()), linear, linear)),
    "branch_ends_in_relu": lambda: loud(blocks(lambda x, f: x + f(x).relu(), linear)),
    "branch_ends_in_softplus": lambda: loud(blocks(lambda x, f: x + F.softplus(f(x)), linear)),
    "branch_ends_in_norm": lambda: loud(
        blocks(lambda x, f, n: (x + 4 * n(f(x))).tanh(), linear, batch_norm())
    ),
    "activation_after_norm_after_sum": lambda: loud(
        blocks(lambda x, f, n: n(x + f(x)).relu(), linear, lambda: nn.LayerNorm(WIDTH), depth=36)
    ),
    "shrinking_skip": lambda: blocks(lambda x, f, g: (x + g(f(x).relu())) / 2, linear, linear),
    "highway": lambda: blocks(highway, linear, linear),
    "highway_without_biases": lambda: blocks(highway, unbiased, unbiased),
    "carry_gate": lambda: blocks(carry_gate, linear, linear),
    "concatenated": lambda: blocks(
        lambda x, f, g: g(torch.cat([x, f(x).relu()], -1)).relu(),
        linear,
        lambda: nn.Linear(2 * WIDTH, WIDTH),
        depth=12,
    ),
    "norm_by_hand": lambda: plain(lambda x: (x * x.square().mean(-1, keepdim=True).rsqrt()).relu(), depth=36),
    "lerp": lambda: blocks(lambda x, f, g: torch.lerp(x, f(x).tanh(), g(x).sigmoid()), linear, linear),
    "fused_gate": lambda: blocks(fused_gate, lambda: linear(2 * WIDTH)),
    "glu": lambda: plain(F.glu, lambda: linear(2 * WIDTH), depth=12),
    "swiglu": lambda: blocks(lambda x, f, g: F.silu(f(x)) * g(x), linear, linear, depth=12),
    "post_norm": lambda: transformer(norm_first=False),
    "pre_norm": lambda: transformer(norm_first=True),
}
