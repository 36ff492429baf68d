"""What a case is, how it is trained, and the judges that say whether it learned."""

import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F

SEED = 0


@dataclass
class Setup:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    batches: list
    """Pairs of inputs and targets. Inputs are one tensor with the batch first; targets may be anything."""
    loss: Callable | None
    """`loss(output, targets)`, or None where `model(inputs, targets)` returns `(output, loss)`."""
    steps: int
    learned: Callable
    """Whether the trained model is good enough."""
    step: Callable | None = None
    """`step(model, optimizer, batch)`, which returns the loss, for a case with a loop of its own."""


@dataclass(frozen=True)
class Case:
    """Builds the broken or the fixed set-up, always from the same seed."""

    build: Callable
    codes: tuple
    """The finding codes that name the cause. Any one of them is right."""

    def __call__(self, fixed):
        random.seed(SEED)
        torch.manual_seed(SEED)
        return self.build(fixed)


def case(*codes):
    """Makes a `Case` of a function from `fixed` to a `Setup`."""
    return lambda build: Case(build, codes)


def trains(setup):
    """Trains the model in place, and says whether it learned."""

    def usual_step(model, optimizer, batch):
        inputs, targets = batch
        optimizer.zero_grad()
        loss = model(inputs, targets)[1] if setup.loss is None else setup.loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        return loss

    step = setup.step or usual_step
    torch.manual_seed(SEED)
    setup.model.train()
    for batch in itertools.islice(itertools.cycle(setup.batches), setup.steps):
        if not step(setup.model, setup.optimizer, batch).isfinite():
            return False
    return setup.learned(setup.model)


# Judges. `pick` takes the predictions from whatever the model returns.


@dataclass
class Reaches:
    """True of a model whose held-out score, in eval mode, reaches the mark."""

    mark: float
    measure: Callable

    @torch.no_grad()
    def score(self, model):
        return float(self.measure(model.eval()))

    def __call__(self, model):
        return self.score(model) >= self.mark


def whole(output):
    return output


def first(output):
    return output[0]


def explained(outputs, targets):
    """The share of the targets' variance that the outputs explain."""
    return 1 - F.mse_loss(outputs.reshape_as(targets), targets) / targets.var(0).mean()


def accuracy(test, mark=0.8, pick=whole):
    return Reaches(mark, lambda model: (pick(model(test[0])).argmax(-1) == test[1]).float().mean())


def r_squared(test, mark=0.7, pick=whole):
    return Reaches(mark, lambda model: explained(pick(model(test[0])), test[1]))


def f_score(test, mark=0.8, pick=whole):
    """The F1 or Dice score of binary labels or masks. A positive prediction stands for a label of 1."""

    def measure(model):
        predicted = pick(model(test[0])).reshape_as(test[1]) > 0
        return 2 * (predicted * test[1]).sum() / (predicted.sum() + test[1].sum())

    return Reaches(mark, measure)


def continues_text(test, mark=0.6, pick=whole):
    """The accuracy of the next letter when, as in generation, only a prefix is there."""
    x, y = test

    def measure(model):
        hits = [pick(model(x[:, : end + 1]))[:, -1].argmax(-1) == y[:, end] for end in (4, 7, 10)]
        return torch.cat(hits).float().mean()

    return Reaches(mark, measure)
