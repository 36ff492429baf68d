"""A scale-free stack is |a|·|b|·F(θ). With F tabulated, a pair costs the same at any depth."""

import numpy as np
import torch

from skipscope.kernels.fused import native
from skipscope.kernels.fused.expressions import Expr, Op, Step
from skipscope.kernels.fused.program import Program
from skipscope.theory.gaussian.marginal import Array

_FEWEST_ACTIVATIONS = 6  # with fewer, the look-up does not pay
_TOLERANCE = 1e-9  # of the interpolation, relative to the largest value


def tabulated(program: Program, pairs: int) -> Program:
    """The program as one look-up, if it is scale-free and that pays for this many pairs. Otherwise itself."""
    activations = sum(step.op is Op.ARC_COSINE for step in program.steps)
    pieces = 512 * (2 + activations // 8)  # near θ = 0, F changes over an angle of about 1/depth
    if activations < _FEWEST_ACTIVATIONS or pairs < 8 * pieces or not _scale_free(program):
        return program
    (features,) = program.features
    lengths = torch.linalg.vector_norm(features, dim=1).cpu().numpy()
    std = lengths / features.shape[1] ** 0.5

    # The program itself gives F, for synthetic pairs whose inputs are all as long as the first.
    angles = np.linspace(0, np.pi, 3 * pieces + 1)
    grams = np.resize(np.cos(angles) * lengths[0] ** 2, (1, 3 * pieces // 512 + 1, 512))
    left, right = (program.table[:, [0] * size] for size in grams.shape[1:])
    values = program.run(left, right, grams, native.ALL, 1).ravel()[: len(angles)] / std[0] ** 2
    quads = np.lib.stride_tricks.sliding_window_view(values, 4)[::3]
    if _error(values) > _TOLERANCE * np.abs(values).max():
        return program
    cubics = quads @ np.linalg.inv(np.vander(np.arange(4) / 3)).T
    rows = np.stack([1 / std, std])[:, None]
    gram = next(step for step in program.steps if step.op is Op.GRAM)
    return Program(Expr(Step(Op.LOOKUP, 1, Expr(gram), rows=rows, numbers=cubics)))


def _error(values: Array) -> float:
    """A cubic through four neighbours is off by at most a 24th of the fourth difference."""
    return np.abs(np.diff(values, 4)).max() / 24


def _scale_free(program: Program) -> bool:
    """Whether the result grows in proportion to the one Gram matrix that the program reads."""
    degrees: dict[Step | None, int] = {}
    for step in program.steps:
        operands = [0 if expr.result else degrees[expr.step] for expr in (step.x, step.y) if expr.step]
        if step.x.shift or step.y.shift or step.op not in (Op.GRAM, Op.SUM, Op.PRODUCT, Op.ARC_COSINE):
            return False
        if (step.op is Op.SUM and len(set(operands)) > 1) or (step.op is Op.ARC_COSINE and operands != [1]):
            return False
        degrees[step] = sum(operands) if step.op is Op.PRODUCT else max(operands, default=1)
    return len(program.features) == 1 and degrees[step] == 1 and bool(program.features[0].any(1).all())
