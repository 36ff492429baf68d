"""Whether weights look like independent random draws, or show what training leaves.

`structure` is the one test of a weight. It finds only the marks of long training in wide layers, so the
lack of one is no evidence that a weight is fresh. A repair asks `repairing.fresh_layers` for that.
"""

from itertools import islice
from math import ceil, floor, inf, sqrt

import torch
from torch import Tensor

from skipscope._utils.devices import without_autocast
from skipscope.graph.layers import learned_weight, norm
from skipscope.graph.nodes import Graph, Node

_ROWS, _COLUMNS = 128, 512
"""The size of the sample of a weight that is tested. It puts the standard errors near 1%."""
_LAYERS_SAMPLED = 12
_TRAINED_FRACTION = 1 / 3
"""Light training marks only some layers, and an unusual initialisation may mark one or two."""
_DEFAULT_BOUND = 0.9, 1.001
"""`nn.Linear` and the convolutions draw from ±1/√fan_in, and the largest of many draws is near that."""
_LARGEST_TRAINED_GAIN = 4
"""Training does not take a weight's standard deviation past so many times 1/√fan_in."""


def is_trained(graph: Graph) -> bool:
    """Whether a good part of the weight layers look trained."""
    weights = [
        value.tensor for value in map(learned_weight, graph.rows) if value and value.tensor is not None
    ]
    sample = weights[:: ceil(len(weights) / _LAYERS_SAMPLED) or 1]
    fresh = (weight for weight in sample if structure(weight) != "trained")
    enough = len(sample) - floor(_TRAINED_FRACTION * len(sample))
    return len(list(islice(fresh, enough))) < enough


def is_unused_batch_norm(node: Node) -> bool:
    """Whether a BatchNorm divides by running statistics that have seen no data."""
    layer = norm(node) if node.op == "batch_norm" else None
    if layer is None or layer.batch_statistics or not (layer.running_mean and layer.running_var):
        return False
    mean, var = layer.running_mean.tensor, layer.running_var.tensor
    return mean is not None and var is not None and not mean.any() and is_initial_variance(var)


def is_initial_variance(running_var: Tensor) -> bool:
    return bool((running_var == 1).all())


def trained_parameters(graph: Graph) -> frozenset[str]:
    """The names of the trained weights, and of all that come before them.

    A trained layer is of no use once the layers that feed it have changed, so a trained backbone is kept
    whole. Light training marks only some layers: after the first mark, a layer has to show that it is fresh.
    """
    read = [value for node in graph.nodes for value in node.inputs]
    unseen = {value.parameter: value.tensor for value in read if value.parameter and value.tensor is not None}
    seen: list[str] = []
    kept, trained = 0, False
    for node in graph.nodes:
        if not node.outputs[0].varies:
            continue
        names = [name for value in node.inputs for name in value.parameters if name in unseen]
        tensors = [unseen.pop(name).detach() for name in dict.fromkeys(names)]
        seen += names
        if matrices := [each for each in tensors if each.ndim > 1 and each[0].numel() > 1]:
            marked = any(structure(each) == "trained" for each in matrices)
            trained = marked or (kept > 0 and not any(map(_is_fresh, tensors)))
        if trained:
            kept = len(seen)
    return frozenset(seen[:kept])


def _is_fresh(tensor: Tensor) -> bool:
    """All zeros, within the bound of the default initialisation, or larger than training makes a weight."""
    if tensor.ndim < 2 or not tensor.any():
        return not tensor.any()
    scaled = tensor.real.float() * sqrt(tensor[0].numel())
    return bool(
        _DEFAULT_BOUND[0] < scaled.abs().max() <= _DEFAULT_BOUND[1] or scaled.std() > _LARGEST_TRAINED_GAIN
    )


def structure(weight: Tensor) -> str | None:
    """What sets a weight apart from independent zero-mean draws, in a word, or None if nothing does.

    Orthogonal and all-zero weights pass, since the theory holds for them too. The thresholds lie about ten
    standard errors out, so that fresh weights are not flagged by chance.
    """
    if weight.ndim < 2 or weight.numel() < 16:
        return None
    matrix = weight.detach().real.flatten(1)
    block = matrix[:: -(-len(matrix) // _ROWS), :_COLUMNS].cpu()
    block = block.to(torch.promote_types(block.dtype, torch.float32))
    largest = block.abs().max()
    if not 0 < largest < inf:
        return None
    block = block[block.any(1)] / largest
    if block.std() < 1e-6:
        return "constant"
    if block.count_nonzero() < block.numel() / 2:
        return "identity" if block[block != 0].std(correction=0) < 1e-6 else "sparse"
    if _has_mirrored_rows(matrix) or _has_mirrored_rows(matrix.T):
        return "mirrored"

    rows, columns = block.shape
    block = block / block.square().mean(1, keepdim=True).sqrt()
    if block.mean().abs() > max(0.3, 7 / sqrt(block.numel())):
        return "off-centre"
    if rows < 4 or columns < 4:
        return None
    with without_autocast(block.device):
        overlap = ((block @ block.T).square().sum() / columns - rows * columns) / (rows * (rows - 1))
    fourth = block.square().square()
    kurtosis = (
        fourth.sum() - fourth.max()
    ) / block.numel()  # `trunc_normal_` leaves a rare entry at its bound
    correlated = overlap > 1 + 16 / rows + 40 / rows**2
    heavy = kurtosis > 3.1 + 12 * sqrt(24 / block.numel())
    return "trained" if correlated or heavy else None


def _has_mirrored_rows(matrix: Tensor) -> bool:
    """Whether each of the first rows comes again, as it is or negated."""
    if len(matrix) < 4 or matrix.shape[1] < 4:
        return False
    starts = matrix[:4096, :8].float()
    if not starts[:2].any(1).all():
        return False
    same, opposite = ((starts[:2, None] == sign * starts).all(-1).sum(1) for sign in (1, -1))
    return bool((same + opposite > 1).all()) and starts[:2].abs().unique().numel() > 2
