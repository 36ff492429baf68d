"""A random search over SGD's settings, which trains its candidates at once and drops the worst early."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import scipy.stats
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from skipscope._utils.devices import resolve_device
from skipscope.experiments.fitting import loss_and_accuracy
from skipscope.experiments.harness import Examples, Harness
from skipscope.training.seeding import batch_indices

ACTIVATIONS = ("relu", "tanh")
POINTS = 20
"""A run's curve has the mean loss of each of so many equal parts."""
LEVEL = 0.9
"""A curve has levelled off if its last point is at least this fraction of the one before."""


@dataclass(frozen=True)
class Candidate:
    seed: int
    rate: float
    """Multiplies a running mean of the gradient, so it is torch's `lr` divided by 1 − momentum."""
    momentum: float
    decay: float
    """The fraction of the rate that is left at the end."""
    activation: str
    gate_bias: float


@dataclass
class Run:
    candidate: Candidate
    model: nn.Module
    velocity: Tensor
    losses: np.ndarray
    """The batch's loss at each step so far."""

    @property
    def recent_loss(self) -> float:
        return float(np.nan_to_num(self.losses[-1 - len(self.losses) // 10 :].mean(), nan=np.inf))

    def results(self, examples: Examples) -> dict[str, Any]:
        loss, accuracy = loss_and_accuracy(self.model, examples)
        curve = [part.mean() for part in np.array_split(self.losses, min(POINTS, len(self.losses)))]
        return {**asdict(self.candidate), "loss": loss, "accuracy": accuracy, "curve": curve}


@dataclass(frozen=True)
class Search:
    """Successive halving: in each round, so many of the best candidates go on until so many epochs."""

    counts: tuple[int, ...]
    epochs: tuple[float, ...]
    batch_size: int = 256

    def candidates(self) -> list[Candidate]:
        """The same for every network, and spread evenly over each setting's range."""
        points = scipy.stats.qmc.Halton(5, seed=0).random(self.counts[0]).tolist()
        return [
            Candidate(
                seed=seed,
                rate=0.003 * 500**rate,
                momentum=1 - 0.5 * 0.1**momentum,
                decay=0.01 * 10**decay,
                activation=ACTIVATIONS[activation > 0.5],
                gate_bias=-1 - 9 * bias,
            )
            for seed, (activation, rate, bias, momentum, decay) in enumerate(points)
        ]

    def describe(self) -> str:
        rounds = ", ".join(f"{each:g}" for each in self.epochs[:-1])
        return (
            f"The search draws {self.counts[0]} settings of SGD on batches of {self.batch_size}: the rate "
            "(0.003 to 1.5, times 1 − momentum), the momentum (0.5 to 0.95), the rate's exponential decay "
            "(to between 1% and 10%), ReLU or tanh, and the gate bias (−1 to −10). Each has its own seed. "
            f"The worst are dropped after {rounds} epochs, and the best {self.counts[-1]} run for "
            f"{self.epochs[-1]:g}."
        )

    def finalists(
        self, harness: Harness, task: str, build: Callable[[Candidate], nn.Module], examples: Examples
    ) -> list[Run]:
        """The runs that reach the end, the best first."""
        device = resolve_device(harness.device)
        inputs, labels = (tensor.to(device) for tensor in examples)
        size = min(self.batch_size, len(labels))
        per_epoch = len(labels) // size
        ends = [max(1, round(epochs * per_epoch)) for epochs in self.epochs]

        runs = [start(candidate, build(candidate), device) for candidate in self.candidates()]
        done, work = 0, int(np.diff(ends, prepend=0) @ self.counts)

        def batch(step: int) -> Examples:
            nonlocal done
            harness.progress(task, done := done + len(alike), work)
            indices = batch_indices(len(labels), size, 0, step)
            return inputs[indices], labels[indices]

        for count, end in zip(self.counts, ends, strict=True):
            runs = runs[:count]
            for activation in ACTIVATIONS:
                if alike := [run for run in runs if run.candidate.activation == activation]:
                    train_together(alike, batch, until=end, steps=ends[-1])
            runs.sort(key=lambda run: run.recent_loss)
        return runs


def start(candidate: Candidate, model: nn.Module, device: torch.device) -> Run:
    velocity = torch.zeros_like(parameters_to_vector(model.parameters()), device=device)
    return Run(candidate, model, velocity, np.zeros(0))


def train_together(runs: Sequence[Run], batch: Callable[[int], Examples], *, until: int, steps: int) -> None:
    """Continue runs of one architecture, with each one's weights as a row of one matrix."""
    design = runs[0].model
    shapes = {name: parameter.shape for name, parameter in design.named_parameters()}

    def loss(row: Tensor, inputs: Tensor, labels: Tensor) -> Tensor:
        pieces = zip(shapes.items(), row.split([shape.numel() for shape in shapes.values()]), strict=True)
        parameters = {name: piece.view(shape) for (name, shape), piece in pieces}
        return F.cross_entropy(functional_call(design, parameters, inputs, tie_weights=False), labels)

    velocities = torch.stack([run.velocity for run in runs])
    weights = torch.stack([parameters_to_vector(run.model.parameters()) for run in runs]).to(velocities)
    settings = [[run.candidate.rate, run.candidate.momentum, run.candidate.decay] for run in runs]
    rate, momentum, decay = weights.new_tensor(settings).T[:, :, None]
    history = []
    for step in range(len(runs[0].losses), until):
        weights = weights.detach().requires_grad_()
        losses = vmap(loss, (0, None, None))(weights, *batch(step))
        velocities.lerp_(torch.autograd.grad(losses.sum(), weights)[0], 1 - momentum)
        weights = weights.detach().addcmul_(velocities, -rate * decay ** (step / steps))
        history.append(losses.tolist())
    for index, run in enumerate(runs):
        vector_to_parameters(weights[index].detach().cpu(), run.model.parameters())
        run.velocity = velocities[index]
        run.losses = np.append(run.losses, [each[index] for each in history])


def by_name(results: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    return {name: [each[name] for each in results] for name in results[0]}


def has_levelled_off(curves: np.ndarray) -> np.ndarray:
    return curves[..., -1] >= LEVEL * curves[..., -2]
