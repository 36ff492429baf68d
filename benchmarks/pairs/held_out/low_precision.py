"""Weights whose number format cannot hold the optimiser's steps."""

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.pairs.data import split
from benchmarks.pairs.held_out.common import COUNT, adam, ticket_net, tickets
from benchmarks.pairs.registry import Reaches, Setup, case, classification


@case("low_precision")
def ticket_classifier_loaded_in_half(fixed):
    """A classifier is loaded in float16, where Adam divides zero by zero for unused words."""
    model = ticket_net().to(torch.float32 if fixed else torch.float16)
    return classification(
        tickets(), model, adam(model, 1e-2), 120, lambda logits, y: F.cross_entropy(logits.float(), y)
    )


@case("low_precision")
def long_tuning_in_pure_bfloat16(fixed):
    """Embeddings of unit scale are tuned in bfloat16, where most updates round to nothing."""
    x = torch.randint(16, (COUNT,))
    model = nn.Embedding(16, 8)
    y = (model.weight.detach() + 0.15 * torch.randn(16, 8))[x]
    start = model.weight.detach()[x]
    model = model.to(torch.float32 if fixed else torch.bfloat16)
    batches, (test_x, test_y) = split(x, y)
    error = F.mse_loss(start, y)
    judge = Reaches(0.85, lambda model: 1 - F.mse_loss(model(test_x).float(), test_y) / error)
    return Setup(
        model, adam(model, 4e-4), batches, lambda outputs, y: F.mse_loss(outputs.float(), y), 900, judge
    )
