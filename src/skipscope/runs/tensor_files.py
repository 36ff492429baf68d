"""Safetensors files that carry a checksum of their tensors and metadata."""

import hashlib
import json
import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from skipscope._utils.files import atomic, expand_user
from skipscope.errors import ModelError

CHECKSUM = "skipscope-sha256"


def write_tensors(
    path: Path,
    tensors: Mapping[str, Tensor],
    metadata: dict[str, str] | None = None,
    *,
    checksum: bool = False,
) -> None:
    """Write copies, so that tied weights and any memory layout can be stored, and wait for the disk."""
    require_storable(tensors)
    copies = {name: value.detach().cpu().contiguous().clone() for name, value in tensors.items()}
    if checksum:
        metadata = {**(metadata or {}), CHECKSUM: _checksum(copies, metadata or {})}
    with atomic(path) as scratch, scratch.open("wb") as file:
        file.write(save(copies, metadata))
        file.flush()
        os.fsync(file.fileno())


def require_storable(state: Mapping[str, object]) -> None:
    """Refuse a `state_dict` that safetensors cannot hold."""
    for name, value in state.items():
        if not isinstance(value, Tensor):
            kind, advice = f"a {type(value).__name__}", "Make get_extra_state return a tensor."
        elif value.layout != torch.strided or not _is_storable(value.dtype):
            kind = f"of type {value.dtype}" if value.layout == torch.strided else "sparse"
            advice = "Convert it or, if it is a constant buffer, register it with persistent=False."
        else:
            continue
        raise ModelError(f"Cannot store {name}: it is {kind}, which safetensors does not hold. {advice}")


@cache
def _is_storable(dtype: torch.dtype) -> bool:
    """safetensors has no public list of its types, and adds to them."""
    try:
        return bool(save({"": torch.empty(1, dtype=dtype)}))
    except KeyError:
        return False


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the metadata, which must match the checksum if there is one."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise ModelError(f"{path} is damaged or cannot be read: {error}.") from error
    if CHECKSUM in metadata and metadata[CHECKSUM] != _checksum(tensors, metadata):
        raise ModelError(f"{path} is damaged, or was edited: it does not match its checksum.")
    return tensors, metadata


def read_metadata(path: str | os.PathLike[str]) -> dict[str, str]:
    """Empty for anything but a safetensors file: whoever reads the weights says what is wrong with them."""
    try:
        with safe_open(expand_user(path), "pt") as file:
            return file.metadata() or {}
    except (OSError, SafetensorError):
        return {}


def as_bytes(tensor: Tensor) -> Tensor:
    """The memory of a contiguous tensor."""
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


def _checksum(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> str:
    covered = {key: value for key, value in metadata.items() if key != CHECKSUM}
    digest = hashlib.sha256(json.dumps(covered, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, str(tensor.dtype), list(tensor.shape)]).encode())
        digest.update(as_bytes(tensor).numpy().data)
    return digest.hexdigest()
