"""One kernel matrix to be computed: by which path, and in which tiles."""

import warnings
from collections.abc import Iterator
from functools import cached_property
from math import ceil, isqrt
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from skipscope._utils.global_state import on_cpu
from skipscope.capture import Batch
from skipscope.errors import InputError, MissingPackageError, ModelError, UnsupportedError, import_library
from skipscope.graph import Graph
from skipscope.kernels import rule_path
from skipscope.kernels.fused.expressions import NotFusedError
from skipscope.kernels.inputs import inputs_of, join, select_inputs, subsample_inputs
from skipscope.kernels.recording import Recording, has_batch_statistics, most_positions
from skipscope.theory.context import require_budget

if TYPE_CHECKING:
    from skipscope.kernels.fused.lowering import Lowering

MEMORY = 2 << 30
Tile = tuple[slice, slice]

_RECORDED_INPUTS = 13  # few, and a number that other axes seldom have, so that the batch axis is clear
_REFERENCE_INPUTS, _REFERENCE_POINTS = 256, 2048  # every tile repeats the work on BatchNorm's reference
_RULE_POINTS = 512  # near this tile size, the rules are fastest for each pair
_RULE_WORK = 10**6  # pairs of points × operations: up to this, the rules finish before compiled code loads
_FUSED_SIDE, _FUSED_WORK, _FUSED_MEMORY = 2048, 5 * 10**9, 400 << 20  # the limits of one fused tile
_DIAGONAL_SIDE = 256  # small, since all of a tile but its diagonal is thrown away


class TilePlan:
    """`fused` forces a path, and is for tests. The tiles do not depend on the machine."""

    def __init__(
        self,
        model: nn.Module,
        x1: Any,
        x2: Any = None,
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
        sample = subsample_inputs(self.x1, _RECORDED_INPUTS)
        try:
            self.recording = Recording(model, sample)
        except ModelError as error:
            if error.__cause__ is None:
                raise
            shape = tuple(self.x1.tensors[0].shape)
            raise ModelError(
                f"x1 has shape {shape}, and the model was tried on {_RECORDED_INPUTS} of its rows. {error}"
            ) from error
        self.device = self.recording.device
        self.reference = reference_of(reference, self.x1, self.recording.graph)
        self._reference_count = self.reference.count if self.reference else 0
        self.lowering: Lowering | None = None
        points = (self.x1.count if self.symmetric else sum(self.shape)) * self.recording.positions
        small = points**2 * len(self.recording.nodes) <= _RULE_WORK and self._rule_side > 0
        side = self._fused_side(sample) if (not small if fused is None else fused) else 0
        if fused and not side:
            raise NotFusedError
        self.side = side or self._require_rule_side()

    @property
    def count(self) -> int:
        rows, columns = (ceil(size / self.side) for size in self.shape)
        return rows * (rows + 1) // 2 if self.symmetric else rows * columns

    def tiles(self) -> Iterator[Tile]:
        """Of a symmetric matrix, only those on and above the diagonal."""
        return self._split(slice(0, self.shape[0]), slice(0, self.shape[1]), self.side)

    def tile(self, rows: slice, columns: slice) -> Tensor:
        if self.lowering:
            try:
                return self._by_program(self.lowering, rows, columns)
            except NotFusedError:
                pass  # these inputs saturate an activation, or leave the range of a float
        block = torch.empty(_length(rows), _length(columns), dtype=torch.float64, device="cpu")
        for top, start in self._split(rows, columns, self._require_rule_side()):
            block[_within(top, rows), _within(start, columns)] = self._by_rules(top, start)
        if self.symmetric and rows == columns:
            block = block.triu() + block.triu(1).T
        return block.to(self.device)

    def mirrored(self, tile: Tile, block: Tensor) -> Iterator[tuple[Tile, Tensor]]:
        """A tile and, in a symmetric matrix, its transpose below the diagonal."""
        yield tile, block
        if self.symmetric and tile[0] != tile[1]:
            yield tile[::-1], block.T

    def pairs(self, rows: slice, columns: slice) -> int:
        """How many distinct entries a part of the matrix has."""
        size = _length(rows)
        return size * (size + 1) // 2 if self.symmetric and rows == columns else size * _length(columns)

    def diagonal(self) -> Tensor:
        """Of a symmetric matrix."""
        side = min(self.side, _DIAGONAL_SIDE)
        blocks = (slice(start, min(start + side, self.shape[0])) for start in range(0, self.shape[0], side))
        return torch.cat([self.tile(block, block).diagonal() for block in blocks])

    def _split(self, rows: slice, columns: slice, side: int) -> Iterator[Tile]:
        for top in range(rows.start, rows.stop, side):
            first = top if self.symmetric and rows == columns else columns.start
            for start in range(first, columns.stop, side):
                yield slice(top, min(top + side, rows.stop)), slice(start, min(start + side, columns.stop))

    def _joint_batch(self, rows: slice, columns: slice) -> tuple[Batch, slice, slice]:
        """The reference and the tile's inputs as one batch, and where the rows and the columns lie in it."""
        parts = [self.reference] if self.reference else []

        def append(inputs: Batch, chosen: slice) -> slice:
            if inputs is self.reference:
                return chosen
            start = sum(part.count for part in parts)
            parts.append(select_inputs(inputs, chosen))
            return slice(start, start + _length(chosen))

        first = append(self.x1, rows)
        second = first if self.symmetric and rows == columns else append(self.x2, columns)
        return join(parts), first, second

    def _by_program(self, lowering: "Lowering", rows: slice, columns: slice) -> Tensor:
        from skipscope.kernels.fused.lookup_table import tabulated  # these need numba, of an extra
        from skipscope.kernels.fused.moments import SMALLEST
        from skipscope.kernels.fused.program import Program

        batch, first, second = self._joint_batch(rows, columns)
        with on_cpu():
            expr = lowering.expr(self.recording.features(batch))
            program = tabulated(Program(expr), self.pairs(rows, columns))
        most = self.memory // 2 // program.scratch
        threads = max(1, min(most, torch.get_num_threads()) if self.device.type == "cpu" else most)
        with on_cpu():
            block = program.tile(first, second, self.device, threads)
        if not SMALLEST < block.sum().abs() + block[0, 0].abs() < torch.inf:
            raise NotFusedError
        return block

    def _fused_side(self, sample: Batch) -> int:
        """The side of the fused path's tiles, or 0 if that path does not apply."""
        if self.reference or not _has_numba():
            return 0
        from skipscope.kernels.fused.lowering import Lowering
        from skipscope.kernels.fused.program import Program

        lowering, features = Lowering(self.recording.nodes, self.tangents), self.recording.features(sample)
        try:
            with on_cpu():
                program = Program(lowering.expr(features))
        except (NotFusedError, UnsupportedError):  # the rules then compute it, or say which layer they cannot
            return 0
        if program.scratch > self.memory // 2:
            return 0
        self.lowering = lowering
        budget = min(self.memory // 2, _FUSED_MEMORY)
        each = 8 * (5 * len(program.table) + 3 * sum(tensor[0].numel() for tensor in features.values()))
        sides = budget // (3 * each), isqrt(budget // (24 * (2 + len(program.features))))
        return max(1, min(_FUSED_SIDE, max(16, isqrt(_FUSED_WORK // program.work)), *sides))

    def _by_rules(self, rows: slice, columns: slice) -> Tensor:
        batch, first, second = self._joint_batch(rows, columns)
        return rule_path.by_rules(self._rule_recording, batch, self.tangents)[first, second]

    def _joint_size(self, side: int) -> int:
        rows = 0 if self.reference is self.x1 else min(side, self.shape[0])
        alone = self.symmetric and (side >= self.shape[0] or self.reference is self.x1)
        return self._reference_count + rows + (0 if alone else min(side, self.shape[1]))

    @cached_property
    def _rule_side(self) -> int:
        """The side of the rules' tiles, or 0 if not even one pair fits."""
        positions, graph = self.recording.positions, self.recording.graph
        most = isqrt(self.memory // rule_path.bytes_per_pair(graph, self.tangents)) // positions
        wanted = max(_RULE_POINTS // positions, 2 * self._reference_count, 2)
        if self._joint_size(max(self.shape)) <= min(most, wanted + self._reference_count):
            return max(self.shape)
        return next((side for side in range(wanted // 2, 0, -1) if self._joint_size(side) <= most), 0)

    def _require_rule_side(self) -> int:
        if not self._rule_side:
            inputs, positions = self._joint_size(1), self.recording.positions
            needed = (inputs * positions) ** 2 * rule_path.bytes_per_pair(self.recording.graph, self.tangents)
            raise InputError(
                f"The smallest tile, {inputs} inputs at {positions:,} positions each, needs {needed:,} "
                f"bytes, and the budget is {self.memory:,}. Pass a larger `memory`, or smaller inputs"
                + (" or fewer of them as `reference`." if self.reference else ".")
            )
        return self._rule_side

    @cached_property
    def _rule_recording(self) -> Recording:
        size = self._joint_size(min(self._rule_side, self.side))
        if size <= _RECORDED_INPUTS and not self.reference:
            return self.recording
        sample = subsample_inputs(self.x1, max(size, self._reference_count + 2))
        return Recording(self.model, sample, self._reference_count)


def reference_of(given: Any, x1: Batch, graph: Graph) -> Batch | None:
    """The inputs from which BatchNorm takes its statistics, if the model has one in training mode."""
    if not has_batch_statistics(graph):
        return None
    most = max(2, min(_REFERENCE_INPUTS, _REFERENCE_POINTS // most_positions(graph)))
    default = x1 if x1.count <= most else subsample_inputs(x1, most)
    reference = default if given is None else inputs_of(given, "reference", x1)
    if reference.count * most_positions(graph) < 2:
        raise InputError(
            "BatchNorm cannot take its statistics from one input. Pass a batch as `reference`, "
            "or call model.eval()."
        )
    return reference


def require_choice(name: str, given: Any, choices: tuple[str, ...]) -> None:
    if not isinstance(given, str) or given not in choices:
        raise InputError(f"Unknown {name} {given!r}. Choose {' or '.join(map(repr, choices))}.")


def _has_numba() -> bool:
    """It is not required, since it caps NumPy's version."""
    try:
        return bool(import_library("numba"))
    except MissingPackageError:
        advice = "Run: pip install numba (the kernels extra)."
        warnings.warn(f"Without numba, most kernels take some fifty times as long. {advice}", stacklevel=1)
        return False


def _length(part: slice) -> int:
    return part.stop - part.start


def _within(part: slice, whole: slice) -> slice:
    return slice(part.start - whole.start, part.stop - whole.start)
