"""Layers of independent weights: K′ = fan_in·σw²·E[x·x] + σb², and the result is Gaussian."""

from dataclasses import replace
from math import inf, log

import torch
from torch import Tensor

from skipscope.capture import LazyTensor
from skipscope.errors import UnsupportedError
from skipscope.graph.trained import structure
from skipscope.theory import constants, sitemaps
from skipscope.theory.field import Field, stack_kinds
from skipscope.theory.layout import Layout
from skipscope.theory.registry import Call, builtin
from skipscope.theory.signal import Signal
from skipscope.theory.tangent import derive


@builtin("linear", exact=True, enters=True)
def linear(input: Signal | Tensor, weight: Tensor, bias: Tensor | None = None, *, call: Call) -> Signal:
    return contract(input, weight, bias, call)


def contract(
    input: Signal | Tensor, weight: Tensor, bias: Tensor | None, call: Call, transposed: bool = False
) -> Signal:
    """Weights on the last axis. They are (out, in), or (in, out) if `transposed`."""
    if not isinstance(weight, Tensor) or weight.ndim != 2 or call.value_of(weight).varies:
        raise UnsupportedError("its weights are not one constant matrix")
    if isinstance(input, Tensor):
        layout = call.regular(-1)
        seen = constants.per_site(input, replace(layout, unit=_last_axis(input.shape)), call.plan).uncentred()
        if call.plan.tangents == "backward" and _fits_inputs(weight.T if transposed else weight, input):
            call.doubt = "its weights look trained"
    else:
        seen, layout = _seen_by_weights(input, call)
    return project(seen, layout, weight, bias, call, out_axis=int(transposed), unit_axis=-1)


def _fits_inputs(weight: Tensor, inputs: Tensor) -> bool:
    """Whether a first layer answers these inputs more strongly than independent draws could.

    This shows after far less training than anything in the weights alone does.
    """
    if isinstance(weight, LazyTensor):
        return False
    rows, points = weight.detach()[:1024].cpu().double(), inputs.flatten(0, -2)[:256].cpu().double()
    gram = points @ points.T
    gain = (points @ rows.T).square().sum() / (gram.trace() * rows.square().mean() * len(rows))
    error = (2 * gram.square().sum() / len(rows)).sqrt() / gram.trace()
    return bool(gain > 1 + 8 * error + 20 * error**2)


def _seen_by_weights(signal: Signal, call: Call) -> tuple[Field, Layout]:
    """The second moments, averaged along the last axis, and the result's layout."""
    seen, own = signal.pooled().uncentred(), signal.layout
    if own.batch.axis == len(own.shape) - 1:
        raise UnsupportedError("it mixes different inputs of the batch")
    if own.grid and own.unit_axes == (len(own.shape) - 1,) and own.kind.numel() == 1:
        layout = call.regular(-1)
        if layout.grid == own.grid:
            return seen, layout
    place = own.place
    if place.shape[-1] > 1:  # after flattening, each position has its own weights, like the taps of a filter
        patterns, index = place.flatten(0, -2).unique(dim=0, return_inverse=True)
        seen = replace(seen, near=None).tapped([sitemaps.Taps(patterns.T, own.places)])
        place = index.view(*place.shape[:-1], 1)
    unit = own.unit[..., :1].unique(return_inverse=True)[1] * call.shape[-1] + torch.arange(call.shape[-1])
    return seen, Layout(call.shape, call.batch, place, unit, torch.zeros([1] * place.ndim, dtype=torch.long))


def _last_axis(shape: tuple[int, ...]) -> Tensor:
    return torch.arange(max(2, shape[-1])).view([1] * (len(shape) - 1) + [-1])


def project(
    seen: Field,
    layout: Layout,
    weight: Tensor,
    bias: Tensor | None,
    call: Call,
    *,
    out_axis: int,
    unit_axis: int,
    fan_in: int | None = None,
) -> Signal:
    """Apply weights and a bias to `seen`, the zero-mean field of second moments averaged over the fan-in."""
    plan = call.plan
    fan_in = fan_in or weight.numel() // weight.shape[out_axis]
    powers = _row_powers(weight, out_axis, call)
    parts = _parts(powers, bias, call)
    fields = []
    for part in range(parts):
        var = powers.chunk(parts)[part].mean().item()
        field = seen.magnified(log(fan_in * var) / 2 if var else -inf)
        if plan.trains(weight):
            own = plan.learned(seen.covariance(), 2 * seen.log_scale + log(fan_in), var)
            field = replace(field, tangent=derive(field.shape, (field.tangent, None, 0), (own, None, 0)))
        if bias is not None:
            field += constants.per_unit(bias, layout.places, plan, part, parts)
        fields.append(field.normalised())
    if parts == 1:
        return Signal(layout, plan, fields[0])
    shape = [1] * len(layout.shape)
    shape[unit_axis] = -1
    kind = torch.arange(parts).repeat_interleave(layout.shape[unit_axis] // parts).view(shape)
    return Signal(replace(layout, kind=kind), plan, stack_kinds(fields))


def _row_powers(weight: Tensor, out_axis: int, call: Call) -> Tensor:
    """The mean square of each output unit's weights."""
    if isinstance(weight, LazyTensor):
        return weight.sample.double().square().mean().expand(weight.shape[out_axis])
    rows = weight.detach().movedim(out_axis, 0).flatten(1)
    if call.plan.tangents == "backward" and (found := structure(rows)):
        call.doubt = f"its weights look {found}"
    precision = torch.promote_types(rows.dtype, torch.float32)
    powers = torch.linalg.vector_norm(rows, dim=1, dtype=precision).cpu().double().square() / rows.shape[1]
    if not powers.isfinite().all():
        raise UnsupportedError("its weights are not finite")
    return powers


def _parts(powers: Tensor, bias: Tensor | None, call: Call) -> int:
    """Into how many unlike parts a fused projection falls, such as a gate with its own bias."""
    splits = ("chunk", "split", "getitem", "narrow", "tensor_split", "view", "reshape", "unflatten")
    if not any(user.op in splits for user in call.node.outputs[0].users):
        return 1

    def contrast(parts: int) -> float:
        if len(powers) % parts or len(powers) < 4 * parts:
            return 0
        tables = [
            each.view(parts, -1)
            for each in (powers.contiguous(), *([] if bias is None else [constants.numbers(bias)]))
            if each.numel() == len(powers)
        ]
        return max(
            (each.mean(1).var() * each.shape[1] / each.var(1).mean().clamp_min(1e-9 * each.square().mean()))
            .nan_to_num(0)
            .item()
            for each in tables
        )

    best = max((2, 3, 4), key=contrast)
    return best if contrast(best) > 30 else 1


@builtin("embedding", exact=True, enters=True)
def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    *_: object,
    call: Call,
    **__: object,
) -> Signal:
    """Equal tokens get equal vectors, and others independent ones: K = σ²·[same token]."""
    if not isinstance(input, Tensor) or not isinstance(weight, Tensor) or max_norm is not None:
        raise UnsupportedError("its ids or its table depend on the weights")
    layout, plan = call.regular(-1), call.plan
    ids = layout.per_input(input.cpu()[..., None])[: plan.inputs, ..., 0]
    spots = layout.spots[:-1]
    tokens = ids[:, *spots].flatten()
    present = torch.ones(len(tokens), dtype=torch.float64)
    if isinstance(weight, LazyTensor):
        var = _row_powers(weight, 0, call).mean().item()
        present = present if padding_idx is None else (tokens != padding_idx).double()
    else:
        powers = _row_powers(weight, 0, call)
        var, present = powers.sum().item() / max(1, int(powers.count_nonzero())), powers[tokens].sign()
    equal = (tokens[:, None] == tokens).double()[None]
    field = Field.of_covariance(0 * present[None], equal * present)
    if layout.coarse:
        following = ids.roll(-1, -1)[:, *spots].flatten()
        field = replace(field, near=(present * (following != tokens))[None])
    field = field.times(var**0.5)
    if plan.trains(weight):
        learns = equal if padding_idx is None else equal * (tokens != padding_idx)
        field = replace(field, tangent=plan.learned(learns, 0, var))
    return Signal(layout, plan, field)
