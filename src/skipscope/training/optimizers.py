"""Optimisers and learning-rate schedules."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from skipscope.errors import ModelError
from skipscope.results.schedule import warmup_then_decay
from skipscope.runs.recipe import Recipe

ADAMW_LR_RATIO = 0.4
"""Beside Muon, AdamW steps at this fraction of the learning rate."""


class Muon(Optimizer):
    """Momentum whose update is orthogonalised, so that every direction of a matrix learns at one pace.

    `torch.optim.Muon` takes only matrices; this one also takes convolutions, one row per filter.
    """

    def __init__(
        self, params: Iterable[Tensor], *, lr: float, momentum: float, nesterov: bool, weight_decay: float
    ) -> None:
        super().__init__(
            params, {"lr": lr, "momentum": momentum, "nesterov": nesterov, "weight_decay": weight_decay}
        )

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape[weight.shape].append(weight)
            for shape, weights in by_shape.items():
                directions = torch.stack([self._direction(weight, group) for weight in weights])
                rows, columns = directions.shape[1:]
                step = group["lr"] * math.sqrt(max(1, rows / columns))
                for weight, update in zip(weights, orthogonalise(directions), strict=True):
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    weight.sub_(update.reshape(shape), alpha=step)

    def _direction(self, weight: Any, group: dict[str, Any]) -> Tensor:
        state, gradient = self.state[weight], weight.grad.flatten(1)
        if not state:
            state["velocity"] = gradient.new_zeros(gradient.shape)
        velocity = state["velocity"].mul_(group["momentum"]).add_(gradient)
        return gradient.add(velocity, alpha=group["momentum"]) if group["nesterov"] else velocity


def orthogonalise(matrices: Tensor) -> Tensor:
    """Move the singular values of each of `[B, rows, columns]` near one, by five Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-20)
    for _ in range(5):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x


def require_trainable(model: nn.Module) -> None:
    if not any(p.requires_grad for p in model.parameters()):
        raise ModelError("The model has no trainable parameters. Unfreeze some with requires_grad_(True).")


def build_optimizers(model: nn.Module, recipe: Recipe) -> list[Optimizer]:
    """Divide the trainable parameters among optimisers. Each group keeps its `peak_lr`."""
    parameters = [p for p in model.parameters() if p.requires_grad]
    optimizers: list[Optimizer]
    if recipe.optimizer == "sgd":
        nesterov = recipe.nesterov and recipe.momentum > 0
        groups = _decay_groups(parameters, recipe)
        optimizers = [SGD(groups, recipe.lr, recipe.momentum, nesterov=nesterov, foreach=True)]
    elif recipe.optimizer == "adamw":
        optimizers = [_adamw(parameters, recipe, recipe.lr)]
    elif recipe.optimizer == "adam":
        groups = _decay_groups(parameters, recipe)
        optimizers = [Adam(groups, recipe.lr, betas=(recipe.momentum, 0.999), fused=True)]
    else:
        embeddings = {m.weight for m in model.modules() if isinstance(m, nn.Embedding)}
        hidden = dict.fromkeys([p for p in parameters if _is_weight(p) and p not in embeddings][1:-1])
        optimizers = [_adamw([p for p in parameters if p not in hidden], recipe, ADAMW_LR_RATIO * recipe.lr)]
        if hidden:
            settings = recipe.model_dump(include={"lr", "momentum", "nesterov", "weight_decay"})
            optimizers.append(Muon(list(hidden), **settings))
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["peak_lr"] = group["lr"]
    return optimizers


def led_by_recipe_rate(optimizers: list[Optimizer]) -> list[Optimizer]:
    """In an order in which the first group has the recipe's `lr`, which `find_lr` then advises on."""
    return sorted(optimizers, key=lambda each: -each.param_groups[0]["lr"])


def lr_factor(recipe: Recipe, step: int, steps: int) -> float:
    """The fraction of the peak learning rate at `step`, counted from 0, of `steps`."""
    warmup = int(recipe.warmup * steps)
    if step < warmup or recipe.schedule == "linear":
        return warmup_then_decay(step, warmup, steps)
    elapsed = (step - warmup) / (steps - warmup)
    match recipe.schedule:
        case "cosine":
            return (1 + math.cos(math.pi * elapsed)) / 2
        case "steps":
            return 0.1 ** sum(step >= milestone * steps for milestone in recipe.milestones)
    return 1.0


def _adamw(parameters: list[nn.Parameter], recipe: Recipe, lr: float) -> AdamW:
    return AdamW(_decay_groups(parameters, recipe), lr, betas=(recipe.momentum, 0.99), fused=True)


def _decay_groups(parameters: list[nn.Parameter], recipe: Recipe) -> list[dict[str, Any]]:
    decayed = [p for p in parameters if recipe.decay_on == "all" or _is_weight(p)]
    undecayed = [p for p in parameters if recipe.decay_on != "all" and not _is_weight(p)]
    return [
        {"params": decayed, "weight_decay": recipe.weight_decay},
        {"params": undecayed, "weight_decay": 0.0},
    ]


def _is_weight(parameter: Tensor) -> bool:
    """A matrix or a bank of filters, where a bias or a norm's scale has one long axis at most."""
    return parameter.ndim > 1 and (parameter.ndim == 2 or sum(n > 1 for n in parameter.shape) > 1)
