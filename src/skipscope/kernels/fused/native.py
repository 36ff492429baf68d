"""Runs a program on the CPU. Every inner loop is over one short, contiguous vector.

A few hundred pairs go through all layers before the next are touched, so the work stays in the cache.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from skipscope.kernels.fused.expressions import Op
from skipscope.theory.gaussian.marginal import Array

ALL, UPPER, DIAGONAL = range(3)
SCATTERED = 1 << 40
EQUAL = 1 - 2.0**-47
"""A correlation above this is 1 but for rounding, which arccos would magnify to 1e-8."""

Integers = NDArray[np.int64]

_GRAM, _SUM, _PRODUCT, _SCALED, _ARC_COSINE, _SERIES, _LOOKUP, _CONV, _POOL = map(int, Op)
# Nothing here allocates, and without `_nrt` no slice costs an atomic count that threads would contend for.
_OPTIONS = {"_nrt": False, "nogil": True, "error_model": "numpy", "fastmath": {"contract", "nnan", "nsz"}}
_inlined = njit(forceinline=True, **_OPTIONS)

# θ / sin θ as a polynomial in 2·cos θ − 1, to 1e-14 for θ up to π/2.
_ANGLES = np.arccos((np.polynomial.chebyshev.chebpts1(18) + 1) / 2)
_ARC = tuple(np.polyfit(2 * np.cos(_ANGLES) - 1, _ANGLES / np.sin(_ANGLES), 17).tolist())


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    try:
        return njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # no folder for the cache is writable, so each process compiles for itself
        return njit(**_OPTIONS)(function)


@_compiled
def run(
    code: Integers,
    affine: Array,
    indices: Integers,
    weights: Array,
    registers: Array,
    left: Array,
    right: Array,
    grams: Array,
    out: Array,
    pooled: bool,
    lanes: int,
    pairs: int,
    thread: int,
    threads: int,
) -> None:
    """This thread's part of the tile. A register is (positions, positions if `pooled` else lanes)."""
    columns = len(right) if pooled else right.shape[1]
    flat, turn = right.reshape(-1), 0
    for block in range(0, columns, lanes):
        for a in range(len(left)):
            b = block if pairs == ALL else max(block, a - a % min(lanes, 8))
            width = min(block + lanes, columns) - b
            if width <= 0 or (pairs == DIAGONAL and block != a):
                continue
            turn += 1
            if turn % threads != thread:
                continue
            for index in range(len(code)):
                op, target, first, second, positions, old, start, count, numbers = code[index]
                span = positions if pooled else width
                x, result, extra = registers[first], registers[target], registers[target + 1]
                scale, shift = affine[index, 0], affine[index, 1]
                if op == _GRAM:
                    _set(result, grams[start, a, b : b + width], scale, 0.0)
                elif op in (_SUM, _PRODUCT):
                    _combine(result[: positions * span], x, registers[second], affine[index], op == _SUM)
                elif op in (_CONV, _POOL):
                    size = count * positions
                    offsets = indices[start : start + size + count], weights[numbers : numbers + size]
                    _spatial(
                        result, extra, x, scale, shift, *offsets, positions, old, width, pooled, op == _POOL
                    )
                else:
                    for position in range(positions):
                        row, at = start + position, position * span
                        origin = b * right.shape[1] + start if pooled else row * columns + b
                        stride = positions if pooled else positions * columns
                        rows = left[a, row:], positions, flat[origin:], stride
                        vectors = result[at : at + span], extra[at:], x[at:]
                        _pointwise(op, *vectors, scale, shift, *rows, count, weights[numbers:], old)
            result, positions = registers[code[-1, 1]], code[-1, 4]
            if pairs == DIAGONAL:
                for position in range(positions):
                    out[a, position] = result[position * (positions + 1)]
            else:
                _set(out[a, b:], result[:width], 1.0, 0.0)


@_compiled
def mirror(matrix: Array) -> None:
    """Copy the upper triangle to the lower."""
    for top in range(0, len(matrix), 32):
        for side in range(0, top + 1, 32):
            for row in range(top, min(top + 32, len(matrix))):
                for column in range(side, min(side + 32, row)):
                    matrix[row, column] = matrix[column, row]


@_inlined
def _pointwise(
    op: int,
    out: Array,
    extra: Array,
    x: Array,
    scale: float,
    shift: float,
    left: Array,
    step: int,
    right: Array,
    stride: int,
    rows: int,
    numbers: Array,
    pieces: int,
) -> None:
    """One point against a vector of points. Their row n is `left[n * step]` and `right[n * stride :]`."""
    if op == _SERIES:
        _series(out, extra, x, scale, shift, left, step, right, stride, rows)
        return
    scale, shift = scale * left[0], shift * left[0]
    if op == _SCALED:
        _scaled(out, x, scale, shift, right[(rows - 1) * stride :])
    elif op == _ARC_COSINE:
        _arc_cosine(out, extra, x, scale, shift, left[step], right, right[stride:], numbers[0], numbers[1])
    else:
        _lookup(out, extra, x, scale, shift, left[step], right, right[stride:], numbers, pieces)


@_inlined
def _set(out: Array, x: Array, scale: float, shift: float) -> None:
    for j in range(len(x)):
        out[j] = scale * x[j] + shift


@_inlined
def _combine(out: Array, x: Array, y: Array, affine: Array, add: bool) -> None:
    a, b, c, d = affine[0], affine[1], affine[2], affine[3]
    if add:
        for j in range(len(out)):
            out[j] = a * x[j] + (c * y[j] + (b + d))
    else:
        for j in range(len(out)):
            out[j] = (a * x[j] + b) * (c * y[j] + d)


@_inlined
def _scaled(out: Array, x: Array, scale: float, shift: float, right: Array) -> None:
    for j in range(len(out)):
        out[j] = (scale * x[j] + shift) * right[j]


@_inlined
def _snapped(correlation: float) -> float:
    return 1.0 if correlation > EQUAL else -1.0 if correlation < -EQUAL else correlation


@_inlined
def _sine_and_arcsine(c: float) -> tuple[float, float]:
    """√(1 − c²) and arcsin c, for one square root."""
    size, k = abs(c), _ARC
    sine, t = np.sqrt((1 - size) * (1 + size)), 2 * size - 1
    s = t * t
    odd = ((((((k[0] * s + k[2]) * s + k[4]) * s + k[6]) * s + k[8]) * s + k[10]) * s + k[12]) * s + k[14]
    even = ((((((k[1] * s + k[3]) * s + k[5]) * s + k[7]) * s + k[9]) * s + k[11]) * s + k[13]) * s + k[15]
    return sine, np.copysign(np.pi / 2 - sine * ((odd * s + k[16]) * t + (even * s + k[17])), c)


@_inlined
def _arc_cosine(
    out: Array,
    slopes: Array,
    x: Array,
    scale: float,
    shift: float,
    std: float,
    inverses: Array,
    stds: Array,
    odd: float,
    even: float,
) -> None:
    even *= 2 / np.pi
    for j in range(len(out)):
        c = _snapped((scale * x[j] + shift) * inverses[j])
        sine, arcsine = _sine_and_arcsine(c)
        slope = odd + even * arcsine
        slopes[j] = slope
        out[j] = (slope * c + even * sine) * (std * stds[j])


@_inlined
def _lookup(
    out: Array,
    coordinates: Array,
    x: Array,
    scale: float,
    shift: float,
    std: float,
    inverses: Array,
    stds: Array,
    cubics: Array,
    pieces: int,
) -> None:
    for j in range(len(out)):
        arcsine = _sine_and_arcsine(_snapped((scale * x[j] + shift) * inverses[j]))[1]
        coordinates[j] = (np.pi / 2 - arcsine) * (pieces / np.pi)
    for j in range(len(out)):
        piece = max(0, min(int(coordinates[j]), pieces - 1))
        t, at = coordinates[j] - piece, 4 * piece
        value = ((cubics[at] * t + cubics[at + 1]) * t + cubics[at + 2]) * t + cubics[at + 3]
        out[j] = value * (std * stds[j])


@_inlined
def _series(
    out: Array,
    c: Array,
    x: Array,
    scale: float,
    shift: float,
    left: Array,
    step: int,
    right: Array,
    stride: int,
    terms: int,
) -> None:
    """By Horner's rule, four terms to a pass, and only as far as this vector's correlations need."""
    largest = 0.01
    for j in range(len(out)):
        c[j] = _snapped(scale * x[j] + shift)
        largest = max(largest, abs(c[j]))
        out[j] = 0
    if largest < 1:
        terms = min(terms, int(-32 / np.log(largest)) // 4 * 4 + 4)
    while terms % 4:
        terms -= 1
        a0, b0 = left[terms * step], right[terms * stride :]
        for j in range(len(out)):
            out[j] = out[j] * c[j] + a0 * b0[j]
    for n in range(terms - 4, -1, -4):
        a0, a1, a2, a3 = left[n * step], left[(n + 1) * step], left[(n + 2) * step], left[(n + 3) * step]
        b0, b1 = right[n * stride :], right[(n + 1) * stride :]
        b2, b3 = right[(n + 2) * stride :], right[(n + 3) * stride :]
        for j in range(len(out)):
            t = c[j]
            out[j] = (((out[j] * t + a3 * b3[j]) * t + a2 * b2[j]) * t + a1 * b1[j]) * t + a0 * b0[j]


@_compiled
def _spatial(
    out: Array,
    mixed: Array,
    x: Array,
    scale: float,
    shift: float,
    index: Integers,
    weights: Array,
    new: int,
    old: int,
    width: int,
    pooled: bool,
    pool: bool,
) -> None:
    """`index` and `weights` are (offsets, new), flattened. `index` ends with the shift of each offset."""
    offsets = len(weights) // new
    span, old_span = (new, old) if pooled else (width, width)
    for position in range(new):
        row = out[position * span : (position + 1) * span]
        total = mixed[:old] if pool else row
        row[:] = 0
        total[:] = 0
        for offset in range(offsets):
            at = offset * new
            weight = weights[at + position]
            if weight == 0:
                continue
            source, distance = x[index[at + position] * old_span :], index[offsets * new + offset]
            if pool or not pooled:
                weight *= 1 if pool else weight
                a, b = weight * scale, weight * shift
                for j in range(len(total)):
                    total[j] += a * source[j] + b
            elif distance == SCATTERED:
                _gather(row, source, weight * scale, weight * shift, index[at:], weights[at:])
            else:
                first, a, b = max(0, -distance), weight * scale, weight * shift
                into = row[first : min(new, old - distance)]
                values, factors = source[first + distance :], weights[at + first :]
                for j in range(len(into)):
                    into[j] += factors[j] * (a * values[j] + b)
        if pool:
            for offset in range(offsets):
                _gather(row, total, 1.0, 0.0, index[offset * new :], weights[offset * new :])


@_inlined
def _gather(out: Array, x: Array, scale: float, shift: float, index: Integers, weights: Array) -> None:
    for j in range(len(out)):
        out[j] += weights[j] * (scale * x[np.uint64(index[j])] + shift)
