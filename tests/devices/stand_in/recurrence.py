"""Recurrent layers as cuDNN runs them: in one operator, which cannot be replayed from a graph here."""

from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tests.devices.stand_in import stream
from tests.devices.stand_in.backend import BACKEND, CPU, GENERATOR, drawing_from
from tests.devices.stand_in.memory import as_cpu_tensor, as_device_tensor, is_on_device
from tests.devices.stand_in.operators import inside_kernel, require_one_device

LAYERS = ("lstm", "gru", "rnn_tanh", "rnn_relu")


class Crossing(torch.autograd.Function):
    """A differentiable copy to or from the CPU. It is part of a kernel, so it counts as no read."""

    @staticmethod
    def forward(ctx, tensor):
        with inside_kernel(), torch._C._DisableTorchDispatch():
            tensor = tensor.detach()
            return as_cpu_tensor(tensor).clone() if is_on_device(tensor) else as_device_tensor(tensor.clone())

    @staticmethod
    def backward(ctx, gradient):
        return Crossing.apply(gradient)


def dropout_generator():
    """Once the device's generator has been set, cuDNN draws a new seed from it."""
    if not torch.backends.cudnn.enabled:
        return GENERATOR
    if BACKEND.recurrent_generator is None:
        seed = int(torch.randint(2**62, (), generator=GENERATOR, device=CPU))
        BACKEND.recurrent_generator = torch.Generator().manual_seed(seed)
    return BACKEND.recurrent_generator


def refuse_backward(gradient):
    raise RuntimeError("cudnn RNN backward can only be called in training mode")


def run_recurrence(name, operator, *args):
    given = {each.name: value for each, value in zip(operator._schema.arguments, args, strict=True)}
    with inside_kernel():
        on_device = {key: value for key, value in given.items() if key != "batch_sizes"}
        require_one_device(name, (), on_device)
        stream.launch(name)
        with drawing_from(dropout_generator() if given["train"] and given["dropout"] else GENERATOR):
            results = operator(*(given | tree_map_only(Tensor, Crossing.apply, on_device)).values())
        for each in results if torch.backends.cudnn.enabled and not given["train"] else ():
            if each.requires_grad:
                each.register_hook(refuse_backward)
        return tuple(map(Crossing.apply, results))


def register(library):
    for name in LAYERS:
        for operator in (getattr(torch.ops.aten, name).input, getattr(torch.ops.aten, name).data):
            library.impl(operator, partial(run_recurrence, name, operator), "AutogradPrivateUse1")
