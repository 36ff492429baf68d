"""The highway and residual blocks, each initialised as in its paper."""

import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from skipscope.errors import ModelError

Activation = str | Callable[[], nn.Module]
NormOption = Literal["batch", "group", "none"] | Callable[[int], nn.Module] | None
Shortcut = Literal["none", "identity", "highway"]

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "leaky_relu": nn.LeakyReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "elu": nn.ELU,
    "selu": nn.SELU,
    "softplus": nn.Softplus,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "identity": nn.Identity,
}


def make_activation(activation: Activation) -> nn.Module:
    if not isinstance(activation, str):
        return activation()
    if activation.lower() not in ACTIVATIONS:
        raise ModelError(f"Unknown activation {activation!r}. Choose one of {', '.join(ACTIVATIONS)}.")
    return ACTIVATIONS[activation.lower()]()


def make_norm(norm: NormOption, channels: int) -> nn.Module:
    match norm:
        case "batch":
            return nn.BatchNorm2d(channels)
        case "group":
            return nn.GroupNorm(math.gcd(channels, 8), channels)
        case "none" | None:
            return nn.Identity()
        case str():
            raise ModelError(f"Unknown norm {norm!r}. Choose batch, group or none, or pass a function.")
    return norm(channels)


def linear(in_features: int, out_features: int, *, variance: float, bias: float | None = None) -> nn.Linear:
    """Weights from N(0, variance / in_features), and a constant bias or none."""
    layer = nn.Linear(in_features, out_features, bias=bias is not None)
    nn.init.normal_(layer.weight, std=math.sqrt(variance / in_features))
    if bias is not None:
        nn.init.constant_(layer.bias, bias)
    return layer


def conv(
    in_channels: int, out_channels: int, kernel: int, stride: int = 1, *, norm: NormOption, bias: float = 0.0
) -> nn.Conv2d:
    """He's initialisation. Before a norm it counts the fan-out, as torchvision does, and has no bias."""
    bare = norm in (None, "none")
    layer = nn.Conv2d(in_channels, out_channels, kernel, stride, kernel // 2, bias=bare)
    nn.init.kaiming_normal_(layer.weight, mode="fan_in" if bare else "fan_out", nonlinearity="relu")
    if layer.bias is not None:
        nn.init.constant_(layer.bias, bias)
    return layer


def gate_bias_for(depth: int) -> float:
    """−1, −2 and −3 at depths 10, 20 and 30, as Srivastava et al. advise, and −ln(depth) further on.

    Gates then start about 1/depth open, so that a stack of any depth transforms its input as much.
    """
    return -max(1.0, min(depth / 10, math.log(depth)))


class HighwayBlock(nn.Module):
    """h′ = T·H + (1 − T)·h, with H = φ(Wh + b) and T = σ(W′h + b′), over the last axis.

    Srivastava, Greff and Schmidhuber (2015). A negative `gate_bias` b′ makes the block start by
    carrying its input; the deeper the stack, the lower it must be: about −ln(depth).
    """

    def __init__(self, width: int, *, gate_bias: float = -2.0, activation: Activation = "relu") -> None:
        super().__init__()
        self.transform = linear(width, width, variance=2, bias=0)
        self.act = make_activation(activation)
        self.gate = linear(width, width, variance=2, bias=gate_bias)
        self.sigmoid = nn.Sigmoid()

    def forward(self, x: Tensor) -> Tensor:
        transformed = self.act(self.transform(x))
        gate = self.sigmoid(self.gate(x))
        return gate * transformed + (1 - gate) * x


class ResidualBlock(nn.Module):
    """h′ = W₂ φ(W₁h) + h, or W₂ φ(BN(W₁h)) + h on inputs of shape (batch, width).

    Furusho and Ikeda (2019), equations 2, 3 and 5: no biases, and BN has no learned scale or shift.
    """

    def __init__(self, width: int, *, batch_norm: bool = False, activation: Activation = "relu") -> None:
        super().__init__()
        self.linear1 = linear(width, width, variance=2)
        self.norm = nn.BatchNorm1d(width, affine=False) if batch_norm else None
        self.act = make_activation(activation)
        self.linear2 = linear(width, width, variance=1)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.linear1(x)
        if self.norm is not None:
            hidden = self.norm(hidden)
        return self.linear2(self.act(hidden)) + x


class ZeroPadShortcut(nn.Module):
    """He et al.'s option A: subsample, and fill the new channels with zeros. It has no parameters."""

    def __init__(self, added_channels: int, stride: int) -> None:
        super().__init__()
        self.added_channels, self.stride = added_channels, stride

    def forward(self, x: Tensor) -> Tensor:
        return F.pad(x[:, :, :: self.stride, :: self.stride], (0, 0, 0, 0, 0, self.added_channels))


class ConvBlock(nn.Module):
    """Convolutions with a shortcut around them. Parameters are named as in torchvision's ResNet.

    Args:
        kernels: The size of each convolution: (3, 3) is the basic block, (1, 3, 1) the bottleneck,
            whose inner convolutions have a quarter of `out_channels`, and (3,) a single layer.
        stride_at: Which convolution takes the stride, from 0.
        shortcut: "identity" adds the input, "highway" mixes it in through a gate, "none" drops it.
        resize: Where the shape changes, the shortcut is a 1×1 convolution or is padded with zeros.
        norm: "batch", "group", "none", or a function from a number of channels to a module.
        preactivation: Put the norm and ReLU before each convolution, and nothing after the sum.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        kernels: tuple[int, ...] = (3, 3),
        stride: int = 1,
        stride_at: int = 0,
        shortcut: Shortcut = "identity",
        resize: Literal["project", "pad"] = "project",
        norm: NormOption = "batch",
        preactivation: bool = False,
        gate_bias: float = -2.0,
    ) -> None:
        super().__init__()
        if shortcut not in ("none", "identity", "highway"):
            raise ModelError(f"Unknown shortcut {shortcut!r}. Choose none, identity or highway.")
        self.length, self.shortcut, self.preactivation = len(kernels), shortcut, preactivation

        inner = max(1, out_channels // 4) if len(kernels) == 3 else out_channels
        channels = [in_channels, *[inner] * (len(kernels) - 1), out_channels]
        for i, kernel in enumerate(kernels):
            step = stride if i == stride_at else 1
            self.add_module(f"conv{i + 1}", conv(channels[i], channels[i + 1], kernel, step, norm=norm))
            self.add_module(f"bn{i + 1}", make_norm(norm, channels[i if preactivation else i + 1]))
        self.relu = nn.ReLU(inplace=not preactivation)

        self.downsample: nn.Module | None = None
        if shortcut != "none" and (stride != 1 or in_channels != out_channels):
            if resize == "pad":
                self.downsample = ZeroPadShortcut(out_channels - in_channels, stride)
            else:
                self.downsample = nn.Sequential(conv(in_channels, out_channels, 1, stride, norm=norm))
                if not preactivation:
                    self.downsample.append(make_norm(norm, out_channels))
        if shortcut == "highway":
            self.gate = conv(in_channels, out_channels, 3, stride, norm=None, bias=gate_bias)

    def forward(self, x: Tensor) -> Tensor:
        branch = x
        for i in range(1, self.length + 1):
            convolve, normalise = getattr(self, f"conv{i}"), getattr(self, f"bn{i}")
            if self.preactivation:
                branch = self.relu(normalise(branch))
                if i == 1 and self.downsample is not None:
                    x = branch  # a resizing shortcut shares the first activation
                branch = convolve(branch)
            else:
                branch = normalise(convolve(branch))
                if i < self.length or self.shortcut != "identity":
                    branch = self.relu(branch)
        if self.shortcut == "none":
            return branch

        carried = x if self.downsample is None else self.downsample(x)
        if self.shortcut == "highway":
            gate = torch.sigmoid(self.gate(x))
            return gate * branch + (1 - gate) * carried
        return branch + carried if self.preactivation else self.relu(branch + carried)


def sequence(**modules: nn.Module | None) -> nn.Sequential:
    """The modules that are not None, in order, under their names."""
    return nn.Sequential(
        OrderedDict((name, module) for name, module in modules.items() if module is not None)
    )
