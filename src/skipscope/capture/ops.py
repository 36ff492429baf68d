"""One name for each operator, however it was spelled, and the kinds of operator."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from torch import Tensor


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


COPIES = _names(
    "identity contiguous clone detach data to type type_as float double half bfloat16 cpu cuda requires_grad"
)
"""Return the same numbers in the same places."""

RESHAPES = _names("view reshape view_as reshape_as flatten unflatten squeeze unsqueeze ravel")
VIEWS = _names(
    "permute transpose t T mT movedim swapaxes getitem select narrow expand expand_as broadcast_to "
    "unbind chunk split split_with_sizes tensor_split unfold"
)
MOVES = (
    COPIES
    | RESHAPES
    | VIEWS
    | _names(
        "roll flip rot90 repeat tile repeat_interleave index_select gather pad "
        "pixel_shuffle pixel_unshuffle channel_shuffle"
    )
)
"""Rearrange, repeat or leave out the numbers of one tensor."""

ELEMENTWISE = _names(
    "add sub rsub mul div rdiv neg pow rpow square sqrt rsqrt reciprocal exp exp2 expm1 log log1p abs sign "
    "sin cos atan sinh cosh asinh erf erfc clamp clamp_min clamp_max maximum minimum lerp addcmul where "
    "masked_fill gt ge lt le relu relu6 leaky_relu prelu elu selu celu gelu silu mish softplus softsign "
    "tanh sigmoid log_sigmoid hardtanh hardsigmoid hardswish hardshrink softshrink tanhshrink threshold"
)
REDUCTIONS = _names("mean sum var std var_mean std_mean norm vector_norm amax amin max min logsumexp")
SCATTERS = _names("index_add index_reduce scatter_add scatter_reduce")
PRODUCTS = _names("matmul mm bmm baddbmm einsum")

READS_NOTHING = _names(
    "zeros_like ones_like empty_like full_like rand_like randn_like "
    "new new_zeros new_ones new_empty new_full new_tensor"
)
"""Use a tensor's shape, type or device, but not its numbers."""
READS_FIRST = _names("to type_as expand_as view_as reshape_as")
QUERIES = _names("shape size dim ndim dtype device numel stride is_contiguous is_floating_point")
FROM_PYTHON = _names("tensor as_tensor asarray")
RECURRENT = _names("lstm gru rnn_tanh rnn_relu")
SEQUENCES = RECURRENT | {"multi_head_attention_forward"}

_WRITING = _names(
    "__setitem__ __set__ __iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ipow__ __iand__ __ior__"
)
_SPELLINGS = {
    **dict.fromkeys(["iadd", "radd"], "add"),
    **dict.fromkeys(["isub", "subtract"], "sub"),
    **dict.fromkeys(["imul", "rmul", "multiply"], "mul"),
    **dict.fromkeys(["truediv", "itruediv", "idiv", "divide", "true_divide"], "div"),
    **dict.fromkeys(["concat", "concatenate"], "cat"),
    "rtruediv": "rdiv",
    "ipow": "pow",
    "negative": "neg",
    "absolute": "abs",
    "clip": "clamp",
    "expit": "sigmoid",
    "logsigmoid": "log_sigmoid",
    "arctan": "atan",
    "moveaxis": "movedim",
    "swapdims": "swapaxes",
}


@lru_cache(maxsize=4096)
def op_name(func: Callable[..., Any]) -> str:
    """The name shared by an operator's function, method, in-place and symbolic forms."""
    name = getattr(func, "__name__", "unknown")
    if name == "__get__":  # a property, such as `x.T`
        name = func.__self__.__name__  # type: ignore[attr-defined]
    elif name == "__set__":
        name = f"set_{func.__self__.__name__}"  # type: ignore[attr-defined]
    name = name.split(".")[0].strip("_").removeprefix("linalg_").removeprefix("special_")
    return _SPELLINGS.get(name, name)


def overloaded(op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """The operator that a call means, where one name stands for two that have nothing in common."""
    if op == "where" and len(args) + len(kwargs) == 1:
        return "nonzero"
    if op in ("max", "min") and isinstance(args[1] if len(args) > 1 else kwargs.get("other"), Tensor):
        return f"{op}imum"
    return op


def only_moves(op: str) -> bool:
    """Whether an operator cannot carry a row. An "identity" is made to carry one."""
    return op in MOVES and op != "identity"


def outputs(op: str, args: tuple[Any, ...], result: Any) -> list[Tensor]:
    """The tensors that a call has made."""
    made = args[0] if op == "setitem" else result
    return [each for each in (made if isinstance(made, tuple | list) else [made]) if isinstance(each, Tensor)]


def written(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """The tensor that a call is about to overwrite, if any."""
    name = getattr(func, "__name__", "")
    if name in _WRITING or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace"):
        target = args[0] if args else next(iter(kwargs.values()), None)
    elif name in ("embedding", "embedding_bag") and kwargs.get("max_norm") is not None:
        target = args[1]
    else:
        target = kwargs.get("out")
    changes_flag = op_name(func) in ("requires_grad", "set_requires_grad")
    return target if isinstance(target, Tensor) and not changes_flag else None
