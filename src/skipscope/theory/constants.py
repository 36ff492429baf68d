"""Known tensors as states: biases, gains, position tables, masks and the inputs themselves."""

from dataclasses import replace
from math import prod, sqrt

import torch
from torch import Tensor

from skipscope.capture import LazyTensor
from skipscope.capture.lazy_init.tensor import entries
from skipscope.theory.context import Context
from skipscope.theory.lineage import Lineage
from skipscope.theory.signal_layout import SignalLayout, neighbours
from skipscope.theory.state import GaussianState

_SIGNIFICANT_MEAN = 4.5  # standard errors: a zero-mean sample exceeds this about 7 times in a million
_UNEVEN = 0.5  # the spread of the units' variances over their mean, beyond that of a sample
_FEWEST_FOR_VARIANCE = 5  # with fewer values, the mean cannot be separated from the variance


def numbers(tensor: Tensor) -> Tensor:
    """A tensor's numbers in float64. For one that was never allocated, a draw from its distribution."""
    return _allocated(tensor).cpu().double()  # in this order, since a device may have no float64


def _allocated(tensor: Tensor) -> Tensor:
    return (tensor.materialise() if isinstance(tensor, LazyTensor) else tensor).detach()


def single_number(tensor: Tensor) -> float | None:
    """The number that fills a tensor, if one does."""
    values = entries(tensor).detach()
    low, high = map(float, (values if values.is_floating_point() else values.long()).aminmax())
    return low if low == high else None


def fingerprint(tensor: Tensor) -> str:
    """Equal for tensors that are copies of each other, up to their sign and any axes that repeat them."""
    return str(hash(tuple(numbers(tensor).abs().unique().tolist())))


def mean_and_variance(values: Tensor) -> tuple[float, float]:
    """Estimates for the distribution behind the values. A mean that is not significant counts as zero."""
    var, mean = map(float, torch.var_mean(values, correction=0))
    significant = abs(mean) * sqrt(values.numel()) > _SIGNIFICANT_MEAN * sqrt(var)
    return (mean, var) if significant else (0.0, var + mean**2)


def parameter_variance(values: Tensor) -> float:
    """The variance with which a parameter was initialised."""
    if values.numel() < _FEWEST_FOR_VARIANCE:
        return values.square().mean().item()
    return mean_and_variance(values)[1]


def squared_row_norms(weight: Tensor) -> Tensor:
    """For each index of the first axis, in float64, without a float64 copy of the weight."""
    precision = torch.promote_types(weight.dtype, torch.float32)
    norms = torch.linalg.vector_norm(weight.detach().flatten(1), dim=1, dtype=precision)
    return norms.cpu().double().square()


def mean_square(weight: Tensor) -> float:
    if isinstance(weight, LazyTensor):
        return weight.sample.double().square().mean().item()
    return squared_row_norms(weight).sum().item() / weight.numel()


def lineage_of(tensor: Tensor, layout: SignalLayout, context: Context) -> Lineage:
    """Known tensors depend on each other if they share a parameter, or both are inputs, or both are masks."""
    names = {name for value in context.parameters.get(tensor, ()) for name in value.parameters}
    sizes = [1] * (len(layout.shape) - tensor.ndim) + list(tensor.shape)
    of_inputs = tensor in context.signals and not names
    others = [axis for axis, size in enumerate(sizes) if size > 1 and axis not in layout.unit_axes]
    count = prod(sizes[axis] for axis in others)
    if of_inputs or (not names and count == 1 and len(entries(tensor).unique()) == 2):
        names = {"the inputs" if of_inputs else "masks of units"}
    lineage = context.new_source(*names) if names else Lineage()
    if count in (1, prod(sizes)) or isinstance(tensor, LazyTensor):
        return lineage
    variances = tensor.detach().reshape(sizes).float().var(others)
    uneven = variances.std() > variances.mean() * (_UNEVEN + 2 * sqrt(2 / count))
    return replace(lineage, gaussian=not of_inputs, uneven=bool(uneven))


def per_unit(
    tensor: Tensor, positions: int, context: Context, part: int = 0, parts: int = 1
) -> GaussianState:
    """A constant that differs only between units, or one of its equal parts."""
    values = numbers(tensor).flatten().chunk(parts)[part]
    mean, var = mean_and_variance(values)
    state = context.constant(mean, var or None, positions).normalised()
    if not context.trains(tensor):
        return state
    tangent = context.learned(state.mean.new_ones(()).expand(state.shape), 0, parameter_variance(values))
    return replace(state, tangent=tangent, fixed=False)


def per_point(tensor: Tensor, layout: SignalLayout, context: Context) -> GaussianState:
    """A constant that differs between points."""
    values = numbers(context.followed(layout.per_input(_allocated(tensor))))
    # `per_input` puts the inputs first, and the rest of the batch axis second.
    order = [layout.batch.axis, *(axis for axis in range(len(layout.shape)) if axis != layout.batch.axis)]
    units = [index + 1 for index, axis in enumerate(order) if axis in layout.unit_axes]
    position_axes = [index for index in range(1, values.ndim) if index not in units]
    values = values.permute(0, *position_axes, *units)

    def at(centres: Tensor) -> Tensor:
        index = [
            centres[axis - 1] % size for axis, size in zip(position_axes, values.shape[1:], strict=False)
        ]
        chosen = values[:, *index] if index else values[:, None]  # type: ignore[index]
        chosen = chosen.reshape(*chosen.shape[:2], -1)
        return chosen.expand(context.inputs, layout.positions, -1).flatten(0, 1)

    features = prod(values.shape[1 + len(position_axes) :])
    cost = 4 * features if context.quick else features
    samples, adjacent = layout.samples(cost) if features > 1 else layout.centres[..., None], None
    if position_axes and prod(values.shape[1 : 1 + len(position_axes)]) > layout.positions:
        adjacent = at(neighbours(samples, position_axes[-1] - 1))
    found = at(samples)
    one_unit = found.shape[1] == 1
    state = GaussianState.uniform(found.T) if one_unit else GaussianState.of_units(found, adjacent)
    if context.trains(tensor):
        element = layout.read(torch.arange(tensor.numel()).view(tensor.shape)).repeat(context.inputs)
        shared = (element[:, None] == element).double()[None]
        state = replace(state, tangent=context.learned(shared, 0, values.var().item()), fixed=False)
    return context.probe_input(tensor, state.normalised())
