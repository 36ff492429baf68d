"""One name for each operator, however it was spelled, and the kinds of operator."""

from collections.abc import Callable
from functools import cache
from typing import Any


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
SUMS = _names("add lerp addcmul")
REDUCTIONS = _names("mean sum var std var_mean std_mean norm vector_norm amax amin max min logsumexp")
DISTANCES = _names("pow square abs norm vector_norm")
"""These make a distance of a difference."""
SCATTERS = _names("index_add index_reduce scatter_add scatter_reduce")
LOOKUPS = _names("getitem index_select gather take take_along_dim")
TAKE_POSITIONS = SCATTERS | _names(
    "scatter setitem index_put index_copy index_fill put embedding_bag segment_reduce unknown"
)
"""These are given positions in a tensor whose size may follow that of the batch."""
PRODUCTS = _names("matmul mm bmm baddbmm einsum")

READS_NOTHING = _names(
    "zeros_like ones_like empty_like full_like rand_like randn_like "
    "new new_zeros new_ones new_empty new_full new_tensor"
)
"""Use a tensor's shape, type or device, but not its numbers."""
UNINITIALISED = _names("empty empty_like empty_strided new_empty new_empty_strided")
READS_FIRST = _names("to type_as expand_as view_as reshape_as")
QUERIES = _names("shape size dim ndim dtype device numel stride is_contiguous is_floating_point")
TO_PYTHON = _names("numpy tolist array")
NEVER_RECORDED = QUERIES | READS_NOTHING | TO_PYTHON | _names("apply item multi_head_attention_forward")
"""These give no signal, or are recorded as the operators that they call."""
FROM_PYTHON = _names("tensor as_tensor asarray")
RECURRENT = _names("lstm gru rnn_tanh rnn_relu")
SEQUENCES = RECURRENT | {"multi_head_attention_forward"}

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


def op_name(func: Callable[..., Any]) -> str:
    """The name shared by an operator's function, method, in-place and symbolic forms."""
    name = getattr(func, "__name__", "unknown")
    if name in ("__get__", "__set__"):  # a property, such as `x.T`
        descriptor = func.__self__  # type: ignore[attr-defined]
        name = ("set_" if name == "__set__" else "") + getattr(descriptor, "fget", descriptor).__name__
    return canonical_name(name)


@cache  # by name, since aliases such as `torch.mm` and `torch.spmm` are equal as functions
def canonical_name(name: str) -> str:
    name = name.split(".")[0].strip("_").removeprefix("linalg_").removeprefix("special_")
    return _SPELLINGS.get(name, name)


CLASS_LOSSES = "cross_entropy", "nll_loss"


def is_loss(op: str) -> bool:
    return op.endswith(("_loss", "entropy", "_with_logits")) or op == "kl_div"


def only_moves(op: str) -> bool:
    """Whether an operator cannot carry a row. An "identity" is made to carry one."""
    return op in MOVES and op != "identity"


DOMAINS = {
    **dict.fromkeys(["log", "log2", "log10", "log1p", "xlogy", "logit"], "logarithm"),
    **dict.fromkeys(["sqrt", "rsqrt", "pow", "std", "norm", "vector_norm"], "root"),
    **dict.fromkeys(["div", "rdiv", "reciprocal"], "division"),
    **dict.fromkeys(["acos", "arccos", "asin", "arcsin", "atanh"], "inverse"),
    **dict.fromkeys(["exp", "expm1"], "exponential"),
    "mean": "mean",
}
"""The operators that can make NaN or infinity of finite numbers, each with its kind."""
