"""What a model takes and where its head is, learned from its layers' shapes and from one forward pass."""

import math
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from skipscope._utils._torch import eagerly
from skipscope._utils.global_state import fork_rng, on_callers_device, synchronized
from skipscope.capture import preserved
from skipscope.capture.outputs import tensors_in
from skipscope.capture.state.snapshot import Snapshot
from skipscope.errors import ModelError, error_text

Shape = tuple[int, ...]

HEADS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
LAYERS = (*HEADS, nn.Embedding, nn.RNNBase, nn.MultiheadAttention)
IMAGE_SIDES = (32, 28, 64, 224, 8, 96, 128, 256, 299, 384)
SEQUENCE = 16
DETECTOR_TRANSFORM = "torchvision.models.detection.transform"


@dataclass(frozen=True, slots=True, kw_only=True)
class InferredShapes:
    """What a forward pass showed of a model. If none ran, it holds what the layers suggest."""

    shape: Shape | None = None
    """The shape of one input."""
    vocabulary: int | None = None
    """The number of token ids, if the inputs are ids."""
    head: str | None = None
    """The path of the classifier head: the last linear or convolutional layer."""
    outputs: int | None = None
    """The number of scores for each input. None if the output is not one vector of them."""
    first_shape: Shape | None = None
    """The shape, for one input, of the first tensor that the model returned."""
    ran: bool = False
    notes: tuple[str, ...] = ()


def infer_shapes(model: nn.Module, preferred: Iterable[Shape] = ()) -> InferredShapes:
    """Find an input that runs: one of the preferred shapes, else one that the layers suggest."""
    shapes = list(dict.fromkeys([*preferred, *_suggested_shapes(model)]))
    first = next((module for module in model.modules() if isinstance(module, LAYERS)), None)
    head = None if is_detector(model) else last_head(model)
    guess = InferredShapes(
        shape=next(iter(shapes), None),
        vocabulary=first.num_embeddings if isinstance(first, nn.Embedding) else None,
        head=head,
        outputs=None if head is None else _width(model.get_submodule(head)),
    )
    if is_detector(model) or is_lazy(model):  # a forward pass would fix the sizes of lazy modules
        return guess
    embeds, failures = any(isinstance(module, nn.Embedding) for module in model.modules()), []
    for shape in shapes:
        for tokens in (True, False) if embeds and len(shape) == 1 else (False,):
            match _try_input(model, shape, tokens):
                case InferredShapes() as inferred:
                    return inferred
                case str() as failure:
                    failures.append(f"No guessed input ran. The first, of shape {shape}, raised {failure}.")
    return replace(guess, notes=tuple(failures[:1]))


def _try_input(model: nn.Module, shape: Shape, tokens: bool) -> InferredShapes | str | None:
    """Run two inputs. Returns the model's exception as text, or None if it ran but misread them."""
    like = next((p for p in model.parameters() if p.is_floating_point()), torch.empty(0))
    inputs = like.new_ones((2, *shape), dtype=torch.long if tokens else None)
    paths: dict[nn.Module, str] = {m: path for path, m in model.named_modules() if isinstance(m, LAYERS)}
    heads, vocabularies, size = [], [], len(list(model.parameters()))

    def observe(module: nn.Module, args: tuple[Any, ...]) -> None:
        if isinstance(module, HEADS):
            heads.append(paths[module])
        elif isinstance(module, nn.Embedding) and args:
            if args[0].is_floating_point():  # not every torch refuses this on the meta device
                raise TypeError("an embedding takes integers")
            if tokens and (args[0] == 1).all():
                vocabularies.append(module.num_embeddings)

    on_meta = any(p.is_meta for p in model.parameters())  # then there are no numbers to restore
    with Snapshot([model]) if on_meta else preserved(model), fork_rng(0), ExitStack() as hooks:
        for module in paths:
            hooks.enter_context(module.register_forward_pre_hook(observe))
        try:
            result = _forward(model, inputs)
        except Exception as error:  # the model is the user's code, and may raise anything
            return error_text(error)
        created_layers = len(list(model.parameters())) > size
    output = find_output(result)
    if tokens and not vocabularies:
        return None
    if not tokens and output is not None and output.ndim and 2 not in output.shape[: max(1, output.ndim - 1)]:
        return None  # a reshape turned the wrong input into another number of examples
    if created_layers:  # they must exist before weights are loaded or an optimiser is built
        with fork_rng(0):
            _forward(model, inputs)
    return InferredShapes(
        shape=shape,
        vocabulary=min(vocabularies, default=None),
        head=heads[-1] if heads else None,
        outputs=output.shape[1] if output is not None and output.ndim == 2 else None,
        first_shape=next((tuple(tensor.shape[1:]) for _, tensor in tensors_in(result)), None),
        ran=True,
    )


@synchronized
def _forward(model: nn.Module, inputs: Tensor) -> Any:
    """A forward pass in eval mode, after which each module is in its own mode again."""
    with ExitStack() as modes, eagerly(), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        for module in model.modules():
            modes.callback(setattr, module, "training", module.training)
        with on_callers_device(inputs.device):
            return model.eval()(inputs)


def find_output(result: object) -> Tensor | None:
    """The scores in what a model returns: the logits by name, else the first, least nested, tensor."""

    def rank(named: tuple[str, Tensor]) -> tuple[bool, bool, int]:
        path, tensor = named
        return not tensor.ndim, not re.search(r"\blogits\b", path), path.count("[") + path.count(".")

    return next((tensor for _, tensor in sorted(tensors_in(result), key=rank)), None)


def is_detector(model: nn.Module) -> bool:
    """Whether the model is built on torchvision's detectors, which resize any image and give no scores."""
    return any(type(part).__module__ == DETECTOR_TRANSFORM for part in model.modules())


def is_lazy(model: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()]))


def materialise(model: nn.Module, shape: Shape) -> nn.Module:
    """Give lazy modules their weights, from the global generator."""
    if is_lazy(model):
        _forward(model, torch.zeros(2, *shape))
    return model


def input_shapes_for(shape: Shape | None) -> list[Shape]:
    """How a model may take an example: as it is, flat, or with a grey image's rows as a sequence."""
    if not shape:
        return []
    rows = [tuple(shape[1:])] if len(shape) == 3 and shape[0] == 1 else []
    return [tuple(shape), (math.prod(shape),), *rows]


def _suggested_shapes(model: nn.Module) -> Iterator[Shape]:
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
                sides = (first, *IMAGE_SIDES) if channels <= 4 else (32, 8)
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


def last_head(model: nn.Module) -> str | None:
    """The path of the last linear or convolutional layer to be defined."""
    return next((path for path, m in reversed(list(model.named_modules())) if isinstance(m, HEADS)), None)


def replace_head(
    model: nn.Module, num_classes: int, *, input_shape: Shape | None = None, seed: int = 0
) -> str:
    """Give the layer that makes the scores `num_classes` fresh outputs, in place, and return its path."""
    if num_classes < 1:
        raise ModelError(f"A head needs at least one class, not {num_classes}.")
    path = replaceable_head(model, infer_shapes(model, [input_shape] if input_shape else []))
    with fork_rng(seed):
        resize_head(model, path, num_classes)
    return path


def replaceable_head(model: nn.Module, inferred: InferredShapes) -> str:
    """The path of the head, if a new size for it would give the model that number of outputs."""
    path = inferred.head if inferred.ran else last_head(model)
    if path is None or (inferred.ran and inferred.outputs != _width(model.get_submodule(path))):
        raise ModelError(
            "The model does not end in a linear or convolutional layer that gives one score per class. "
            "Give it a head with an output for each class, in a factory of your own."
        )
    if any(
        weight is model.get_submodule(path).weight and name != f"{path}.weight".lstrip(".")
        for name, weight in model.named_parameters(remove_duplicate=False)
    ):
        raise ModelError(f"The head, {path}, shares its weights with another layer. Untie them first.")
    return path


def resize_head(model: nn.Module, path: str, outputs: int) -> nn.Module:
    """The layer keeps its class, hooks, device and type. Its weights get PyTorch's default initialisation."""
    head: Any = model.get_submodule(path)
    setattr(head, "out_features" if isinstance(head, nn.Linear) else "out_channels", outputs)
    weight = nn.init.kaiming_uniform_(torch.empty(outputs, *head.weight.shape[1:]), a=math.sqrt(5))
    head.weight = nn.Parameter(weight.to(head.weight))
    if head.bias is not None:
        head.bias = nn.Parameter(head.bias.new_zeros(outputs))
    return model


def _width(layer: Any) -> int:
    return layer.out_features if isinstance(layer, nn.Linear) else layer.out_channels
