"""Which positions of a batch of sequences are padding."""

import torch
from torch import Tensor

from skipscope.capture import Batch


def real_positions(batch: Batch, signal: Tensor) -> Tensor:
    """For a signal shaped (inputs, ...), a factor that broadcasts to it: 0 at padding, and 1 elsewhere.

    Padding is what a mask among the inputs hides, and any position of a sequence that holds only zeros.
    """
    if signal.ndim != 3:
        return signal.new_ones(len(signal), *[1] * (signal.ndim - 1))
    real = signal.detach().abs().amax(-1) > 0
    for mask in _masks(batch):
        if mask.shape == real.shape:
            real &= mask.to(real.device)
            break
    return (real | ~real.any(1, keepdim=True)).unsqueeze(-1).to(signal.dtype)


def _masks(batch: Batch) -> list[Tensor]:
    """True at real positions, whichever way round the masks were given."""
    found = []
    for tensor in batch.tensors:
        if tensor.ndim == 2 and (axis := batch.axis_in(tensor)) and batch.is_mask(tensor):
            marked = axis.split(tensor) != 0
            is_one_run = marked.diff(dim=1).sum(1).max() == 1
            if is_one_run and (hidden := _hidden(batch, marked)) is not None:
                found.append(~hidden)
    return found


def _hidden(batch: Batch, marked: Tensor) -> Tensor | None:
    """The part in which the main input is all alike, or else the part that some sequence lacks."""
    main = batch.tensors[0]
    if (axis := batch.axis_in(main)) and (inputs := axis.split(main)).shape[:2] == marked.shape:
        for part in (~marked, marked):
            if torch.equal((values := inputs[part.to(inputs.device)])[1:], values[:-1]):
                return part
    return next((part for part in (~marked, marked) if not part.any(1).all()), None)
