"""Checkpoints from before PyTorch 1.6, such as torchvision's COCO weights.

`torch.load(weights_only=True)` opens these in torch 2.14, but not since PyTorch's change #204437.
A file is five pickles (a magic number, a version, the writer's system, the content and the keys of its
storages), then each storage's bytes.
"""

import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor


def _view(storage: Tensor, start: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any) -> Tensor:
    return storage.as_strided(shape, strides, start)


_ALLOWED: dict[str, Any] = {
    "collections.OrderedDict": OrderedDict,
    "torch._utils._rebuild_tensor": _view,
    "torch._utils._rebuild_tensor_v2": _view,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ByteStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
}


class _TensorUnpickler(pickle.Unpickler):
    """Builds tensors and plain containers, and nothing else. The tensors may take `max_bytes` bytes."""

    def __init__(self, file: BinaryIO, max_bytes: int = 0) -> None:
        super().__init__(file, encoding="utf-8")
        self.max_bytes = max_bytes
        self.storages: dict[str, Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _ALLOWED:
            raise pickle.UnpicklingError(f"GLOBAL {module}.{name}")
        return _ALLOWED[f"{module}.{name}"]

    def persistent_load(self, saved: Any) -> Tensor:
        _, dtype, key, _, length, view = saved
        if key not in self.storages:
            self.max_bytes -= length * dtype.itemsize
            if self.max_bytes < 0:
                raise EOFError("it is cut short")
            self.storages[key] = torch.zeros(length, dtype=dtype)
        if view is not None:
            raise ValueError("it is from before PyTorch 0.4")
        return self.storages[key]


def read_legacy(path: Path) -> Any:
    with path.open("rb") as file:
        if _TensorUnpickler(file).load() != torch.serialization.MAGIC_NUMBER:
            raise pickle.UnpicklingError
        for _ in range(2):
            _TensorUnpickler(file).load()
        reader = _TensorUnpickler(file, path.stat().st_size)
        content = reader.load()
        for key in _TensorUnpickler(file).load():
            storage = reader.storages[key]
            file.read(8)  # its length, again
            if file.readinto(storage.view(torch.uint8).numpy().data) != storage.nbytes:
                raise EOFError("it is cut short")
    return content
