"""Matrix products, which are layers of weights or steps of attention according to their operands."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from skipscope.errors import UnsupportedError
from skipscope.theory import constants
from skipscope.theory.attention_scores import AttentionScores, attend
from skipscope.theory.registry import RuleCall, builtin
from skipscope.theory.rules.attention import dot_products
from skipscope.theory.rules.linear import contract
from skipscope.theory.signal import Signal


@builtin("matmul", "mm", "bmm", exact=True, accepts_tensors=True)
def matmul(input: Any, other: Any = None, mat2: Any = None, *, call: RuleCall) -> Signal | AttentionScores:
    other = mat2 if other is None else other
    if isinstance(other, Tensor) and not isinstance(input, AttentionScores):
        return contract(input, other, None, call, transposed=True)
    if isinstance(other, Signal) and isinstance(input, AttentionScores) and input.normalised:
        call.exact = False
        return attend(input, other, call.shape)
    if isinstance(other, Signal) and isinstance(input, Signal) and len(other.shape) > 1:
        *leading, rows, columns = range(len(other.shape))
        return dot_products(input, other.permuted([*leading, columns, rows]))
    raise UnsupportedError("it is neither a layer of weights nor a step of softmax attention")


@builtin("addmm", exact=True, accepts_tensors=True)
def addmm(input: Tensor, mat1: Signal | Tensor, mat2: Tensor, *, call: RuleCall) -> Signal:
    if not isinstance(input, Tensor) or input.ndim > 1:
        raise UnsupportedError("what it adds is not a bias")
    return contract(mat1, mat2, input, call, transposed=True)


@builtin("baddbmm", exact=True)
def baddbmm(
    input: Tensor, batch1: Signal, batch2: Signal, *, beta: float = 1, alpha: float = 1, call: RuleCall
) -> AttentionScores:
    scores = matmul(batch1, batch2, call=call)
    if not isinstance(scores, AttentionScores) or not isinstance(input, Tensor):
        raise UnsupportedError("it does not add a mask to attention scores")
    return replace(scores, scale=alpha, bias=beta * constants.numbers(input).float() if beta else scores.bias)


@builtin("einsum", exact=True, accepts_tensors=True)
def einsum(equation: str, *operands: Any, call: RuleCall) -> Signal | AttentionScores:
    """Products of two operands over one index."""
    operands = tuple(operands[0]) if isinstance(operands[0], (list, tuple)) else operands
    terms, _, result = equation.replace(" ", "").partition("->")
    if len(operands) != 2 or not result:
        raise UnsupportedError("only a product of two operands with a stated result has a rule")
    first, second = operands
    left, right = (
        term.replace("...", "0123456789"[: len(each.shape) - len(term) + 3])
        for term, each in zip(terms.split(","), operands, strict=True)
    )
    result = result.replace("...", "0123456789"[: len(call.shape) - len(result) + 3])
    summed = "".join(set(left) & set(right) - set(result))
    if (
        isinstance(second, Tensor)
        and left == result[:-1] + summed
        and sorted(right) == sorted(summed + result[-1])
    ):
        return contract(first, second, None, call, transposed=right[0] == summed)
    if isinstance(first, Signal) and isinstance(second, Signal) and len(summed) == 1:
        queries, keys = result[:-1] + summed, result[:-2] + result[-1] + summed
        if sorted(queries) == sorted(left) and sorted(keys) == sorted(right):
            return dot_products(_reordered(first, left, queries), _reordered(second, right, keys))
    attends = isinstance(first, AttentionScores) and first.normalised
    if attends and isinstance(second, Signal) and left[-1] == summed:
        values = left[:-2] + summed + "".join(set(right) - set(left))
        if sorted(values) == sorted(right):
            call.exact = False
            value = _reordered(second, right, values)
            mixed = attend(first, value, (*first.shape[:-1], value.shape[-1]))
            return _reordered(mixed, left[:-1] + values[-1], result)
    raise UnsupportedError("it is neither a layer of weights nor a step of softmax attention")


def _reordered(signal: Signal, indices: str, wanted: str) -> Signal:
    return signal.permuted([*map(indices.index, wanted)])
