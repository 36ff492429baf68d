"""Small wide networks, at least one for each operator that has a rule."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 192


class Wired(nn.Module):
    """Layers, and a function that wires them up."""

    def __init__(self, wiring, *layers):
        super().__init__()
        self.wiring, self.layers = wiring, nn.ModuleList(layers)

    def forward(self, x):
        return self.wiring(x, *self.layers)


class Table(nn.Module):
    def __init__(self, *shape, mean=0.0, std=1.0):
        super().__init__()
        self.weight = nn.Parameter(mean + std * torch.randn(shape))


def smooth(*shape):
    """Inputs that are correlated along each axis after the second, and with each other."""
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(shape, generator=generator)
    for axis in range(2, len(shape)):
        x = (x + x.roll(1, axis)) / 2**0.5
    return x + 0.5 * torch.randn(shape[1:], generator=generator)


@dataclass(frozen=True)
class Case:
    build: Callable[[], nn.Module]
    inputs: torch.Tensor
    degrees: float = 0.5
    """What the rule itself, and the finite width, may add to the sampling error of an angle."""
    factor: float = 1.08
    """The same for a scale."""


def dense(fan_in=WIDTH, fan_out=WIDTH, bias=0.0, gain=1.0):
    layer = nn.Linear(fan_in, fan_out)
    nn.init.normal_(layer.weight, std=gain / fan_in**0.5)
    nn.init.normal_(layer.bias, mean=bias, std=0.2)
    return layer


def on_vectors(wiring, count=1, out=WIDTH, **tolerances):
    """`wiring` of `count` independent Gaussian signals, between two layers."""

    def forward(x, head, *stems):
        return head(wiring(*(stem(x) for stem in stems)))

    return Case(
        lambda: Wired(forward, dense(out), *(dense(12, bias=0.3) for _ in range(count))),
        smooth(6, 12),
        **tolerances,
    )


def on_grid(wiring, *layers, size=(6, 6), **tolerances):
    """`wiring` after a convolution. Pooling follows, which shows the covariance between positions."""
    conv = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[len(size) - 1]

    def forward(x, stem, *rest):
        return wiring(stem(x), *rest).flatten(2).mean(2)

    return Case(
        lambda: Wired(forward, conv(3, 96, 3, padding=1), *(layer() for layer in layers)),
        2 * smooth(4, 3, *size),
        **tolerances,
    )


def on_tokens(wiring, *layers, count=4, **tolerances):
    def forward(x, stem, *rest):
        return wiring(stem(x), *rest).mean(1)

    inputs = smooth(count, 12, 6).transpose(1, 2)
    return Case(lambda: Wired(forward, dense(12), *(layer() for layer in layers)), inputs, **tolerances)


def heads(x):
    return x.unflatten(-1, (6, -1)).transpose(1, 2)


def attending(attend, **tolerances):
    def wiring(x, projection):
        return attend(*map(heads, projection(x).chunk(3, -1))).transpose(1, 2).flatten(2)

    return on_tokens(wiring, lambda: dense(WIDTH, 3 * WIDTH), **{"degrees": 1.5, "factor": 1.3, **tolerances})


def rotary(x):
    angles = torch.outer(torch.arange(6.0), 100 ** -(torch.arange(16) / 16)).repeat(1, 2)
    return x * angles.cos() + torch.cat([-x[..., 16:], x[..., :16]], -1) * angles.sin()


def interleaved_rotary(x):
    angles = torch.outer(torch.arange(6.0), 100 ** -(torch.arange(16) / 16)).repeat_interleave(2, 1)
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    return x * angles.cos() + torch.stack([-odd, even], -1).flatten(-2) * angles.sin()


def between_channels(q, k, v):
    q, k = (F.normalize(each.mT, dim=-1) for each in (q, k))
    return ((3 * q @ k.mT).softmax(-1) @ v.mT).mT


def standardised(layer):
    weight = layer.weight.data
    weight -= weight.mean(list(range(1, weight.ndim)), keepdim=True)
    return layer


def by_hand(q, k, v):
    scores = (q @ k.mT / 32**0.5).masked_fill(~CAUSAL, -torch.inf) + torch.arange(6.0) / 4
    return F.dropout(scores.softmax(-1), 0.2) @ v


def by_bmm(q, k, v):
    q, k, v = (each.flatten(0, 1) for each in (q, k, v))
    scores = torch.baddbmm(torch.where(CAUSAL, 0, -1e9), q, k.transpose(1, 2), alpha=0.2)
    return torch.bmm(scores.softmax(-1), v).unflatten(0, (-1, 6))


def by_einsum(q, k, v):
    return torch.einsum("bhij,bhjd->bhid", (torch.einsum("bhid,bhjd->bhij", q, k) * 0.15).softmax(-1), v)


def fused_highway():
    projection = dense(WIDTH, 2 * WIDTH)
    projection.bias.data[WIDTH:] -= 2

    def forward(x, stem, projection):
        h = stem(x).relu()
        transform, gate = projection(h).chunk(2, -1)
        gate = gate.sigmoid()
        return gate * transform.relu() + (1 - gate) * h

    return Wired(forward, dense(12), projection)


def with_affine(layer):
    nn.init.normal_(layer.weight, 1.5, 0.5)
    nn.init.normal_(layer.bias, 0.5, 0.3)
    return layer


CAUSAL = torch.ones(6, 6, dtype=torch.bool).tril()
PADDING = (torch.arange(6) < torch.tensor([6, 4, 2, 5])[:, None])[:, None, None]
IDS = torch.tensor([[1, 2, 3, 1, 0, 0], [1, 5, 3, 7, 7, 0], [4, 2, 3, 1, 9, 8], [1, 2, 6, 6, 6, 6]])

ACTIVATIONS = {
    **{
        name: getattr(torch, name)
        for name in ["abs", "sin", "cos", "atan", "asinh", "erf", "erfc", "tanh", "sigmoid", "square", "neg"]
    },
    **{
        name: getattr(F, name)
        for name in [
            "relu",
            "relu6",
            "leaky_relu",
            "elu",
            "selu",
            "celu",
            "gelu",
            "silu",
            "mish",
            "softplus",
            "softsign",
            "logsigmoid",
            "hardtanh",
            "hardsigmoid",
            "hardswish",
            "softshrink",
            "tanhshrink",
        ]
    },
    "exponentials": lambda x: (
        (x / 4).exp() + (x / 4).exp2() + (x / 4).expm1() + (x / 3).sinh() + (x / 3).cosh() + 2 ** (x / 4)
    ),
    "logarithms": lambda x: (1 + x**2).log() + x.abs().log1p() + (1 + x * x).sqrt() - (1 + x * x).rsqrt(),
    "fractions": lambda x: x / (1 + x.abs()) + 1 / (2 + x * x) + (3 + x * x).reciprocal(),
    "clamps": lambda x: x.clamp(-1, 0.5) + x.clamp_min(0) + x.clamp_max(1) + torch.minimum(x, 0.1 * x),
    "steps": lambda x: x + 0.1 * (x.sign() + F.hardshrink(x) + F.threshold(x, 0.3, 0)),
    "comparisons": lambda x: (
        torch.where(x > 0, x, 0.1 * x) + x * (x >= 0) + x.masked_fill(x < 0, 0) - x * (x <= 0)
    ),
    "prelu": lambda x: F.prelu(x, torch.full((WIDTH,), 0.25)),
    "gelu by hand": lambda x: 0.5 * x * (1 + torch.tanh(0.79788 * (x + 0.044715 * x.pow(3)))),
    "copies": lambda x: (
        x.clone()
        .double()
        .requires_grad_(x.requires_grad)
        .half()
        .bfloat16()
        .float()
        .cpu()
        .to(torch.float64)
        .type_as(x)
        .type(torch.float32)
        .relu()
    ),
}

CASES = {
    **{name: on_vectors(function) for name, function in ACTIVATIONS.items()},
    "sum": on_vectors(lambda a, b: torch.add(a.relu(), b, alpha=2) - a.new_ones(()), 2),
    "difference": on_vectors(lambda a, b: a.relu() - b.relu(), 2),
    "gated unit": on_vectors(lambda a, b: F.silu(a) * b, 2),
    "glu": on_vectors(F.glu, out=WIDTH // 2, degrees=1),
    "highway": on_vectors(lambda t, a, h: (t := t.sigmoid()) * a.relu() + (1 - t) * h.relu(), 3),
    "highway by difference": on_vectors(lambda t, a, h: h + t.sigmoid() * (a.relu() - h), 3),
    "highway by lerp": on_vectors(lambda t, a, h: torch.lerp(h, a.relu(), t.sigmoid()), 3),
    "fused highway": Case(fused_highway, smooth(6, 12)),
    "addcmul": on_vectors(lambda a, b: torch.addcmul(a, a, b.tanh(), value=0.5), 2),
    "maxout": on_vectors(torch.maximum, 2, factor=1.25),
    "dropout": on_vectors(lambda x: F.dropout(x.relu(), 0.3)),
    "softmax": on_vectors(lambda x: 200 * (x / 2).softmax(-1), degrees=1, factor=1.15),
    "log softmax": on_vectors(lambda x: x.log_softmax(-1)),
    "normalize": on_vectors(lambda x: 14 * F.normalize(x.relu())),
    "norms by hand": on_vectors(
        lambda x: x / x.norm(dim=1, keepdim=True) + x / torch.linalg.vector_norm(x, dim=1, keepdim=True)
    ),
    "layer norm by hand": on_vectors(
        lambda x: ((x - x.mean(-1, keepdim=True)) / x.std(-1, keepdim=True)).relu()
    ),
    "variance by hand": on_vectors(lambda x: x * (x.var(-1, keepdim=True) + 1e-5).rsqrt()),
    "rms norm by hand": on_vectors(lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.5)),
    "layer norm": on_vectors(lambda x: F.layer_norm(x, (WIDTH,), eps=0.2).relu()),
    "rms norm": on_vectors(lambda x: F.rms_norm(x, (WIDTH,), eps=0.5).relu()),
    "batch norm": on_vectors(
        lambda x: F.batch_norm(x, None, None, training=True).relu(), degrees=1, factor=1.15
    ),
    "batch norm with a large eps": on_vectors(
        lambda x: F.batch_norm(x, None, None, training=True, eps=8.0).relu()
    ),
    "cat of units": on_vectors(lambda a, b: F.elu(torch.cat([a - 2, 3 * b], 1)), 2, out=2 * WIDTH),
    "cat of many": on_vectors(
        lambda *xs: torch.cat([x * (1 + n) for n, x in enumerate(xs)], 1).relu(), 5, out=5 * WIDTH
    ),
    "stack": on_vectors(lambda a, b: torch.stack([a.relu(), b], 1).sum(1), 2),
    "weights by matmul": Case(
        lambda: Wired(
            lambda x, a, b, c, d, e: torch.einsum(
                "bi,oi->bo",
                torch.addmm(e.weight, torch.mm((x @ a.weight).relu(), b.weight).relu(), c.weight).relu(),
                d.weight,
            ),
            Table(12, WIDTH, std=0.3),
            *(Table(WIDTH, WIDTH, std=0.1) for _ in range(3)),
            Table(WIDTH),
        ),
        smooth(6, 12),
    ),
    "residual on the inputs": Case(
        lambda: Wired(lambda x, a, b: x + b(a(x).relu()), dense(), dense()), smooth(6, WIDTH)
    ),
    "embedding": Case(
        lambda: Wired(
            lambda ids, words, places: (words(ids) + places.weight).relu().mean(1),
            nn.Embedding(10, WIDTH, padding_idx=0),
            Table(6, WIDTH),
        ),
        IDS,
    ),
    "conv1d": on_grid(
        lambda x, conv: conv(x.relu()), lambda: nn.Conv1d(96, 96, 4, padding="same", dilation=2), size=(9,)
    ),
    "conv2d": on_grid(lambda x, conv: conv(x.relu()), lambda: nn.Conv2d(96, 96, (3, 2), 2, 1, groups=2)),
    "conv3d": on_grid(
        lambda x, conv: conv(x.relu()), lambda: nn.Conv3d(96, 96, 2, padding=1), size=(3, 2, 3)
    ),
    "standardised conv": on_grid(
        lambda x, conv: conv(x.relu()), lambda: standardised(nn.Conv2d(96, 96, 3, padding=1))
    ),
    "standardised linear": on_tokens(lambda x, layer: layer(x.relu()), lambda: standardised(dense())),
    "norm over positions": on_grid(lambda x: x / x.norm(dim=(2, 3), keepdim=True), degrees=2, factor=1.25),
    "softmax with no axis": on_grid(lambda x: 96 * F.softmax(x / 2), degrees=1, factor=1.15),
    "reflecting conv": on_grid(
        lambda x, conv: conv(x), lambda: nn.Conv2d(96, 96, 3, padding=1, padding_mode="reflect")
    ),
    "transposed conv1d": on_grid(
        lambda x, up: up(x), lambda: nn.ConvTranspose1d(96, 64, 3, 2, 1, 1), size=(7,)
    ),
    "transposed conv2d": on_grid(
        lambda x, up: up(x), lambda: nn.ConvTranspose2d(96, 96, 4, 2, 1), size=(3, 3)
    ),
    "transposed conv3d": on_grid(
        lambda x, up: up(x), lambda: nn.ConvTranspose3d(96, 96, 2, 2), size=(2, 2, 2)
    ),
    "flatten": Case(
        lambda: nn.Sequential(nn.Conv2d(3, 96, 3), nn.Flatten(), nn.BatchNorm1d(864), nn.ReLU(), dense(864)),
        smooth(16, 3, 5, 5),
        1,
        1.15,
    ),
    **{
        f"{kind}{axes}d": on_grid(
            lambda x, name=f"{kind}{axes}d", args=args: getattr(F, name)(x.relu(), *args),
            size=size,
            **tolerances,
        )
        for axes, size in ((1, (9,)), (2, (6, 6)), (3, (4, 3, 3)))
        for kind, args, tolerances in (
            ("avg_pool", (3, 2, 1), {}),
            ("adaptive_avg_pool", (2,), {}),
            ("max_pool", (3, 2, 1), {"degrees": 1 + axes, "factor": 1.4}),
            ("adaptive_max_pool", (2,), {"degrees": 1.5, "factor": 1.3}),
        )
    },
    **{
        f"{kind}{axes}d with indices": on_grid(
            lambda x, name=f"{kind}{axes}d": getattr(F, name)(x, 2, return_indices=True)[0],
            size=(4,) * axes,
            degrees=2.5,
            factor=1.3,
        )
        for axes in (1, 2, 3)
        for kind in ("max_pool", "adaptive_max_pool")
    },
    "max pool after a SiLU": on_grid(lambda x: F.max_pool2d(F.silu(x), 2), degrees=1.5, factor=1.4),
    "max over tokens": on_tokens(
        lambda x: torch.cat([x[:, :3].amax(1, True), x.relu().max(1, True).values], 2),
        degrees=1.5,
        factor=1.5,
    ),
    "nearest": on_grid(lambda x: F.interpolate(x, scale_factor=2), size=(3, 3)),
    "bilinear": on_grid(lambda x: F.interpolate(x, size=(5, 7), mode="bilinear"), size=(3, 3)),
    "less its local average": on_grid(lambda x: F.avg_pool2d(x, 3, 1, 1) - x),
    "zero padding": on_grid(lambda x: F.pad(x[:, :, ::2, ::2], (1, 0, -1, 2, 16, 32))),
    "channel dropout": on_grid(
        lambda x: F.dropout1d(F.dropout3d(F.dropout2d(x, 0.1)[..., None], 0.1).flatten(2), 0.1)
    ),
    "stochastic depth": on_grid(
        lambda x, conv: x + conv(x) * torch.tensor([0, 2.0, 2, 0]).view(4, 1, 1, 1),
        lambda: nn.Conv2d(96, 96, 1),
    ),
    "squeeze and excite": on_grid(
        lambda x, conv: x * conv(4 * x.mean((2, 3), keepdim=True)).sigmoid(), lambda: nn.Conv2d(96, 96, 1)
    ),
    "batch norm 2d": on_grid(lambda x, norm: norm(x), lambda: with_affine(nn.BatchNorm2d(96)), degrees=1),
    "batch norm in eval mode": on_grid(
        lambda x, norm: norm(x), lambda: with_affine(nn.BatchNorm2d(96, eps=1).eval())
    ),
    "group norm": on_grid(lambda x, norm: norm(x), lambda: with_affine(nn.GroupNorm(12, 96)), degrees=1),
    "instance norm": on_grid(
        lambda x, norm: norm(x)[:, :, :2],
        lambda: with_affine(nn.InstanceNorm2d(96, affine=True)),
        degrees=1.5,
        factor=1.25,
    ),
    "shuffles": on_grid(
        lambda x: F.pixel_unshuffle(F.channel_shuffle(F.pixel_shuffle(x, 2), 2), 2), size=(3, 3)
    ),
    "flips": on_grid(
        lambda x: (
            x.flip(2).roll(1, 3).rot90(1, (2, 3)).swapaxes(2, 3).movedim(1, 3).permute(0, 3, 1, 2)[:, :, 1:]
        )
    ),
    "slices": on_grid(
        lambda x: x.narrow(2, 1, 4).select(3, 2).unsqueeze(2).squeeze(2).split(3, 2)[0].tensor_split(2, 1)[1]
    ),
    "picks": on_grid(
        lambda x: (
            x.unbind(2)[1]
            .index_select(2, torch.tensor([0, 4, 5]))
            .gather(2, torch.tensor([2, 0]).expand(4, 96, 2))
        )
    ),
    "windows": on_grid(
        lambda x: x.unfold(2, 3, 3).split_with_sizes([32, 64], 1)[1].contiguous().view(4, 64, -1), size=(9,)
    ),
    "repeats": on_grid(lambda x: x.repeat(1, 1, 2).tile(1, 1, 1).repeat_interleave(2, 2), size=(3,)),
    "expansions": on_tokens(lambda x: x + x[:, :1].expand(-1, 6, -1).expand_as(x).broadcast_to(x.shape)),
    "stopped gradient": on_vectors(lambda a, b: a.relu() + b.relu().detach().data, 2),
    "transposes": on_vectors(lambda x: x.t().T.ravel().view_as(x).reshape_as(x).reshape(6, -1).relu()),
    "class token": on_tokens(
        lambda x, token: torch.cat([token.weight.expand(4, -1, -1), x], 1), lambda: Table(1, 1, WIDTH)
    ),
    "token mixing": on_tokens(
        lambda x, mix, back: x + back(mix(x.mT).relu()).mT,
        lambda: dense(6, 64),
        lambda: dense(64, 6),
        degrees=3,
        factor=1.5,
    ),
    "attention": attending(F.scaled_dot_product_attention),
    "sharp attention": attending(
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, scale=0.6), factor=1.6
    ),
    "causal attention": attending(
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, dropout_p=0.2)
    ),
    "masked attention": attending(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, PADDING)),
    "rotary attention": attending(lambda q, k, v: F.scaled_dot_product_attention(rotary(q), rotary(k), v)),
    "interleaved rotary attention": attending(
        lambda q, k, v: by_einsum(interleaved_rotary(q), interleaved_rotary(k), v)
    ),
    "capped attention": attending(lambda q, k, v: (2 * (q @ k.mT / 8).tanh()).softmax(-1) @ v),
    # A sum over only six positions has lighter tails than a Gaussian, so the gradient is overstated.
    "attention between channels": attending(between_channels, count=10, degrees=3, factor=1.8),
    "attention by hand": attending(by_hand),
    "attention by bmm": attending(by_bmm, count=6),
    "attention by einsum": attending(by_einsum),
    "encoder layer": on_tokens(
        lambda x, layer: layer(x),
        lambda: nn.TransformerEncoderLayer(WIDTH, 4, 256, batch_first=True),
        count=10,
        degrees=1.5,
        factor=1.3,
    ),
}
