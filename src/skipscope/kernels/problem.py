"""One kernel matrix to be computed: by which path, and in which tiles."""

from collections.abc import Iterator
from functools import cached_property
from math import ceil, isqrt
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from skipscope.capture import Batch
from skipscope.errors import InputError, ModelError
from skipscope.graph import Graph
from skipscope.kernels import reference as plain
from skipscope.kernels.fused import Lowering, NotFusedError, Program, tabulated
from skipscope.kernels.inputs import inputs_of, join, take, thinned
from skipscope.kernels.recording import Recording, most_places, uses_batch

MEMORY = 2 << 30
Tile = tuple[slice, slice]

_SAMPLE = 13
_REFERENCE_INPUTS, _REFERENCE_SITES = 256, 2048
_PLAIN_SITES = 512
"""About here the rules are fastest for each pair."""
_PLAIN_WORK = 10**6
"""Up to so many pairs of sites times operations, the rules finish before compiled code has loaded."""
_FUSED_SIDE, _FUSED_WORK, _FUSED_MEMORY = 2048, 5 * 10**9, 400 << 20


class Problem:
    """`fused` forces a path, and is for tests. The tiles do not depend on the machine."""

    def __init__(
        self,
        model: nn.Module,
        x1: Any,
        x2: Any = None,
        *,
        kind: str = "nngp",
        parameterization: str = "standard",
        reference: Any = None,
        memory: int = MEMORY,
        fused: bool | None = None,
    ):
        require_choice("kind", kind, ("nngp", "ntk"))
        require_choice("parameterization", parameterization, ("standard", "ntk"))
        require_budget(memory)
        self.tangents: Any = "none" if kind == "nngp" else parameterization
        self.model, self.memory, self.symmetric = model, int(memory), x2 is None
        self.x1 = inputs_of(x1, "x1")
        self.x2 = self.x1 if x2 is None else inputs_of(x2, "x2", self.x1)
        self.shape = self.x1.count, self.x2.count
        sample = thinned(self.x1, _SAMPLE)
        try:
            self.recording = Recording(model, sample)
        except ModelError as error:
            if error.__cause__ is None:
                raise
            shape = tuple(self.x1.tensors[0].shape)
            raise ModelError(
                f"x1 has shape {shape}, and the model was tried on {_SAMPLE} of its rows. {error}"
            ) from error
        self.device = self.recording.device
        self.reference = reference_of(reference, self.x1, self.recording.graph)
        self.lowering: Lowering | None = None
        sites = (self.x1.count + self.x2.count * (x2 is not None)) * self.recording.places
        small = sites**2 * len(self.recording.nodes) <= _PLAIN_WORK and self._plain_side > 0
        side = self._fused_side(sample) if (not small if fused is None else fused) else 0
        if fused and not side:
            raise NotFusedError
        self.side = side or self._require_plain_side()

    @property
    def count(self) -> int:
        rows, columns = (ceil(size / self.side) for size in self.shape)
        return rows * (rows + 1) // 2 if self.symmetric else rows * columns

    def tiles(self) -> Iterator[Tile]:
        """Of a symmetric matrix, only those on and above the diagonal."""
        return self._cut(slice(0, self.shape[0]), slice(0, self.shape[1]), self.side)

    def tile(self, rows: slice, columns: slice) -> Tensor:
        if self.lowering:
            try:
                return self._fused(self.lowering, rows, columns)
            except NotFusedError:
                pass  # these inputs saturate an activation, or leave the range of a float
        block = torch.empty(_length(rows), _length(columns), dtype=torch.float64)
        for top, start in self._cut(rows, columns, self._require_plain_side()):
            block[_within(top, rows), _within(start, columns)] = self._plain(top, start)
        if self.symmetric and rows == columns:
            block = block.triu() + block.triu(1).T
        return block.to(self.device)

    def pairs(self, rows: slice, columns: slice) -> int:
        """How many distinct entries a part of the matrix has."""
        size = _length(rows)
        return size * (size + 1) // 2 if self.symmetric and rows == columns else size * _length(columns)

    def diagonal(self) -> Tensor:
        """Of a symmetric matrix."""
        side = min(self.side, 256)
        blocks = (slice(start, min(start + side, self.shape[0])) for start in range(0, self.shape[0], side))
        return torch.cat([self.tile(block, block).diagonal() for block in blocks])

    def _cut(self, rows: slice, columns: slice, side: int) -> Iterator[Tile]:
        for top in range(rows.start, rows.stop, side):
            for start in range(
                top if self.symmetric and rows == columns else columns.start, columns.stop, side
            ):
                yield slice(top, min(top + side, rows.stop)), slice(start, min(start + side, columns.stop))

    def _joint(self, rows: slice, columns: slice, front: Batch | None = None) -> tuple[Batch, slice, slice]:
        """One batch with the tile's inputs, after `front`, and where the rows and the columns lie in it."""
        parts = [front] if front else []

        def placed(inputs: Batch, chosen: slice) -> slice:
            if inputs is front:
                return chosen
            start = sum(part.count for part in parts)
            parts.append(take(inputs, chosen))
            return slice(start, start + _length(chosen))

        first = placed(self.x1, rows)
        second = first if self.symmetric and rows == columns else placed(self.x2, columns)
        return join(parts), first, second

    def _fused(self, lowering: Lowering, rows: slice, columns: slice) -> Tensor:
        batch, first, second = self._joint(rows, columns)
        program = tabulated(Program(lowering.form(self.recording.features(batch))), self.pairs(rows, columns))
        most = self.memory // 2 // program.scratch
        threads = max(1, min(most, torch.get_num_threads()) if self.device.type == "cpu" else most)
        block = program.tile(first, second, self.device, threads)
        if not 1e-280 < block.sum().abs() + block[0, 0].abs() < torch.inf:
            raise NotFusedError
        return block

    def _fused_side(self, sample: Batch) -> int:
        """The side of the tuned path's tiles, or 0 if that path does not apply."""
        if self.reference:
            return 0
        lowering, features = Lowering(self.recording.nodes, self.tangents), self.recording.features(sample)
        try:
            program = Program(lowering.form(features))
        except NotFusedError:
            return 0
        if program.scratch > self.memory // 2:
            return 0
        self.lowering = lowering
        budget = min(self.memory // 2, _FUSED_MEMORY)
        each = 8 * (5 * len(program.table) + 3 * sum(tensor[0].numel() for tensor in features.values()))
        sides = budget // (3 * each), isqrt(budget // (24 * (2 + len(program.features))))
        return max(1, min(_FUSED_SIDE, max(16, isqrt(_FUSED_WORK // program.work)), *sides))

    def _plain(self, rows: slice, columns: slice) -> Tensor:
        batch, first, second = self._joint(rows, columns, self.reference)
        return plain.by_rules(self._plain_recording, batch, self.tangents)[first, second]

    @property
    def _front(self) -> int:
        return self.reference.count if self.reference else 0

    def _joint_size(self, side: int) -> int:
        rows = 0 if self.reference is self.x1 else min(side, self.shape[0])
        alone = self.symmetric and (side >= self.shape[0] or self.reference is self.x1)
        return self._front + rows + (0 if alone else min(side, self.shape[1]))

    @cached_property
    def _plain_side(self) -> int:
        """The side of the rules' tiles, or 0 if not even one pair fits."""
        places = self.recording.places
        most = plain.most_sites(self.recording.graph, self.tangents, self.memory) // places
        wanted = max(_PLAIN_SITES // places, 2 * self._front, 2)
        if self._joint_size(max(self.shape)) <= min(most, wanted + self._front):
            return max(self.shape)
        return next((side for side in range(wanted // 2, 0, -1) if self._joint_size(side) <= most), 0)

    def _require_plain_side(self) -> int:
        if not self._plain_side:
            inputs, places = self._joint_size(1), self.recording.places
            needed = (inputs * places) ** 2 * plain.bytes_per_pair(self.recording.graph, self.tangents)
            raise InputError(
                f"The smallest tile, {inputs} inputs at {places:,} positions each, needs {needed:,} bytes, "
                f"and the budget is {self.memory:,}. Pass a larger `memory`, or smaller inputs"
                + (" or fewer of them as `reference`." if self.reference else ".")
            )
        return self._plain_side

    @cached_property
    def _plain_recording(self) -> Recording:
        size = self._joint_size(self._plain_side if self.side >= self._plain_side else self.side)
        if size <= _SAMPLE and not self.reference:
            return self.recording
        return Recording(self.model, thinned(self.x1, max(size, self._front + 2)), self._front)


def reference_of(given: Any, x1: Batch, graph: Graph) -> Batch | None:
    """The inputs from which BatchNorm takes its statistics, if the model has one in training mode."""
    if not uses_batch(graph):
        return None
    most = max(2, min(_REFERENCE_INPUTS, _REFERENCE_SITES // most_places(graph)))
    default = x1 if x1.count <= most else thinned(x1, most)
    reference = default if given is None else inputs_of(given, "reference", x1)
    if reference.count * most_places(graph) < 2:
        raise InputError(
            "BatchNorm cannot take its statistics from one input. Pass a batch as `reference`, "
            "or call model.eval()."
        )
    return reference


def require_choice(name: str, given: Any, choices: tuple[str, ...]) -> None:
    if not isinstance(given, str) or given not in choices:
        raise InputError(f"Unknown {name} {given!r}. Choose {' or '.join(map(repr, choices))}.")


def require_budget(memory: Any) -> None:
    if not isinstance(memory, (Integral, float)) or not 1 << 20 <= memory < 1 << 62:  # type: ignore[operator]
        raise InputError(f"The memory budget is in bytes, from 1 MiB up, and not {memory!r}. Try 2 * 2**30.")


def _length(part: slice) -> int:
    return part.stop - part.start


def _within(part: slice, whole: slice) -> slice:
    return slice(part.start - whole.start, part.stop - whole.start)
