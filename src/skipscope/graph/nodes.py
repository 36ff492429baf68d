"""The record of a pass: which operations ran, on what, and in which order."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from types import UnionType
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import torch
    from torch import Tensor


LOSS = "the loss"
"""The `module` of the operations in a user's loss function."""
_PLAIN = frozenset({int, float, bool, str, type(None)})


class Line(NamedTuple):
    file: str
    number: int
    source: Sequence[str]
    """All lines of the file when this was noted. It may be edited before a long run has a finding."""


class Origin(NamedTuple):
    """A model that has made some data."""

    weights: frozenset[int]
    """Their ids."""
    shapes: tuple[tuple[int, ...], ...]
    """Those of its weight matrices."""


@dataclass(frozen=True, slots=True)
class BatchAxis:
    """Index `i` along `axis` belongs to input `i // step % count`."""

    axis: int
    count: int
    step: int = 1

    def resized(self, shape: tuple[int, ...], count: int) -> tuple[int, ...]:
        """A tensor's shape for another number of inputs."""
        return (*shape[: self.axis], shape[self.axis] // self.count * count, *shape[self.axis + 1 :])

    def split(self, tensor: Tensor) -> Tensor:
        """The tensor as (inputs, ...). What else was merged into the batch axis comes second."""
        tensor = tensor.movedim(self.axis, 0)
        if len(tensor) <= self.count:
            return tensor
        return tensor.unflatten(0, (-1, self.count, self.step)).movedim(1, 0).flatten(1, 2)


@dataclass(eq=False, slots=True)
class Value:
    """A tensor between two writes to it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    node: Node | None = field(default=None, repr=False)
    """What made it. None for the model's inputs, parameters and other constants."""
    users: list[Node] = field(default_factory=list, repr=False)
    varies: bool = False
    """It depends on the inputs."""
    weighted: bool = False
    """It depends on the inputs and on a parameter."""
    signal: bool = False
    """It is a floating-point feature of the inputs: not a constant, an id or a mask."""
    batch: BatchAxis | None = None
    tensor: Tensor | None = field(default=None, repr=False)
    """Its numbers, unless it is `weighted` and was not asked for. For a parameter, the parameter itself."""
    parameter: str | None = None
    parameters: frozenset[str] = frozenset()
    """The parameters from which a constant derives."""
    requires_grad: bool = False
    """Autograd followed it when it was made."""
    is_query: bool = False
    """PyTorch's own attention was given it, and takes its first axis for the sequence."""
    position: int = 0
    """For data in a passive record: tells the order in which they were first seen."""
    origins: frozenset[Origin] = frozenset()
    """For such data: the models from whose outputs they were computed, outside the record."""

    @property
    def is_learned(self) -> bool:
        """Whether it depends on a parameter."""
        return self.weighted or bool(self.parameters)


@dataclass(eq=False, slots=True)
class ModuleCall:
    """One run of a module's forward."""

    path: str
    block: str = ""
    parent: ModuleCall | None = field(default=None, repr=False)
    leaf: bool = True
    """No module inside it has returned a signal."""
    returned: list[Value] = field(default_factory=list, repr=False)


@dataclass(eq=False, slots=True)
class Node:
    """One operation. In `args` and `kwargs`, a Value stands for each tensor."""

    op: str
    func: Callable[..., Any] = field(repr=False)
    args: tuple[Any, ...] = field(repr=False)
    kwargs: dict[str, Any] = field(repr=False)
    inputs: list[Value] = field(repr=False)
    """The values whose numbers it reads."""
    outputs: list[Value] = field(default_factory=list, repr=False)
    overwrites: Value | None = field(default=None, repr=False)
    """The operand that it writes to in place."""
    key: Hashable = field(default=None, repr=False)
    """Set as the node is recorded, and the same in every pass that takes the same path."""
    module: str = ""
    """The path of the innermost module that was running."""
    call: ModuleCall | None = field(default=None, repr=False)
    block: str = ""
    ends_leaf: bool = False
    """Its output is what a leaf module returned."""
    name: str | None = None
    """The name of its row, if it has one. The row describes the first output."""
    trunk: bool = False
    opaque: bool = False
    """It is an inner step of a custom autograd function, and so has no gradient of its own."""
    grad_enabled: bool = True
    """False under `torch.no_grad`."""
    line: Line | None = field(default=None, repr=False)
    """The innermost line of the user's own code that was running."""
    order: int = 0
    """In a passive record, which may span several passes: its place among all the operations."""

    def arg(self, position: int, keyword: str, default: Any = None) -> Any:
        """An argument, whether it was passed by position or by keyword."""
        return self.args[position] if position < len(self.args) else self.kwargs.get(keyword, default)


@dataclass(eq=False)
class Graph:
    """A whole pass."""

    nodes: list[Node]
    """The operations on which the output depends, in execution order."""
    output: Value
    output_name: str
    inputs: int
    """How many inputs the batch held."""
    sources: list[Value]
    """The tensors that the model was called with."""
    batch_axis: int = 0
    """The axis of the first of them that runs over inputs."""
    result: Any = None
    """What the model returned, if the pass kept its gradients."""
    notes: tuple[str, ...] = ()
    output_tensor: Tensor | None = None
    """The tensor taken as the output, if the pass kept its gradients."""
    losses: tuple[Tensor, ...] = ()
    """The losses, which add up, if the pass kept its gradients: the user's, or else the model's own."""
    loss_values: tuple[Value, ...] = ()
    """Those losses in the graph, whether or not it did."""
    loss_names: tuple[str, ...] = ()
    """Where the model's own losses lie in what it returned."""
    returned: tuple[Value, ...] = ()
    """All signals that the model returned."""
    has_gradient: bool = True
    """False where the loss was found to be detached from all that came before it."""
    targets: tuple[Value, ...] = ()
    """The tensors that the user's loss was given beside the output."""
    recorded: list[Node] = field(default_factory=list, repr=False)
    """All operations, also those of the loss, and those on which nothing depends."""
    read_as_numbers: tuple[Value, ...] = ()
    """The signals that the loss turned into Python numbers, as with `item`."""
    pair_angles: dict[Node, Tensor] = field(default_factory=dict, repr=False)
    """If the pass was measured: for each row, the angles between the first inputs, (inputs, inputs)."""

    through_loss: Callable[[Callable[[Any, Any], Tensor]], Graph] | None = field(default=None, repr=False)
    """If the pass kept its gradients and was given no loss: a copy of the graph that goes on through one."""

    def release(self) -> None:
        """Let go of the tensors that keep autograd's record of the pass alive."""
        self.result, self.output_tensor, self.losses, self.through_loss = None, None, (), None

    @property
    def objectives(self) -> tuple[Value, ...]:
        """Where the gradient starts."""
        return self.loss_values or (self.output,)

    @property
    def rows(self) -> list[Node]:
        return [node for node in self.nodes if node.name is not None]


def ancestors(values: Iterable[Value], stop: Callable[[Value], bool] = lambda _: False) -> set[Value]:
    """These values and all on which they depend, going no further back than those at which to `stop`."""
    seen = set(values)
    pending = list(seen)
    while pending:
        value = pending.pop()
        found = set(value.node.inputs) - seen if value.node and not stop(value) else set()
        seen |= found
        pending += found
    return seen


def substitute(tree: Any, kind: type | UnionType, replace: Callable[[Any], Any]) -> Any:
    """An operator's arguments, with each instance of `kind` replaced."""
    container = type(tree)
    if container is tuple or container is list:
        return container([item if type(item) in _PLAIN else substitute(item, kind, replace) for item in tree])
    if container is dict:
        return {key: substitute(item, kind, replace) for key, item in tree.items()}
    return replace(tree) if isinstance(tree, kind) else tree
