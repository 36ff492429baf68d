"""Recognises a tensor that still holds exactly what an initialiser wrote.

Statistics cannot tell a lightly trained tensor from a fresh one, but its last digits can. Every initialiser
leaves a pattern there, which survives copies and files, and which an update of a millionth destroys.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from skipscope._utils.devices import without_autocast
from skipscope.measurement.angles import as_real

NORMAL_BLOCK = 16
"""PyTorch makes normal numbers in blocks of this size."""
SMALLEST_SIZES = {"normal": NORMAL_BLOCK, "any uniform": 400}
"""The kinds of pattern that a smaller tensor may not show."""
_SAMPLE = 4096
_ROUNDING = 2.0**-24
"""The largest relative error of one operation in float32."""
_ROUND_NUMBER_BITS = 12
_FEWEST_FOR_SEARCH = 100
_FEWEST_BITS, _FEWEST_SEARCHED_BITS = 4, 10
_MOST_ROUNDINGS = 8  # those of a sine, its radius and a few later multiplications
_TAU_IN_FLOAT32 = 6.2831854820251465


class Pattern(NamedTuple):
    """What a tensor was recognised as."""

    kind: Literal["constant", "uniform", "any uniform", "normal", "orthogonal", "bounded"]
    bits: float
    """A trained tensor shows it by chance about once in 2 ** bits."""


def initial_pattern(tensor: Tensor, layer: Sequence[Tensor]) -> Pattern | None:
    """None if there is none. `layer` holds all the layer's parameters, whose shapes set the usual bounds."""
    if not is_dense_float(tensor := as_real(tensor)):
        return None
    flat = tensor.detach().flatten()
    if not flat.any():
        return Pattern("constant", math.inf)
    values = flat[:: math.ceil(len(flat) / _SAMPLE)].cpu().double()
    if not values.isfinite().all() or not values.any():
        return _orthogonal(tensor)  # the sample may miss all the ones of an identity
    if constant := _constant(values, most=2 if tensor.ndim < 2 else 1):
        return constant
    defaults = {each[0].numel() ** -0.5 for each in layer if each.ndim > 1 and each.numel()}
    bounds = defaults | _customary_bounds(tensor)
    is_float32 = torch.equal(values, values.float().double()) and not _is_half(values)
    pattern = (_drawn(flat, values, bounds) if is_float32 else None) or _orthogonal(tensor)
    if pattern or (is_float32 and tensor.device.type == "cpu"):
        return pattern  # a fresh draw would have shown its last digits
    return _bounded(values, defaults if len(layer) > 1 else bounds)


def _drawn(flat: Tensor, values: Tensor, bounds: set[float]) -> Pattern | None:
    """The last digits that PyTorch's generator leaves in float32. `values` is a sample of `flat`."""
    return _known_uniform(values, bounds) or _normal(flat) or _round_uniform(values) or _any_uniform(values)


def is_rounded_to_half(tensor: Tensor) -> bool:
    """Whether it holds varied numbers that are, or once were, in half precision."""
    if not is_dense_float(tensor):
        return False
    values = tensor.detach().flatten()[:64].cpu().double()
    return _is_half(values) and len(values.unique()) > 8


def is_dense_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.layout == torch.strided and tensor.numel() > 0


def _is_half(values: Tensor) -> bool:
    """Whether they have been rounded to half precision, which leaves the last 13 bits of a float32 zero."""
    return not (values.float().view(torch.int32) & 0x1FFF).any()


def _constant(values: Tensor, most: int) -> Pattern | None:
    """Round numbers, such as gains of 1."""
    distinct = values.unique()
    if len(distinct) > most:
        return None
    rounded = distinct.new_tensor([float(f"{each:.3g}") for each in distinct.tolist()])
    if not torch.equal(rounded.float(), distinct.float()):
        return Pattern("constant", 0) if len(values) > 3 * len(distinct) and _is_half(values) else None
    return Pattern("constant", _ROUND_NUMBER_BITS * len(values))


def _customary_bounds(weight: Tensor) -> set[float]:
    """Those of LeCun, He and Glorot."""
    if weight.ndim < 2:
        return set()
    fan_in, fan_out = weight[0].numel(), weight[:, 0].numel()
    return {math.sqrt(3 / fan_in), math.sqrt(6 / fan_in), math.sqrt(6 / (fan_in + fan_out))}


def _known_uniform(values: Tensor, bounds: set[float]) -> Pattern | None:
    """A uniform draw is one of 2²⁴ evenly spaced numbers, and near zero float32 has many more than that.

    A processor without a fused multiply-add rounds once more, before it subtracts the bound.
    """
    for bound in torch.tensor(sorted(bounds), dtype=torch.float32, device="cpu").tolist():
        step = 2 * bound * _ROUNDING
        draws = ((values / step).round() + values.new_tensor([-1, 0, 1])[:, None]) * step
        ways = draws.float(), (draws + bound).float() - bound
        if values.abs().max() <= bound and any((each == values).any(0).all() for each in ways):
            bits = _bits(_spacing(values[values != 0]) / step) - math.log2(len(ways) * len(bounds))
            # Numbers that all lie near the bound fit any step, and a draw has many smaller ones.
            return Pattern("uniform", max(bits, 0)) if bits > len(values) / 2 - 8 else None
    return None


def _round_uniform(values: Tensor) -> Pattern | None:
    """The same for a bound that is set by hand: 1, 2 or 5 times a power of ten."""
    largest = float(values.abs().max())
    unit = 10.0 ** math.floor(math.log10(largest))
    bound = next(each * unit for each in (1, 2, 5, 10, 20) if each * unit >= largest)
    found = _known_uniform(values, {bound})
    return Pattern("any uniform", found.bits) if found and found.bits > _FEWEST_SEARCHED_BITS else None


def _any_uniform(values: Tensor) -> Pattern | None:
    """The same for any bound, also after a multiplication. The step has to divide the smallest value."""
    sizes = values[values != 0].abs().sort().values
    if len(sizes) < _FEWEST_FOR_SEARCH or abs(sizes.mean() / sizes[-1] - 0.5) > 1.5 / math.sqrt(len(sizes)):
        return None
    most = min(math.ceil(2**25 * sizes[0] / sizes[-1]), 2**21)
    steps = sizes[0] / torch.arange(1, most + 1, dtype=torch.float64, device="cpu")

    def fits(multiples: Tensor) -> Tensor:
        return (multiples - multiples.round()).abs() <= 4 * _ROUNDING * multiples

    for size in sizes[1:32]:
        steps = steps[fits(size / steps)]
    if not len(steps) or not fits(multiples := sizes / steps[0]).all():
        return None
    is_quantised = multiples[-1] < 2**22
    bits = _bits(8 * _ROUNDING * multiples) - math.log2(most)
    return None if is_quantised or bits < _FEWEST_SEARCHED_BITS else Pattern("any uniform", bits)


def _normal(flat: Tensor) -> Pattern | None:
    """Box and Muller's method makes r·cos θ and r·sin θ, eight places apart, from one of 2²⁴ angles θ.

    The angle does not depend on the scale. The last block is made afresh if it overlaps the one before.
    """
    if len(flat) < NORMAL_BLOCK:
        return None
    whole = flat[: (len(flat) // NORMAL_BLOCK - 1) * NORMAL_BLOCK].view(-1, NORMAL_BLOCK)
    sample = whole[:: math.ceil(whole.numel() / _SAMPLE) or 1]
    x, y = torch.cat([sample, flat[None, -NORMAL_BLOCK:]]).cpu().double().chunk(2, 1)
    angles = torch.atan2(y, x)[x * y != 0] % math.tau
    if not len(angles):
        return None
    # Processors differ in whether they round 2π to float32 first.
    steps = angles.new_tensor([math.tau, _TAU_IN_FLOAT32])[:, None, None] * _ROUNDING
    neighbours = angles.new_tensor([-1, 0, 1])[:, None]
    nearest = (((angles / steps).round() + neighbours) * steps).float()
    rounding = _ROUNDING * (angles.sin() * angles.cos()).abs() + 1e-15
    error = ((angles - nearest).abs() / rounding).amin(1).amax(1).min().clamp(min=1)
    bits = _bits(2 * error * rounding / _spacing(angles).clamp(min=math.tau * _ROUNDING)) - 2
    return Pattern("normal", bits) if error < _MOST_ROUNDINGS and bits > _FEWEST_BITS else None


def _orthogonal(tensor: Tensor) -> Pattern | None:
    """Orthonormal rows or columns, times a gain. That includes the identity."""
    if tensor.ndim < 2:
        return None
    matrix = tensor.detach().flatten(1)
    matrix = matrix if len(matrix) <= matrix.shape[1] else matrix.T
    rows = matrix[:: math.ceil(len(matrix) / 32)].cpu().double()
    with without_autocast(rows.device):
        products = rows @ rows.T
    # A single row is orthogonal whatever it holds, so its gain has to be 1.
    squared_gain = products.diagonal().mean() if len(rows) > 1 else 1
    errors = products / squared_gain - torch.eye(len(rows), device="cpu")
    return Pattern("orthogonal", 8 + 8 * errors.numel()) if errors.abs().max() < 32 * _ROUNDING else None


def _bounded(values: Tensor, bounds: set[float]) -> Pattern | None:
    """Where the last digits say nothing: it fills a customary range, and has nowhere left it.

    That is weak evidence however large the tensor, since the smallest updates go unseen.
    """
    slack = 2**-8  # the rounding of bfloat16
    largest = float(values.abs().max())
    fills = any(1 - slack - 12 / len(values) <= largest / bound <= 1 + slack for bound in bounds)
    return Pattern("bounded", min(len(values) / 8, 3)) if fills else None


def _spacing(values: Tensor) -> Tensor:
    """The distance from each to the next float32."""
    return 2 * _ROUNDING * values.abs().log2().floor().exp2()


def _bits(chances: Tensor) -> float:
    return -float(chances.clamp(max=1).log2().sum())
