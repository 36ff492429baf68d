"""The NTK of the model as it is, by autograd."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from skipscope._utils.global_state import on_callers_device, synchronized
from skipscope._utils.progress import Progress, silent
from skipscope.capture import Batch, preserved, record
from skipscope.capture.modules import unwrapped
from skipscope.capture.outputs import tensors_in
from skipscope.errors import InputError, ModelError
from skipscope.graph import ops
from skipscope.kernels.inputs import float64_device, inputs_of, join, select_inputs, subsample_inputs
from skipscope.kernels.recording import norm_by_reference
from skipscope.kernels.storage import allocate
from skipscope.kernels.tile_plan import MEMORY, reference_of, require_choice
from skipscope.theory import constants
from skipscope.theory.context import require_budget


@synchronized
def empirical_ntk(
    model: nn.Module,
    x1: Any,
    x2: Any = None,
    *,
    parameterization: str = "standard",
    reference: Any = None,
    outputs: int | None = None,
    memory: int = MEMORY,
    progress: Progress = silent,
) -> Tensor:
    """∇f(a)·∇f(b) over all parameters, averaged over output units: what `kernel(kind="ntk")` is the limit of.

    It takes a backward pass for each input and output unit; `outputs` limits the number of units.
    The other options are those of `kernel`. Any differentiable model works.
    """
    require_choice("parameterization", parameterization, ("standard", "ntk"))
    require_budget(memory)
    if outputs is not None and not (isinstance(outputs, int) and outputs > 0):
        raise InputError(f"`outputs` is a number of units, not {outputs!r}. Pass 1 or more, or None for all.")
    first = inputs_of(x1, "x1")
    second = first if x2 is None else inputs_of(x2, "x2", first)
    matrix = allocate((first.count, second.count), float64_device(first.tensors[0].device)).zero_()
    with preserved(model), torch.inference_mode(False), torch.enable_grad():
        gradients = _ParameterGradients(unwrapped(model), first, reference, parameterization)
        units = min(outputs or gradients.units, gradients.units)
        side = max(1, int(memory) // gradients.bytes // 3)  # the rows, the columns and the next columns
        tops = range(0, first.count, side)
        for unit in range(units):
            for done, top in enumerate(tops, unit * len(tops)):
                progress("Empirical NTK", done, units * len(tops))
                rows = slice(top, top + side)
                left = gradients.of(select_inputs(first, rows), unit)
                for start in range(top if x2 is None else 0, second.count, side):
                    columns = slice(start, start + side)
                    right = (
                        left
                        if x2 is None and start == top
                        else gradients.of(select_inputs(second, columns), unit)
                    )
                    matrix[rows, columns] += (left @ right.T).to(matrix.device) / units
    progress("Empirical NTK", units * len(tops), units * len(tops))
    return matrix.triu() + matrix.triu(1).T if x2 is None else matrix


class _ParameterGradients(TorchFunctionMode):
    """Per-input gradients. As a mode, it makes BatchNorm take its statistics from the reference batch."""

    def __init__(self, model: nn.Module, inputs: Batch, reference: Any, parameterization: str):
        super().__init__()
        self.weights = [each.requires_grad_() for each in model.parameters() if each.is_floating_point()]
        if not self.weights:
            raise ModelError("The model has no parameters, so it has no NTK. Add a layer of weights.")
        graph = record(model, subsample_inputs(inputs, 3), varied=False)
        if graph.output.batch is None:
            raise ModelError(f"The model's {graph.output_name} has no entry for each input. Return logits.")
        self.model, self.output, self.axis = model, graph.output_name, graph.output.batch.axis
        self.dtype = graph.sources[0].dtype
        self.units = torch.Size(graph.output.shape).numel() // graph.inputs
        self.reference = reference_of(reference, inputs, graph)
        self.scales = [_variance(each) ** 0.5 if parameterization == "ntk" else 1.0 for each in self.weights]
        self.bytes = 8 * sum(each.numel() for each in self.weights)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.reference and ops.op_name(func) == "batch_norm":
            return norm_by_reference(self.reference.count, *args, **kwargs or {})
        return func(*args, **kwargs or {})

    def of(self, inputs: Batch, unit: int) -> Tensor:
        """(inputs, parameters)"""
        device = self.weights[0].device
        rows = torch.empty(inputs.count, self.bytes // 8, dtype=torch.float64, device=float64_device(device))
        for index, row in enumerate(rows):
            # A batch of one would lose its batch axis in a model that calls `squeeze()`.
            own = select_inputs(inputs, torch.tensor([index] if self.reference else [index, index]))
            batch = join([self.reference, own] if self.reference else [own]).map(lambda each: each.to(device))
            batch = batch.cast(self.dtype) if self.dtype.is_floating_point else batch
            with on_callers_device(device), self:
                result = dict(tensors_in(self.model(*batch.args, **batch.kwargs)))[self.output]
            value = result.select(self.axis, -1).reshape(-1)[unit]
            found = torch.autograd.grad(value, self.weights, materialize_grads=True)
            parts = row.split([each.numel() for each in self.weights])
            for part, gradient, scale in zip(parts, found, self.scales, strict=True):
                part.copy_(gradient.to_dense().flatten().to(rows.device)).mul_(scale)
        return rows


def _variance(weight: Tensor) -> float:
    if weight.ndim > 1:
        return constants.mean_square(weight)
    return constants.parameter_variance(constants.numbers(weight))
