"""The four dense families. Each is flatten, `blocks.0` to `blocks.N-1`, and a linear `head`."""

import math

import torch
from pydantic import FiniteFloat, NonNegativeFloat, PositiveInt
from torch import nn

from skipscope.errors import ModelError
from skipscope.models.blocks import (
    Activation,
    HighwayBlock,
    ResidualBlock,
    gate_bias_for,
    linear,
    make_activation,
    sequence,
)
from skipscope.models.registry import register

MAX_WEIGHTS = 4 * 10**9


@register(r"mlp-(\d+)", listed=["mlp-100"], shape=(784,), summary="Plain dense layers, at any depth")
def mlp(
    depth: int,
    *,
    in_features: PositiveInt = 784,
    width: PositiveInt = 128,
    num_classes: PositiveInt | None = 10,
    activation: Activation = "relu",
    weight_var: NonNegativeFloat = 2.0,
    bias_var: NonNegativeFloat = 0.0,
) -> nn.Module:
    """h′ = φ(Wh), with W from N(0, 2/D): Furusho and Ikeda (2019), equations 1 and 4."""
    _check_size(depth, in_features, width)
    blocks = nn.Sequential()
    for fan_in in [in_features] + [width] * (depth - 1):
        layer = linear(fan_in, width, variance=weight_var, bias=0 if bias_var else None)
        if bias_var:
            nn.init.normal_(layer.bias, std=math.sqrt(bias_var))
        blocks.append(sequence(linear=layer, act=make_activation(activation)))
    return sequence(flatten=nn.Flatten(), blocks=blocks, head=_head(width, num_classes))


@register(r"highway-(\d+)", listed=["highway-100"], shape=(784,), summary="Gated dense layers, at any depth")
def highway(
    depth: int,
    *,
    in_features: PositiveInt = 784,
    width: PositiveInt = 128,
    num_classes: PositiveInt | None = 10,
    activation: Activation = "relu",
    gate_bias: FiniteFloat | None = None,
) -> nn.Module:
    """One plain layer to set the width, then highway layers: Srivastava et al. (2015)."""
    _check_size(2 * depth, in_features, width)
    bias = gate_bias_for(depth) if gate_bias is None else gate_bias
    blocks = nn.Sequential(
        sequence(linear=linear(in_features, width, variance=2, bias=0), act=make_activation(activation)),
        *(HighwayBlock(width, gate_bias=bias, activation=activation) for _ in range(depth - 1)),
    )
    return sequence(flatten=nn.Flatten(), blocks=blocks, head=_head(width, num_classes, bias=0))


@register(
    r"residual(-bn)-(\d+)",
    listed=["residual-bn-100"],
    shape=(784,),
    summary="Residual dense blocks with BatchNorm, at any depth",
)
@register(
    r"residual()-(\d+)", listed=["residual-100"], shape=(784,), summary="Residual dense blocks, at any depth"
)
def residual(
    bn: str,
    depth: int,
    *,
    in_features: PositiveInt = 784,
    width: PositiveInt = 128,
    num_classes: PositiveInt | None = 10,
    activation: Activation = "relu",
) -> nn.Module:
    """Furusho and Ikeda's blocks. Where the widths differ, a linear `stem` keeps scale and angles."""
    _check_size(2 * depth, in_features, width)
    stem = linear(in_features, width, variance=1) if in_features != width else None
    blocks = nn.Sequential(
        *(ResidualBlock(width, batch_norm=bool(bn), activation=activation) for _ in range(depth))
    )
    return sequence(flatten=nn.Flatten(), stem=stem, blocks=blocks, head=_head(width, num_classes))


def _head(width: int, num_classes: int | None, bias: float | None = None) -> nn.Linear | None:
    return None if num_classes is None else linear(width, num_classes, variance=1, bias=bias)


def _check_size(layers: int, in_features: int, width: int) -> None:
    weights = width * (in_features + layers * width)
    if weights > MAX_WEIGHTS and _weights_take_memory():
        raise ModelError(
            f"This network would have {weights:,} weights, and the limit is {MAX_WEIGHTS:,}. "
            "Choose a smaller width or depth, or use skipscope predict --no-weights."
        )


def _weights_take_memory() -> bool:
    """False on the meta device, and while a model is built with placeholders for its large tensors."""
    matrix = torch.empty(1024, 1024)
    return type(matrix) is torch.Tensor and not matrix.is_meta
