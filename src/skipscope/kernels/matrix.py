"""`kernel`: fills a matrix tile by tile, alone or with other processes."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor, nn

from skipscope.errors import InputError, SkipscopeError
from skipscope.global_state import synchronized
from skipscope.kernels.problem import MEMORY, Problem, Tile
from skipscope.kernels.storage import Stored, allocate, fingerprint
from skipscope.progress import Progress, silent

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class KernelCost:
    """What a call of `kernel` would take in one process."""

    seconds: float
    tiles: int
    output_bytes: int
    fused: bool
    """Whether the tuned path covers the model. The rules take some fifty times as long."""

    def __str__(self) -> str:
        path = "the tuned path" if self.fused else "the rules"
        return (
            f"About {_duration(self.seconds)} by {path}, in {self.tiles:,} tile{'s' * (self.tiles > 1)}, "
            f"for a result of {self.output_bytes / 1e6:,.1f} MB."
        )


@synchronized
def kernel(
    model: nn.Module,
    x1: Any,
    x2: Any = None,
    *,
    kind: str = "nngp",
    parameterization: str = "standard",
    reference: Any = None,
    memory: int = MEMORY,
    out: str | os.PathLike[str] | None = None,
    group: "dist.ProcessGroup | None" = None,
    progress: Progress = silent,
) -> Tensor:
    """The kernel of `model` at infinite width: (len(x1), len(x2)), in float64, per output unit.

    Only the statistics of the weights matter, so any width gives the same result.

    Args:
        kind: "nngp", the covariance of the output over draws of the weights, or "ntk".
        parameterization: "standard" is the NTK of the model's own parameters. "ntk" is that of parameters
            of variance 1, which the model multiplies by their standard deviations.
        reference: The inputs from which BatchNorm in training mode takes its statistics. By default x1,
            thinned to 256 inputs. So a column never depends on the other inputs in x2.
        memory: The most bytes to work in, beside the inputs and the result.
        out: A .npy file for the result, which is then mapped from it. A second call resumes the first.
        group: A `torch.distributed` group that shares the tiles. All its processes make the same call.
    """
    options = {"kind": kind, "parameterization": parameterization, "reference": reference, "memory": memory}
    problem = Problem(model, x1, x2, **options)
    team = _Team(group)
    if group is not None and len(set(team.gather(lambda: fingerprint(problem)))) > 1:
        raise InputError(
            "The processes hold different models, inputs or options. "
            "Seed them alike before building the model."
        )
    if out is not None:
        return _into_file(problem, Stored(out, problem), team, progress)
    if problem.count == 1 and group is None:
        progress("Kernel", 0, 1)
        matrix = problem.tile(*next(problem.tiles()))
        progress("Kernel", 1, 1)
        return matrix
    matrix = allocate(problem.shape, problem.device)

    def write(rows: slice, columns: slice, block: Tensor) -> None:
        matrix[rows, columns] = block

    _fill(problem, partial(_place, write, problem), 0, team, progress)
    return matrix


@synchronized
def kernel_cost(
    model: nn.Module,
    x1: Any,
    x2: Any = None,
    *,
    kind: str = "nngp",
    parameterization: str = "standard",
    reference: Any = None,
    memory: int = MEMORY,
) -> KernelCost:
    """Estimate what `kernel` would take, by timing one of its tiles."""
    options = {"kind": kind, "parameterization": parameterization, "reference": reference, "memory": memory}
    problem = Problem(model, x1, x2, **options)
    return KernelCost(
        seconds=_seconds(problem),
        tiles=problem.count,
        output_bytes=8 * problem.shape[0] * problem.shape[1],
        fused=problem.lowering is not None,
    )


class _Team:
    """The processes that share a matrix, or this one alone."""

    def __init__(self, group: "dist.ProcessGroup | None"):
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise InputError(
                f"Expected a process group, got {group!r}. Call torch.distributed.init_process_group(), "
                "then pass group=torch.distributed.group.WORLD."
            )
        self.group = group
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Every process's result. An error in one is raised in all, so that none is left waiting."""
        if self.group is None:
            return [work()]
        results: list[Any] = [None] * self.size
        try:
            own: T | SkipscopeError = work()
        except SkipscopeError as error:
            own = error
        dist.all_gather_object(results, own, self.group)
        for result in results:
            if isinstance(result, SkipscopeError):
                raise result
        return results


def _into_file(problem: Problem, stored: Stored, team: _Team, progress: Progress) -> Tensor:
    """Only the first process writes."""
    done = team.gather(lambda: 0 if team.rank else stored.begin())[0]

    def keep(tile: Tile, block: Tensor) -> None:
        if not team.rank:
            _place(stored.write, problem, tile, block)
            stored.advance()

    try:
        _fill(problem, keep, done, team, progress)
    finally:
        if not team.rank:
            stored.save()
    team.gather(lambda: None)
    return stored.matrix


def _fill(
    problem: Problem, keep: Callable[[Tile, Tensor], None], done: int, team: _Team, progress: Progress
) -> None:
    """Tiles are dealt in rounds, one to each process, and kept in order."""
    task, waiting = "Kernel", islice(problem.tiles(), done, None)
    if progress is not silent and problem.count - done > 4 * team.size:
        task += f", about {_duration(_seconds(problem) * (1 - done / problem.count) / team.size)}"
    progress(task, done, problem.count)

    def own() -> Tensor | None:
        block = problem.tile(*dealt[team.rank]) if team.rank < len(dealt) else None
        return block if block is None or team.size == 1 else block.cpu()

    def keep_all() -> None:
        for tile, block in zip(dealt, blocks, strict=False):
            assert block is not None
            keep(tile, block)

    while dealt := list(islice(waiting, team.size)):
        blocks = team.gather(own)
        team.gather(keep_all)  # a full disk stops every process
        done += len(dealt)
        progress(task, done, problem.count)


def _place(
    write: Callable[[slice, slice, Tensor], None], problem: Problem, tile: Tile, block: Tensor
) -> None:
    rows, columns = tile
    write(rows, columns, block)
    if problem.symmetric and rows != columns:
        write(columns, rows, block.T)


def _seconds(problem: Problem) -> float:
    tile = max(islice(problem.tiles(), 2), key=lambda each: problem.pairs(*each))
    if problem.lowering:
        problem.tile(slice(0, 1), slice(0, 1))  # loads the compiled code
    start = time.perf_counter()
    problem.tile(*tile).sum().item()
    whole = problem.pairs(*(slice(0, size) for size in problem.shape))
    return (time.perf_counter() - start) * whole / problem.pairs(*tile)


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.{int(seconds < 10)}f} s"
