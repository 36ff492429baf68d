"""Lets the theory's states be passed to PyTorch's functions, and gives them a tensor's methods."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.overrides import handle_torch_function

from skipscope.errors import UnsupportedError


def _method(name: str) -> Callable[..., Any]:
    def method(self: "TensorLike", *args: Any, **kwargs: Any) -> Any:
        return handle_torch_function(getattr(Tensor, name), (self,), self, *args, **kwargs)

    return method


def _methods(*operators: str) -> list[Callable[..., Any]]:
    return [_method(f"__{name}__") for name in operators]


class TensorLike:
    """While a user's rule runs, a `Decomposition` takes each of these calls."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise UnsupportedError(f"{func.__name__} takes a Signal only inside a function passed to `rule`")

    __getitem__, __setitem__, __abs__ = _methods("getitem", "setitem", "abs")
    __add__, __radd__, __mul__, __rmul__, __matmul__ = _methods("add", "radd", "mul", "rmul", "matmul")
    __truediv__, __rtruediv__, __pow__, __rpow__ = _methods("truediv", "rtruediv", "pow", "rpow")
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = _methods("lt", "le", "gt", "ge", "eq", "ne")
    __hash__ = object.__hash__

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or hasattr(type(self), name) or not hasattr(Tensor, name):
            return object.__getattribute__(self, name)
        if callable(member := getattr(Tensor, name)):
            return partial(_method(name), self)
        return handle_torch_function(member.__get__, (self,), self)
