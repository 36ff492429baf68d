"""Attention, as one operator or written out step by step."""

from dataclasses import replace
from math import inf
from typing import Any

import torch
from torch import Tensor

from skipscope.errors import UnsupportedError
from skipscope.graph import ops
from skipscope.graph.layers import dropout_rate
from skipscope.theory import constants
from skipscope.theory.attention_scores import AttentionScores, attend
from skipscope.theory.registry import RuleCall, builtin
from skipscope.theory.signal import Signal


@builtin("scaled_dot_product_attention", exact=False)
def attention(
    query: Signal,
    key: Signal,
    value: Signal,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    call: RuleCall,
) -> Signal:
    if isinstance(attn_mask, Signal) or not (isinstance(key, Signal) and isinstance(value, Signal)):
        raise UnsupportedError("its mask depends on the weights, or its keys do not depend on the inputs")
    if isinstance(query, Tensor):
        query = key.from_tensor(query)
    scores = dot_products(query, key)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None:
        bias = torch.where(attn_mask, 0.0, -inf) if attn_mask.dtype == torch.bool else _floats(attn_mask)
        scores = replace(scores, bias=bias)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    return attend(replace(scores, scale=scale, dropout=dropout_p), value, call.shape)


def dot_products(query: Signal, key: Signal) -> AttentionScores:
    """q·kᵀ"""
    if len(query.shape) != len(key.shape) or len(query.shape) < 3:
        raise UnsupportedError("it is not attention between the positions of each input")
    if query.lineage.overlaps(key.lineage):
        raise UnsupportedError("its queries and keys are made from the same units")
    return AttentionScores(query, key, torch.zeros(()), (*query.shape[:-1], key.shape[-2]))


def on_scores(*args: Any, call: RuleCall, **kwargs: Any) -> AttentionScores:
    """Any step between q·kᵀ and the product with the values."""
    op = call.node.op
    scores = next(operand for operand in call.operands.values() if isinstance(operand, AttentionScores))
    others = [_floats(each) if isinstance(each, Tensor) else each for each in args if each is not scores]
    if sum(not isinstance(operand, Tensor) for operand in call.operands.values()) > 1:
        raise UnsupportedError("it combines attention scores with another signal")
    if op in ops.COPIES:
        return scores
    if op in ops.RESHAPES or (op == "expand" and call.shape == scores.shape):
        return scores.reshaped(call.shape)
    if scores.normalised:
        if op == "dropout":
            kept = 1 - dropout_rate(call.node)
            return replace(scores, dropout=1 - (1 - scores.dropout) * max(kept, 1e-9))
    elif op == "softmax" and call.node.arg(1, "dim", kwargs.get("dim")) in (-1, len(call.shape) - 1):
        return replace(scores, normalised=True)
    elif op == "mul" or (op == "div" and args[0] is scores):
        factor = constants.single_number(others[0]) if isinstance(others[0], Tensor) else others[0]
        if factor:
            factor = factor if op == "mul" else 1 / factor
            cap = scores.cap and scores.cap * factor
            return replace(scores, scale=scores.scale * factor, bias=scores.bias * factor, cap=cap)
    elif op == "tanh" and scores.cap is None and not scores.bias.any():
        return replace(scores, cap=1.0)
    elif op == "add":
        return replace(scores, bias=scores.bias + others[0])
    elif op == "masked_fill":
        fill = call.node.arg(2, "value") if len(others) < 2 else others[1]
        return replace(scores, bias=torch.where(others[0].bool(), fill, scores.bias))
    elif op == "where" and args[1] is scores:
        return replace(scores, bias=torch.where(others[0].bool(), scores.bias, others[1]))
    raise UnsupportedError("attention scores have no rule for it")


def _floats(tensor: Tensor) -> Tensor:
    return constants.numbers(tensor).float()
