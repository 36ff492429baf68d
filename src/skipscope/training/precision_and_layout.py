"""Precision and memory layout, chosen by a test step before anything is written."""

import itertools

import torch
from torch import nn

from skipscope._utils._torch import cpu_has_bfloat16
from skipscope.capture import preserved
from skipscope.errors import (
    InputError,
    SkipscopeError,
    error_text,
    is_out_of_memory,
    wrap_user_errors,
)
from skipscope.runs.recipe import Recipe
from skipscope.training.devices import on_device, training_mode
from skipscope.training.distributed import Processes
from skipscope.training.optimizers import require_trainable
from skipscope.training.task_protocol import Task, load_batch

LARGE_MATRIX = 512 * 512
"""Dense layers smaller than this lose more to casting than bfloat16 gains."""


def autocast(device: torch.device, precision: str) -> torch.autocast:
    dtype = torch.float16 if precision == "float16" else torch.bfloat16
    return torch.autocast(device.type, dtype, enabled=precision in ("float16", "bfloat16"))


def trial_precision(recipe: Recipe) -> str:
    """That of a short trial, which lacks the loop's scaling of the loss for float16."""
    return "bfloat16" if recipe.precision == "bfloat16" else "float32"


def resolve_auto_settings(
    recipe: Recipe, model: nn.Module, task: Task, processes: Processes
) -> tuple[Recipe, list[str]]:
    """Replace each "auto" by the fastest choice that gets through a test step, and note those that fail."""
    require_trainable(model)
    device, whole = processes.device, min(recipe.batch_size, len(task))
    if not (size := whole // processes.count):
        raise InputError(f"{processes.count} processes cannot share a batch of {whole}. Raise batch_size.")
    choices, notes = _choices(recipe, model, device), []
    advice = "Check that it takes inputs of the data's shape, and returns one score for each class."
    with wrap_user_errors("The model cannot take a training step on this data", advice, batch_size=size):
        for precision, layout in choices:
            chosen = recipe.model_copy(update={"precision": precision, "layout": layout})
            try:
                _try_step(model, task, size, device, chosen)
                break
            except Exception as error:
                fatal = isinstance(error, SkipscopeError) or is_out_of_memory(error)
                if fatal or (precision, layout) == choices[-1]:
                    raise
                notes.append(
                    f"A test step with precision = {precision} and layout = {layout} failed, so a slower "
                    f"choice is used. {error_text(error)}."
                )
    errors = wrap_user_errors("The model cannot run on the held-out data in eval mode", batch_size=size)
    with errors, on_device(model, device, layout), preserved(model), torch.no_grad():
        task.infer(model.eval(), slice(2), device)
    return chosen, notes


def _choices(recipe: Recipe, model: nn.Module, device: torch.device) -> list[tuple[str, str]]:
    """Pairs of precision and layout, the fastest first."""
    convolutional = any(p.ndim == 4 for p in model.parameters())
    large = convolutional or any(p.numel() >= LARGE_MATRIX for p in model.parameters())
    single = all(p.dtype == torch.float32 for p in model.parameters())
    precisions = [recipe.precision]
    if recipe.precision == "auto":
        precisions = ["bfloat16", "float32"] if large and single and _fast_bfloat16(device) else ["float32"]
    layouts = [recipe.layout]
    if recipe.layout == "auto":
        layouts = ["channels_last", "contiguous"] if convolutional else ["contiguous"]
    return list(itertools.product(precisions, layouts))


def _try_step(model: nn.Module, task: Task, size: int, device: torch.device, recipe: Recipe) -> None:
    with on_device(model, device, recipe.layout), preserved(model), torch.enable_grad():
        batch = load_batch(task, torch.arange(size), 0)
        with autocast(device, recipe.precision):
            loss = task.losses(training_mode(model, recipe), batch, device)["loss"]
        torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad], allow_unused=True)


def _fast_bfloat16(device: torch.device) -> bool:
    """Without instructions of its own, bfloat16 is emulated and much slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and cpu_has_bfloat16()
