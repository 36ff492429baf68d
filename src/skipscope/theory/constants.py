"""Known tensors as fields: biases, gains, position tables, masks and the inputs themselves."""

from collections.abc import Iterable
from dataclasses import replace
from math import prod, sqrt

import torch
from torch import Tensor

from skipscope.capture import LazyTensor
from skipscope.theory.field import Field
from skipscope.theory.layout import Layout
from skipscope.theory.plan import Plan


def pick(batch: Tensor, index: Iterable[Tensor]) -> Tensor:
    """batch[:, *index]"""
    whole: list[slice | Tensor] = [slice(None), *index]
    return batch[tuple(whole)]


def numbers(tensor: Tensor) -> Tensor:
    """A tensor's numbers in float64. For one that was never allocated, a draw from its distribution."""
    return (
        (tensor.materialise() if isinstance(tensor, LazyTensor) else tensor).detach().to("cpu", torch.float64)
    )


def single_number(tensor: Tensor) -> float | None:
    """The number that fills a tensor, if one does."""
    low, high = (tensor.sample if isinstance(tensor, LazyTensor) else tensor).detach().double().aminmax()
    return low.item() if low == high else None


def mean_and_variance(values: Tensor) -> tuple[float, float]:
    """Of the distribution that the values were drawn from. A mean that is within chance of zero is zero."""
    var, mean = (each.item() for each in torch.var_mean(values, correction=0))
    return (mean, var) if abs(mean) * sqrt(values.numel()) > 4.5 * sqrt(var) else (0.0, var + mean**2)


def spread(values: Tensor) -> float:
    """The variance of a parameter's draw. Of a handful of values, only the mean square can be told."""
    return mean_and_variance(values)[1] if values.numel() > 4 else values.square().mean().item()


def per_unit(tensor: Tensor, places: int, plan: Plan, part: int = 0, parts: int = 1) -> Field:
    """A constant that differs only between units, or one of its equal parts."""
    values = numbers(tensor).flatten().chunk(parts)[part]
    mean, var = mean_and_variance(values)
    field = plan.constant(mean, var or None, places).normalised()
    if not plan.trains(tensor):
        return field
    return replace(
        field,
        tangent=plan.learned(field.mean.new_ones(()).expand(field.shape), 0, spread(values)),
        fixed=False,
    )


def per_site(tensor: Tensor, layout: Layout, plan: Plan) -> Field:
    """A constant that differs between sites."""
    values = layout.per_input(numbers(tensor))[: plan.inputs]
    # `per_input` puts the inputs first, and the rest of the batch axis second.
    order = [layout.batch.axis, *(axis for axis in range(len(layout.shape)) if axis != layout.batch.axis)]
    units = [index + 1 for index, axis in enumerate(order) if axis in layout.unit_axes]
    positions = [index for index in range(1, values.ndim) if index not in units]
    values = values.permute(0, *positions, *units)

    def at(spots: Tensor) -> Tensor:
        index = [spots[axis - 1] % size for axis, size in zip(positions, values.shape[1:], strict=False)]
        chosen = pick(values, index) if index else values[:, None]
        return chosen.reshape(*chosen.shape[:2], -1).expand(plan.inputs, layout.places, -1).flatten(0, 1)

    neighbours = None
    if positions and prod(values.shape[1 : 1 + len(positions)]) > layout.places:
        spots, last = layout.spots.clone(), positions[-1] - 1
        spots[last] += torch.where(spots[last] > 0, -1, 1)
        neighbours = at(spots)
    found = at(layout.spots)
    field = Field.uniform(found.T) if found.shape[1] == 1 else Field.of_units(found, neighbours)
    if plan.trains(tensor):
        element = layout.read(torch.arange(tensor.numel()).view(tensor.shape)).repeat(plan.inputs)
        shared = (element[:, None] == element).double()[None]
        field = replace(field, tangent=plan.learned(shared, 0, values.var().item()), fixed=False)
    return plan.entering(tensor, field.normalised())
