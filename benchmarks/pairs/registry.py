"""What a case is, how it is trained, and the judges that say whether it learned."""

import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.pairs.data import split
from benchmarks.pairs.networks import word_loss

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
    fitted: bool = False
    """Whether `benchmarks.survey.fit` fits the trial's forecast to it."""
    reported: bool = False
    """Whether it reproduces a failure that was reported in public."""

    def __call__(self, fixed):
        random.seed(SEED)
        torch.manual_seed(SEED)
        return self.build(fixed)


def case(*codes, **tags):
    """Makes a `Case` of a function from `fixed` to a `Setup`."""
    return lambda build: Case(build, codes, **tags)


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


def retrieves(test, mark=0.85):
    """The share of held-out examples whose nearest neighbour by cosine has their label."""

    def measure(model):
        codes = F.normalize(model(test[0]))
        return (test[1][(codes @ codes.T).fill_diagonal_(-2).argmax(1)] == test[1]).float().mean()

    return Reaches(mark, measure)


def above_half(probabilities):
    return probabilities - 0.5


def task(judge, usual_loss):
    """A function that splits the data and makes a `Setup` with this judge."""

    def setup(data, model, optimizer, steps, loss=usual_loss, *, size=64, pick=whole, step=None, **mark):
        batches, test = split(*data, size=size)
        return Setup(model, optimizer, batches, loss, steps, judge(test, pick=pick, **mark), step)

    return setup


classification = task(accuracy, F.cross_entropy)
regression = task(r_squared, F.mse_loss)
detection = task(f_score, F.binary_cross_entropy_with_logits)
generation = task(continues_text, word_loss)


def pretrained(model, batches, loss=F.cross_entropy, steps=120, lr=5e-3):
    trains(Setup(model, torch.optim.Adam(model.parameters(), lr), batches, loss, steps, bool))
    model.zero_grad()
    return model
