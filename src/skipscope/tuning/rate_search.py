"""Finds the best learning rate: a range test brackets it, and a few short runs compare rates.

Rates lie on a grid of half decades, and are given by their index on it: -6 is 0.001, and -5 is 0.003.
docs/learning-rate.md gives the method.
"""

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial

import scipy
from torch.optim import ASGD, SGD, Adagrad

from skipscope._utils.progress import Progress
from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.passes import Objective
from skipscope.diagnosis.collectors.remedies import rate_at
from skipscope.diagnosis.collectors.trial import run_trial, updates_by_group
from skipscope.diagnosis.facts import Facts
from skipscope.report.phrases import final
from skipscope.results.schedule import warmup_then_decay
from skipscope.trials.constant_guess import ConstantGuess
from skipscope.trials.loss_curve import CLEAR_IMPROVEMENT, FAINT_IMPROVEMENT
from skipscope.trials.loss_graph import LossGraph
from skipscope.trials.result import TrialResult
from skipscope.trials.training_setup import TrainingSetup
from skipscope.trials.training_steps import TrainingSteps

WARMUP = 0.2
"""The fraction of a run that warms up. A long warm-up costs no distance, and makes a high rate safer."""
_RANGE_STEPS, _RUNS, RUN_STEPS = 20, 4, 42
BUDGET = 1 + _RANGE_STEPS + _RUNS * RUN_STEPS

_MOST_RUNS = 8
"""Runs that diverge leave their steps to further ones."""

_CENTRAL_UPDATE = 0.1
"""The range test is centred on the rate whose first step changes a typical weight matrix by this much."""
_BLOWN_UP = 3
"""The range test ends at a loss that exceeds all before it by so many times the first."""
_EXPLOSION = 1000
"""A loss of so many times the first has exploded."""
_BELOW_BLOW_UP = 2
"""The best rate typically lies so many half decades under the last that the range test survives."""
_ALIKE, _CLIFF = 0.1, 0.3
"""Regrets of a short run: one that did about as well as the best, and one that did far worse."""
_UNSHIFTED_STEPS, _LENGTH_POWER = 400, 0.25
"""A longer run gets a lower rate, by this power of its length."""
_QUIET_BATCH = 64
"""With fewer targets in a batch, SGD with momentum gets a lower rate, by the square root of their number."""
_SGD_MARGIN, _ADAPTIVE_MARGIN = 8, 3
"""After a plateau, the rate must be so many times lower. SGD's steps grow with the gradient, too."""
_EXCESS_UPDATE = 0.75
"""A rate is too high for a plateau if it changes a weight matrix by this much more than the mean needs."""
_PLATEAU_STEPS = 3 * RUN_STEPS
"""A run of this length needs the whole rate to leave a plateau in time, and a longer one needs less."""


@dataclass
class RateSearch:
    """`run` fills it. Without `decays`, the short runs keep the set-up's own schedule.

    The planned run must have at least `RUN_STEPS` steps.
    """

    facts: Facts
    progress: Progress
    decays: bool = True
    ratios: tuple[float, ...] | None = None
    """Rates for the parameter groups, whose ratios are kept in place of the optimiser's."""
    range_test: list[tuple[float, float]] = field(default_factory=list)
    results: dict[int, TrialResult] = field(default_factory=dict)
    """The short runs, by the index of their rate."""
    _steps_done: int = 0

    def run(self) -> "RateSearch":
        index: int | None = math.ceil(self._last_stable(self._central()) - _BELOW_BLOW_UP)
        while index is not None and len(self.results) < _MOST_RUNS and self._steps_done + RUN_STEPS <= BUDGET:
            self.results[index] = self._short_run(index)
            index = self._next_index()
        self._report(BUDGET)
        return self

    @property
    def setup(self) -> TrainingSetup:
        return self.facts[TrainingSetup]

    def _unit_steps(self) -> AbstractContextManager[TrainingSteps]:
        """A run whose first rate is 1."""
        graph, loss = self.facts[Network].graph, self.facts[Objective].loss
        return TrainingSteps.start(self.setup, graph, loss, self.rates(1.0))

    def rates(self, first: float) -> tuple[float, ...]:
        """One for each parameter group, in the optimiser's ratios."""
        groups = self.setup.groups
        own = self.ratios or [float(group.get("initial_lr", group.get("lr")) or 0.0) for group in groups]
        unit = next(filter(None, own), None)
        return tuple(float(f"{first * (each / unit if unit else 1):.6g}") for each in own)

    @property
    def best(self) -> int:
        """Of equals, the lowest rate."""
        return min(sorted(self.results), key=self._final_loss)

    def regret(self, index: int) -> float:
        """0 for the best short run, and 1 for one that ends no lower than it began."""
        start, best = self._untrained_loss, self._final_loss(self.best)
        loss = self._final_loss(index)
        if not loss < start:
            return float(index != self.best)
        return math.log(loss / best) / math.log(start / best) if best > 0 else (loss - best) / (start - best)

    @property
    def is_near_cliff(self) -> bool:
        return self.best + 1 in self.results and self.regret(self.best + 1) > _CLIFF

    @property
    def starts_late(self) -> bool:
        """Whether the best run gained most in its second half, so that its loss is still getting sharper."""
        trial = self.results[self.best].trial
        excess = [
            loss - constant for loss, constant in zip(trial.losses, trial.constant_losses, strict=False)
        ]
        if len(excess) < RUN_STEPS:
            return False
        first, middle, last = (final(excess[: int(len(excess) * part)]) for part in (0.2, 0.55, 1))
        return middle - last > first - middle

    @property
    def is_tied(self) -> bool:
        """Whether the runs learned the mean output and no more, so that their order is noise."""
        return bool(self._flat) and all(
            (each.relative_improvement or 0.0) < FAINT_IMPROVEMENT for each in self.results.values()
        )

    @property
    def has_plateau(self) -> bool:
        """Whether the runs are tied, or the best is only the first to leave the plateau.

        A plateau is flat, so it bears rates that ruin the run once the loss starts to fall.
        """
        stuck = any(index < self.best for index in self._flat)
        return self.is_tied or (stuck and (self._has_momentum or self.starts_late))

    @property
    def plateau_edge(self) -> int:
        """The highest rate that left the plateau clearly, or reached it with moderate updates."""
        limit = _EXCESS_UPDATE + min(self.results[index].largest_update for index in self._flat)
        return max(
            index
            for index, result in self.results.items()
            if result.relative_improvement is not None
            and result.relative_improvement
            > (-FAINT_IMPROVEMENT if result.largest_update < limit else CLEAR_IMPROVEMENT / 2)
        )

    @property
    def plateau_shift(self) -> float:
        """From `plateau_edge` to a rate that is safe after the plateau, as far as the run's length allows."""
        setup = self.setup
        is_sgd = any(isinstance(each, SGD | ASGD) for each in setup.optimizers)
        margin = _SGD_MARGIN if is_sgd else _ADAPTIVE_MARGIN
        return -2 * math.log10(min(max(setup.planned_steps / _PLATEAU_STEPS, 1), margin))

    @property
    def blows_up_suddenly(self) -> bool:
        """Whether the range test's loss exploded straight from its lowest, as a very deep network's can.

        The loss then gives no sign of the edge of stability, and a long run near that edge will cross it.
        """
        losses = [loss for _, loss in self.range_test]
        was_lowest = len(losses) > 2 and losses[-2] == min(losses)
        return was_lowest and losses[-1] > _EXPLOSION * self._size(losses[0])

    @property
    def shift(self) -> float:
        """From the best run's index to the lowest point of a parabola through it and its neighbours."""
        if self.blows_up_suddenly:
            return -1.0
        if self.is_near_cliff and self.starts_late:
            return -0.5
        if not {self.best - 1, self.best + 1} <= self.results.keys():
            return 0.0
        lower, higher = self.regret(self.best - 1), self.regret(self.best + 1)
        vertex = (lower - higher) / (lower + higher or 1) / 2
        return vertex if vertex < 0 else vertex / 2  # too high a rate does the greater harm

    @property
    def length_shift(self) -> float:
        """Adagrad's steps shrink by themselves, so a longer run needs a higher rate and not a lower one."""
        setup = self.setup
        if all(isinstance(each, Adagrad) for each in setup.optimizers):
            return 2 * _LENGTH_POWER * math.log10(min(setup.planned_steps, _UNSHIFTED_STEPS) / RUN_STEPS)
        return -2 * _LENGTH_POWER * math.log10(max(setup.planned_steps / _UNSHIFTED_STEPS, 1))

    @property
    def noise_shift(self) -> float:
        """With momentum, a long run on small batches dies at rates that the short runs bear."""
        if not self._has_momentum:
            return 0.0
        losses = self.facts.get(LossGraph)
        targets = math.prod(losses.main.shape) / losses.classes if losses else 0
        return math.log10(min(max(targets, self.facts[Network].graph.inputs) / _QUIET_BATCH, 1))

    def advice(self) -> tuple[float, float, float]:
        """The lowest rate that should do well in the planned run, the best, and the highest."""
        if self.has_plateau:
            usual = (self.plateau_edge if self.is_tied else self.best + self.shift) + self.noise_shift
            safe = min(self.plateau_edge + self.plateau_shift, usual) + self.length_shift
            return rate_at(safe - 1), rate_at(safe), rate_at(safe)
        middle = self.best + self.shift
        highest = middle if self.blows_up_suddenly else max(self._alike) - (0.5 if self.is_near_cliff else 0)
        low, best, high = min(middle - 1, *self._alike), middle, max(middle, highest)
        shift = self.length_shift + self.noise_shift
        return rate_at(low + shift), rate_at(best + shift), rate_at(high + shift)

    @property
    def learns(self) -> bool:
        """Whether the best run is not forecast to fail, beat a constant guess, or is well on its way to."""
        if self.is_tied:
            return any(self.results[index].verdict != "failing" for index in self._flat)
        result = self.results[self.best]
        improvement, losses = result.relative_improvement or 0.0, result.trial.losses
        on_its_way = improvement < -CLEAR_IMPROVEMENT and final(losses) < losses[0] / 2
        return result.verdict != "failing" or improvement > FAINT_IMPROVEMENT or on_its_way

    @property
    def is_trained(self) -> bool:
        """Whether the weights were far better than a constant guess from the start."""
        trial, guess = self.results[self.best].trial, self.facts.get(ConstantGuess)
        return bool(
            guess
            and guess.loss_headroom
            and trial.constant_losses[0] - trial.losses[0] > CLEAR_IMPROVEMENT * guess.loss_headroom
        )

    @property
    def _flat(self) -> list[int]:
        """The runs that ended level with a constant guess."""
        gains = {index: result.relative_improvement for index, result in self.results.items()}
        return [
            index
            for index, improvement in gains.items()
            if improvement is not None and abs(improvement) < FAINT_IMPROVEMENT
        ]

    @property
    def _has_momentum(self) -> bool:
        setup = self.setup
        return all(isinstance(each, SGD) for each in setup.optimizers) and any(
            group["momentum"] for group in setup.groups
        )

    @property
    def _alike(self) -> list[int]:
        return [index for index in self.results if self.regret(index) < _ALIKE]

    @property
    def _untrained_loss(self) -> float:
        """On the last batches, which may be harder or easier than the first."""
        trial = self.results[self.best].trial
        constants = trial.constant_losses or (0.0,)
        return trial.losses[0] - constants[0] + final(constants)

    def _final_loss(self, index: int) -> float:
        result = self.results[index]
        return math.inf if result.score == math.inf else final(result.trial.losses)

    def _next_index(self) -> int | None:
        """A neighbour of the best run, or of a plateau's edge, or else a decade beyond the rates tried."""
        lowest, highest, middle = min(self.results), max(self.results), self.best
        if self.is_tied or not self._final_loss(self.best) < self._untrained_loss:
            if self._hardly_moved(highest):
                return highest + 2
            if not self.is_tied or (lowest in self._flat and not self._hardly_moved(lowest)):
                return lowest - 2
            middle = self.plateau_edge
        sides = (1, -1) if self.is_tied else (-1, 1)
        return next((middle + side for side in sides if middle + side not in self.results), None)

    def _hardly_moved(self, index: int) -> bool:
        result = self.results[index]
        return result.largest_update < _CENTRAL_UPDATE and result.score != math.inf

    def _central(self) -> float:
        """One step tells it, since the size of an optimiser's first step is proportional to its rate."""
        with self._unit_steps() as run:
            run.next_batch()
            run.step(1.0)
            update = max(updates_by_group(run.changes(), run.setup.groups, run.rates))
        self._report(1)
        return round(2 * math.log10(_CENTRAL_UPDATE / update)) if 0 < update < math.inf else -6

    def _last_stable(self, central: float) -> float:
        """Raise the rate by a quarter decade a step, and find where the loss climbs from its lowest."""
        guess, lowest = self.facts.get(ConstantGuess), central - _RANGE_STEPS / 4
        losses: list[float] = []
        with self._unit_steps() as run:
            for step in range(_RANGE_STEPS):
                batch = run.next_batch()
                hardness = guess.loss(batch) - guess.mean_loss if guess and guess.loss_headroom else 0.0
                run.step(10 ** (lowest / 2 + step / 4))
                losses.append(run.losses[-1] - hardness if run.finite else math.inf)
                previous_rate = 10 ** (lowest / 2 + (step - 1) / 4)
                self.range_test.append((previous_rate, losses[-1]))
                self._report(self._steps_done + 1)
                size = self._size(losses[0])
                if not run.finite or (step and losses[-1] > max(losses[:-1]) + _BLOWN_UP * size):
                    break
        smooth = scipy.ndimage.median_filter(losses, 3, mode="nearest")  # one lucky batch is no minimum
        best = int(smooth.argmin())
        climbed = (step for step in range(best, len(losses)) if losses[step] > smooth[best] + size)
        return lowest + (next(climbed, len(losses)) - 1) / 2

    def _size(self, first_loss: float) -> float:
        """The unit in which a rise of the loss is judged. The first loss alone may be near zero."""
        guess = self.facts.get(ConstantGuess)
        return max(abs(first_loss), (guess and guess.loss_headroom) or 0.0)

    def _short_run(self, index: int) -> TrialResult:
        done, steps = self._steps_done, RUN_STEPS
        result = run_trial(
            self.facts,
            steps,
            rates=self.rates(rate_at(index)),
            adaptive=False,
            schedule=partial(warmup_then_decay, warmup=int(WARMUP * steps), steps=steps)
            if self.decays
            else None,
            progress=lambda _, step, __: self._report(done + step) if step < steps else None,
        )
        self._steps_done = done + len(result.trial.losses)
        return result

    def _report(self, steps_done: int) -> None:
        self._steps_done = steps_done
        self.progress("Trying learning rates", steps_done, BUDGET)
