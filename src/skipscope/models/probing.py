"""What a model takes and where its head is, learned from its layers' shapes and from trial passes."""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from skipscope._torch import is_compiled
from skipscope.errors import ModelError
from skipscope.global_state import fork_rng

Shape = tuple[int, ...]

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
LAYERS = (nn.Linear, *CONVOLUTIONS, nn.Embedding, nn.RNNBase, nn.MultiheadAttention)
SIDES = (32, 28, 64, 224, 8, 96, 128, 256, 299, 384)
SEQUENCE = 16
DETECTOR_TRANSFORM = "torchvision.models.detection.transform"


@dataclass(frozen=True, slots=True)
class Trial:
    """A pass that ran."""

    shape: Shape
    vocabulary: int | None
    """The number of token ids, if the inputs are ids."""
    layers: tuple[str, ...]
    """The paths of the layers with weights, in the order they ran."""
    output_shape: Shape


def is_detector(model: nn.Module) -> bool:
    """Whether the model is built on torchvision's detectors, which resize any image and give no scores."""
    return any(type(part).__module__ == DETECTOR_TRANSFORM for part in model.modules())


def attempt(model: nn.Module, shape: Shape, *, tokens: bool = False) -> Trial | None:
    """Run two inputs in eval mode, or give None if that fails. The model's state stays as it was."""
    if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        return None  # a pass would fix their sizes
    like = next((p for p in model.parameters() if p.is_floating_point()), torch.empty(0))
    ran: list[str] = []
    vocabularies: list[int] = []
    paths: dict[nn.Module, str] = {m: path for path, m in model.named_modules() if isinstance(m, LAYERS)}

    def note(module: nn.Module, args: tuple[Any, ...]) -> None:
        ran.append(paths[module])
        if not (isinstance(module, nn.Embedding) and args):
            return
        if args[0].is_floating_point():  # which not every torch refuses on the meta device
            raise TypeError
        if tokens and (args[0] == 1).all():
            vocabularies.append(module.num_embeddings)

    with ExitStack() as stack, fork_rng(0), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        for buffer in model.buffers():
            stack.callback(buffer.data.copy_, buffer.clone())
        for module in paths:
            stack.enter_context(module.register_forward_pre_hook(note))
        try:
            inputs = like.new_ones((2, *shape), dtype=torch.long if tokens else None)
            with torch.compiler.set_stance("force_eager") if _is_compiled(model) else ExitStack():
                output = _first_tensor(model.eval()(inputs))
        except Exception:  # any failure means that this is not the model's input
            return None
    if tokens and not vocabularies:
        return None
    if not tokens and output is not None and output.ndim and 2 not in output.shape[: max(1, output.ndim - 1)]:
        return None  # a reshape turned the wrong input into another number of examples
    return Trial(
        shape, min(vocabularies, default=None), tuple(ran), () if output is None else output.shape[1:]
    )


def discover(model: nn.Module, preferred: Iterable[Shape] = ()) -> Trial | None:
    """The first input that runs: one of the preferred shapes, else one that the layers suggest."""
    if is_detector(model):
        return None
    embeds = any(isinstance(module, nn.Embedding) for module in model.modules())
    for shape in dict.fromkeys([*preferred, *suggested_shapes(model)]):
        for tokens in (True, False) if embeds and len(shape) == 1 else (False,):
            if trial := attempt(model, shape, tokens=tokens):
                return trial
    return None


def layouts_of(shape: Shape) -> list[Shape]:
    """How a model may take an example: as it is, flat, or with a grey image's rows as a sequence."""
    rows = [tuple(shape[1:])] if len(shape) == 3 and shape[0] == 1 else []
    return [tuple(shape), (math.prod(shape),), *rows]


def suggested_shapes(model: nn.Module) -> Iterator[Shape]:
    """Likely inputs, likeliest first. Layers mostly run in the order of their definition, but need not."""
    layers = [module for module in model.modules() if isinstance(module, LAYERS)]
    sequential = any(isinstance(layer, nn.RNNBase | nn.MultiheadAttention) for layer in layers)
    images = [layer for layer in layers if isinstance(layer, nn.Conv2d) and layer.in_channels in (1, 3)]
    for layer in [*layers[:1], *images[:1], *layers[1:8], *layers[-2:]]:
        match layer:
            case nn.Embedding():
                yield from [(SEQUENCE,), (4,), (1,)]
            case nn.Conv2d(in_channels=channels) if channels:
                first = 224 if layer.stride[0] > 1 and channels == 3 else 28 if channels == 1 else 32
                sides = (first, *SIDES) if channels <= 4 else (32, 8)
                yield from ((channels, side, side) for side in sides)
            case nn.Conv1d(in_channels=channels) if channels:
                yield from [(channels, 128), (128, channels), (channels, 4096), (4096,)]
            case nn.Conv3d(in_channels=channels) if channels:
                yield channels, 16, 32, 32
            case (
                nn.Linear(in_features=size)
                | nn.RNNBase(input_size=size)
                | nn.MultiheadAttention(embed_dim=size)
            ):
                if size:
                    yield from [(SEQUENCE, size), (size,)] if sequential else [(size,)]
    if layers:
        yield from [(1, 28, 28), (3, 32, 32)]


def suggested_vocabulary(model: nn.Module) -> int | None:
    """For a model that cannot be tried, such as one on the meta device: its first layer's token ids."""
    first = next((module for module in model.modules() if isinstance(module, LAYERS)), None)
    return first.num_embeddings if isinstance(first, nn.Embedding) else None


def find_head(model: nn.Module, trial: Trial | None) -> str | None:
    """The path of the last linear or convolutional layer to run, or without a trial, to be defined."""
    modules = dict(model.named_modules())
    order = trial.layers if trial else modules
    return next(
        (path for path in reversed(order) if isinstance(modules[path], (nn.Linear, *CONVOLUTIONS))), None
    )


def count_outputs(model: nn.Module, input_shape: Shape | None = None) -> int | None:
    """How many scores the model gives an input; None if its result is not one vector of them."""
    if trial := discover(model, [input_shape] if input_shape else []):
        return math.prod(trial.output_shape) if len(trial.output_shape) <= 1 and trial.output_shape else None
    head = find_head(model, None)
    return None if head is None or is_detector(model) else _outputs(model.get_submodule(head))


def replace_head(
    model: nn.Module, num_classes: int, *, input_shape: Shape | None = None, seed: int = 0
) -> str:
    """Give the layer that makes the scores `num_classes` fresh outputs, in place, and return its path."""
    if num_classes < 1:
        raise ModelError(f"A head needs at least one class, not {num_classes}.")
    trial = discover(model, [input_shape] if input_shape else [])
    path = find_head(model, trial)
    if path is None or (trial and trial.output_shape != (_outputs(model.get_submodule(path)),)):
        raise ModelError(
            "The model does not end in a linear or convolutional layer that gives one score per class. "
            f"Give it a head with {num_classes} outputs in a factory of your own."
        )
    head = model.get_submodule(path)
    if any(
        weight is head.weight and name != f"{path}.weight".lstrip(".")
        for name, weight in model.named_parameters(remove_duplicate=False)
    ):
        raise ModelError(f"The head, {path}, shares its weights with another layer. Untie them first.")
    with fork_rng(seed):
        resize_head(head, num_classes)
    return path


def resize_head(head: Any, outputs: int) -> None:
    """The layer keeps its class, hooks, device and type. Its weights are drawn as torch draws them."""
    setattr(head, "out_features" if isinstance(head, nn.Linear) else "out_channels", outputs)
    weight = nn.init.kaiming_uniform_(torch.empty(outputs, *head.weight.shape[1:]), a=math.sqrt(5))
    head.weight = nn.Parameter(weight.to(head.weight))
    if head.bias is not None:
        head.bias = nn.Parameter(head.bias.new_zeros(outputs))


def _outputs(layer: Any) -> int:
    return layer.out_features if isinstance(layer, nn.Linear) else layer.out_channels


def _is_compiled(model: nn.Module) -> bool:
    return any(is_compiled(module) for module in model.modules())


def _first_tensor(result: object) -> Tensor | None:
    if isinstance(result, Mapping):
        result = list(result.values())
    if isinstance(result, list | tuple):
        return next((found for item in result if (found := _first_tensor(item)) is not None), None)
    return result if isinstance(result, Tensor) else None
