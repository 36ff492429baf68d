"""`kernel`: fills a matrix tile by tile, alone or with other processes."""

import os
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from skipscope._utils.global_state import synchronized
from skipscope._utils.progress import Progress, silent
from skipscope.errors import InputError, SkipscopeError
from skipscope.kernels.storage import KernelFile, allocate, fingerprint
from skipscope.kernels.tile_plan import MEMORY, Tile, TilePlan
from skipscope.report.format import plural

T = TypeVar("T")
_TIMED_FROM = 4  # rounds of tiles. With fewer, timing one for the progress bar would add too much


@dataclass(frozen=True, kw_only=True)
class KernelCost:
    """What a call of `kernel` would take in one process."""

    seconds: float
    tiles: int
    output_bytes: int
    fused: bool
    """Whether the fused path covers the model. The rules take some fifty times as long."""

    def __str__(self) -> str:
        path = "the fused path" if self.fused else "the rules"
        return (
            f"About {_duration(self.seconds)} by {path}, in {plural(self.tiles, 'tile')}, "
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
            subsampled to 256 inputs. So a column never depends on the other inputs in x2.
        memory: The most bytes to work in, beside the inputs and the result.
        out: A .npy file for the result, which is then mapped from it. A second call resumes the first.
        group: A `torch.distributed` group that shares the tiles. All its processes make the same call.
    """
    plan = TilePlan(model, x1, x2, kind, parameterization, reference, memory)
    if maxima := plan.recording.approximations:
        warnings.warn(
            f"This kernel is approximate at any width, since the result of {maxima[0]} is taken to be "
            "Gaussian. Average pooling gives an exact kernel.",
            stacklevel=3,
        )
    processes = _ProcessGroup(group)
    if group is not None and len(set(processes.gather(lambda: fingerprint(plan)))) > 1:
        raise InputError(
            "The processes hold different models, inputs or options. "
            "Seed them alike before building the model."
        )
    if out is not None:
        return _into_file(plan, KernelFile(out, plan), processes, progress)
    if plan.count == 1 and group is None:
        progress("Kernel", 0, 1)
        matrix = plan.tile(*next(plan.tiles()))
        progress("Kernel", 1, 1)
        return matrix
    matrix = allocate(plan.shape, plan.device)

    def store(tile: Tile, block: Tensor) -> None:
        for index, part in plan.mirrored(tile, block):
            matrix[index] = part

    _fill(plan, store, 0, processes, progress)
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
    plan = TilePlan(model, x1, x2, kind, parameterization, reference, memory)
    return KernelCost(
        seconds=_seconds(plan),
        tiles=plan.count,
        output_bytes=8 * plan.shape[0] * plan.shape[1],
        fused=plan.lowering is not None,
    )


class _ProcessGroup:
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


def _into_file(plan: TilePlan, file: KernelFile, processes: _ProcessGroup, progress: Progress) -> Tensor:
    """Only the first process writes."""
    done = processes.gather(lambda: 0 if processes.rank else file.begin())[0]

    def store(tile: Tile, block: Tensor) -> None:
        if not processes.rank:
            for index, part in plan.mirrored(tile, block):
                file.write(*index, part)
            file.advance()

    try:
        _fill(plan, store, done, processes, progress)
    finally:
        if not processes.rank:
            file.save()
    processes.gather(lambda: None)
    return torch.from_numpy(file.matrix)


def _fill(
    plan: TilePlan, store: Callable[..., None], done: int, processes: _ProcessGroup, progress: Progress
) -> None:
    """In each round every process computes one tile. The tiles are stored in order."""
    task, waiting = "Kernel", islice(plan.tiles(), done, None)
    if progress is not silent and plan.count - done > _TIMED_FROM * processes.size:
        task += f", about {_duration(_seconds(plan) * (1 - done / plan.count) / processes.size)}"
    progress(task, done, plan.count)

    def own() -> Tensor | None:
        block = plan.tile(*assigned[processes.rank]) if processes.rank < len(assigned) else None
        return block if block is None or processes.size == 1 else block.cpu()

    def store_all() -> None:
        for tile, block in zip(assigned, blocks, strict=False):
            assert block is not None
            store(tile, block)

    while assigned := list(islice(waiting, processes.size)):
        blocks = processes.gather(own)
        processes.gather(store_all)  # a full disk stops every process
        done += len(assigned)
        progress(task, done, plan.count)


def _seconds(plan: TilePlan) -> float:
    tile = max(islice(plan.tiles(), 2), key=lambda each: plan.pairs(*each))
    if plan.lowering:
        plan.tile(slice(0, 1), slice(0, 1))  # loads the compiled code
    start = time.perf_counter()
    plan.tile(*tile).sum().item()
    whole = plan.pairs(*(slice(0, size) for size in plan.shape))
    return (time.perf_counter() - start) * whole / plan.pairs(*tile)


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
