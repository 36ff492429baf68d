"""Stores a matrix in memory, or in a .npy file with a progress file that counts the finished tiles."""

import hashlib
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import BinaryIO, Literal

import numpy as np
import torch
from pydantic import BaseModel, NonNegativeInt, ValidationError
from torch import Tensor

from skipscope._utils.files import atomic, expand_user, unwritable, write_text
from skipscope.errors import InputError, OutputError
from skipscope.graph import Value
from skipscope.graph.rerun import arguments
from skipscope.kernels.inputs import leaves
from skipscope.kernels.tile_plan import TilePlan

_SAVE_EVERY = 5.0  # seconds of work that an interruption can lose


class ProgressFile(BaseModel):
    format: Literal["skipscope-kernel"] = "skipscope-kernel"
    version: Literal[1] = 1
    fingerprint: str
    side: NonNegativeInt
    tiles: NonNegativeInt
    done: NonNegativeInt


def allocate(shape: tuple[int, int], device: torch.device) -> Tensor:
    try:
        return torch.empty(shape, dtype=torch.float64, device=device)
    except RuntimeError as error:
        raise InputError(
            f"A {shape[0]:,} × {shape[1]:,} kernel takes {8e-9 * shape[0] * shape[1]:,.1f} GB, which is more "
            "than this machine has. Pass out='kernel.npy' to keep it on disk."
        ) from error


def fingerprint(plan: TilePlan) -> str:
    """A hash of all that decides the matrix and its tiles."""
    digest = hashlib.sha256(repr((plan.tangents, plan.shape, plan.symmetric, plan.side)).encode())
    graph = plan.recording.graph
    tensors = [each for batch in (plan.x1, plan.x2, plan.reference) if batch for each in leaves(batch)]
    numbers: dict[Value, int] = {}
    for node in graph.nodes:
        wiring = arguments(node, lambda value: numbers.setdefault(value, len(numbers)))
        digest.update(repr((node.op, wiring)).encode())
        numbers.setdefault(node.outputs[0], len(numbers))
    tensors += [value.tensor for value in numbers if not value.varies and value.tensor is not None]
    for tensor in tensors:
        for part in torch.atleast_1d(tensor.detach()).split(1024):
            digest.update(part.cpu().double().contiguous().numpy().data)
    return digest.hexdigest()


class KernelFile:
    """The progress file is written after the tiles that it counts, so it never claims too many."""

    def __init__(self, path: str | os.PathLike[str], plan: TilePlan):
        self.path, self.shape = expand_user(path), plan.shape
        if self.path.suffix.lower() != ".npy":
            raise OutputError(f"A kernel is stored as a NumPy array, so {self.path} should end in .npy.")
        self.progress_path = self.path.with_name(self.path.name + ".json")
        self.progress = ProgressFile(fingerprint=fingerprint(plan), side=plan.side, tiles=plan.count, done=0)
        self.saved = time.monotonic()

    def begin(self) -> int:
        """Create the file, or resume the existing one. Returns the number of finished tiles."""
        if self.path.exists():
            self.progress.done = self._done_before()
            return self.progress.done
        write_text(self.progress_path, self.progress.model_dump_json(indent=1))
        size, free = 8 * self.shape[0] * self.shape[1], shutil.disk_usage(self.path.parent).free
        if size > free:
            self.progress_path.unlink()
            raise OutputError(
                f"The kernel takes {size / 1e9:,.1f} GB, and {self.path.parent} has {free / 1e9:,.1f} GB "
                "free. Choose another disk, or fewer inputs."
            )
        with atomic(self.path) as scratch:
            np.lib.format.open_memmap(scratch, "w+", np.float64, self.shape)
        return 0

    def write(self, rows: slice, columns: slice, block: Tensor) -> None:
        """Not through the memory map, where a full disk would kill the process with a bus error."""
        first = self._offset + 8 * (rows.start * self.shape[1] + columns.start)
        with self._opened() as file:
            for row, numbers in enumerate(block.to("cpu", torch.float64).contiguous().numpy()):
                file.seek(first + 8 * row * self.shape[1])
                file.write(numbers.data)

    def advance(self) -> None:
        self.progress.done += 1
        if time.monotonic() - self.saved > _SAVE_EVERY:
            self.save()

    def save(self) -> None:
        with self._opened() as file:
            os.fsync(file.fileno())
        write_text(self.progress_path, self.progress.model_dump_json(indent=1))
        self.saved = time.monotonic()

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        try:
            with self.path.open("r+b") as file:
                yield file
        except OSError as error:
            raise unwritable(self.path, error) from error

    @cached_property
    def _offset(self) -> int:
        return self.matrix.offset

    @property
    def matrix(self) -> np.memmap:
        try:
            mapped = np.lib.format.open_memmap(self.path, "r")
            if mapped.shape != self.shape or mapped.dtype != np.float64:
                raise ValueError(f"it holds {mapped.dtype} of shape {mapped.shape}")
            try:  # copy on write, so that changing the result does not spoil the file for the next call
                return np.lib.format.open_memmap(self.path, "c")
            except OSError:  # the system will not promise memory for a copy of all of it
                return np.lib.format.open_memmap(self.path, "r+")
        except (OSError, ValueError) as error:
            raise OutputError(
                f"Cannot open {self.path} as this kernel: {error}. Delete the file to start again. "
                "With several machines, it must lie on a disk that they share."
            ) from error

    def _done_before(self) -> int:
        try:
            found = ProgressFile.model_validate_json(self.progress_path.read_bytes())
        except (OSError, ValidationError) as error:
            raise OutputError(
                f"{self.path} exists, but {self.progress_path.name} is missing, damaged or from a newer "
                "skipscope. Choose another file, or delete this one to start again."
            ) from error
        if found.fingerprint != self.progress.fingerprint or found.done > self.progress.tiles:
            raise OutputError(
                f"{self.path} was begun with other weights, inputs or options (`memory` among them). Repeat "
                "the first call, with the model seeded alike, or choose another file."
            )
        _ = self.matrix  # which checks the file
        return found.done
