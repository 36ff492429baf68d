"""The convolutional families, all made of ConvBlock."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

from pydantic import FiniteFloat, PositiveInt
from torch import Tensor, nn

from skipscope.errors import ModelError, import_library
from skipscope.models.blocks import (
    ConvBlock,
    NormOption,
    Shortcut,
    conv,
    gate_bias_for,
    make_norm,
    sequence,
)
from skipscope.models.registry import register

BASIC, BOTTLENECK = (3, 3), (1, 3, 1)
IMAGENET_STAGES = {
    18: (BASIC, (2, 2, 2, 2)),
    34: (BASIC, (3, 4, 6, 3)),
    50: (BOTTLENECK, (3, 4, 6, 3)),
    101: (BOTTLENECK, (3, 4, 23, 3)),
    152: (BOTTLENECK, (3, 8, 36, 3)),
}
PHOTO, CIFAR, MNIST = (3, 224, 224), (3, 32, 32), (1, 28, 28)


class ResNet(nn.Module):
    """A stem, stages that each halve the resolution, and a head, under torchvision's names."""

    def __init__(
        self,
        counts: Sequence[int],
        channels: Sequence[int],
        *,
        in_channels: int,
        stem_channels: int,
        small_images: bool,
        num_classes: int,
        norm: NormOption,
        preactivation: bool = False,
        **block: Any,
    ) -> None:
        super().__init__()
        self.conv1 = conv(in_channels, stem_channels, *((3, 1) if small_images else (7, 2)), norm=norm)
        if not preactivation:
            self.bn1 = make_norm(norm, stem_channels)
            self.relu = nn.ReLU(inplace=True)
        if not small_images:
            self.maxpool = nn.MaxPool2d(3, stride=2, padding=1)

        make_block: Callable[..., nn.Module] = partial(
            ConvBlock, norm=norm, preactivation=preactivation, **block
        )
        previous = stem_channels
        for stage, (count, width) in enumerate(zip(counts, channels, strict=True), start=1):
            first = make_block(previous, width, stride=1 if stage == 1 else 2)
            rest = (make_block(width, width) for _ in range(count - 1))
            self.add_module(f"layer{stage}", nn.Sequential(first, *rest))
            previous = width

        if preactivation:
            self.norm = make_norm(norm, previous)
            self.relu = nn.ReLU(inplace=True)
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(previous, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        for name, module in self.named_children():
            x = module(x.flatten(1) if name == "fc" else x)
        return x


@register(
    r"(plain)(18|34|50|101|152)",
    listed=["plain18", "plain34"],
    shape=PHOTO,
    summary="The ImageNet ResNet without its shortcuts",
)
@register(
    r"(resnet)(18|34|50|101|152)",
    listed=[f"resnet{depth}" for depth in IMAGENET_STAGES],
    shape=PHOTO,
    summary="ImageNet ResNet; loads torchvision's and timm's weights",
)
def imagenet_resnet(
    kind: str,
    depth: int,
    *,
    num_classes: PositiveInt = 1000,
    in_channels: PositiveInt = 3,
    norm: NormOption = "batch",
    shortcut: Shortcut | None = None,
    gate_bias: FiniteFloat | None = None,
    stride_on: Literal["3x3", "1x1"] = "3x3",
) -> nn.Module:
    """He et al. (2015). Their bottleneck strides on its first 1×1; "v1.5" and torchvision on the 3×3."""
    kernels, counts = IMAGENET_STAGES[depth]
    bottleneck = kernels == BOTTLENECK
    return ResNet(
        counts,
        [width * (4 if bottleneck else 1) for width in (64, 128, 256, 512)],
        in_channels=in_channels,
        stem_channels=64,
        small_images=False,
        num_classes=num_classes,
        norm=norm,
        kernels=kernels,
        stride_at=1 if bottleneck and stride_on == "3x3" else 0,
        shortcut=shortcut or ("none" if kind == "plain" else "identity"),
        gate_bias=gate_bias_for(depth) if gate_bias is None else gate_bias,
    )


@register(
    r"(preact-resnet)(\d+)",
    listed=["preact-resnet110", "preact-resnet164", "preact-resnet1001"],
    shape=CIFAR,
    summary="Pre-activation CIFAR ResNet; bottlenecks from depth 164",
)
@register(
    r"cifar-(plain)(\d+)",
    listed=["cifar-plain20", "cifar-plain56"],
    shape=CIFAR,
    summary="The CIFAR ResNet without its shortcuts",
)
@register(
    r"cifar-(resnet)(\d+)",
    listed=[f"cifar-resnet{depth}" for depth in (20, 32, 44, 56, 110, 1202)],
    shape=CIFAR,
    summary="CIFAR ResNet with zero-padded shortcuts, at any depth 6n+2",
)
def cifar_resnet(
    kind: str,
    depth: int,
    *,
    num_classes: PositiveInt = 10,
    in_channels: PositiveInt = 3,
    width: PositiveInt = 16,
    norm: NormOption = "batch",
    shortcut: Shortcut | None = None,
    gate_bias: FiniteFloat | None = None,
) -> nn.Module:
    """He et al. (2015), section 4.2, and its pre-activation form (He et al. 2016)."""
    preactivation = kind == "preact-resnet"
    bottleneck = preactivation and depth >= 164
    step = 9 if bottleneck else 6
    count, spare = divmod(depth - 2, step)
    if spare or count < 1:
        nearest = max(1, round((depth - 2) / step)) * step + 2
        raise ModelError(f"This family's depth is {step}n + 2, and {depth} is not. Try {nearest}.")
    return ResNet(
        [count] * 3,
        [width * factor * (4 if bottleneck else 1) for factor in (1, 2, 4)],
        in_channels=in_channels,
        stem_channels=width,
        small_images=True,
        num_classes=num_classes,
        norm=norm,
        preactivation=preactivation,
        kernels=BOTTLENECK if bottleneck else BASIC,
        resize="project" if bottleneck else "pad",
        shortcut=shortcut or ("none" if kind == "plain" else "identity"),
        gate_bias=gate_bias_for(depth) if gate_bias is None else gate_bias,
    )


@register(
    r"(mnist)-highway(\d+)",
    listed=["mnist-highway10"],
    shape=MNIST,
    summary="Convolutional highway network for MNIST",
)
@register(
    r"(cifar)-highway(\d+)",
    listed=["cifar-highway19"],
    shape=CIFAR,
    summary="Convolutional highway network for CIFAR",
)
def conv_highway(
    kind: str,
    depth: int,
    *,
    num_classes: PositiveInt = 10,
    in_channels: PositiveInt | None = None,
    width: PositiveInt | None = None,
    norm: NormOption = "none",
    shortcut: Shortcut = "highway",
    gate_bias: FiniteFloat | None = None,
) -> nn.Module:
    """Three max-pooled stages of 3×3 layers, sized after Srivastava et al. (2015).

    A layer that changes the number of channels is plain, as in the paper. The head counts as a layer.
    """
    if depth < 4:
        raise ModelError(
            "A convolutional highway network has three stages and a head: choose depth 4 or more."
        )
    if kind == "mnist":
        previous, channels, grid = in_channels or 1, [width or 16] * 3, 3
    else:
        previous, channels, grid = in_channels or 3, [(width or 32) * n // 2 for n in (2, 5, 8)], 1
    bias = gate_bias_for(depth) if gate_bias is None else gate_bias

    modules: dict[str, nn.Module] = {}
    for stage, current in enumerate(channels, start=1):
        layers = nn.Sequential()
        for _ in range((depth - 2 + stage) // 3):
            skip = shortcut if previous == current else "none"
            layers.append(
                ConvBlock(previous, current, kernels=(3,), shortcut=skip, norm=norm, gate_bias=bias)
            )
            previous = current
        modules |= {f"layer{stage}": layers, f"pool{stage}": nn.MaxPool2d(2)}
    head = nn.Linear(previous * grid**2, num_classes)
    return sequence(**modules, avgpool=nn.AdaptiveAvgPool2d(grid), flatten=nn.Flatten(), fc=head)


@register(r"(vgg)(11|13|16|19)", listed=["vgg19"], shape=PHOTO, summary="From torchvision")
@register(r"(alexnet)()", listed=["alexnet"], shape=PHOTO, summary="From torchvision")
def classic(
    name: str, depth: str, *, num_classes: PositiveInt = 1000, in_channels: PositiveInt = 3
) -> nn.Module:
    """The networks that came before shortcuts."""
    model = import_library("torchvision").models.get_model(name + depth, num_classes=num_classes)
    if in_channels != 3:
        old = model.features[0]
        model.features[0] = nn.Conv2d(in_channels, old.out_channels, old.kernel_size, old.stride, old.padding)
    return model
