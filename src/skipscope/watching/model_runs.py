"""Knows the run to which each optimiser belongs, and keeps only a summary of those that are over."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from torch import Tensor, nn
from torch.optim import Optimizer

from skipscope.diagnosis.check import Part
from skipscope.graph.nodes import Line
from skipscope.watching.model_run import ModelRun
from skipscope.watching.optimizer_start import OptimizerStart
from skipscope.watching.rounds import Rounds
from skipscope.watching.summary import Summary
from skipscope.watching.weight_sample import weights_of

_IDLE_STEPS = 200
"""After so many steps of others, and two more for each of those, a model's run is retired."""
_MOST_RETIRED = 16
"""The earlier ones that have lost their optimisers cannot be taken up again."""


class ModelRuns(list[ModelRun]):
    """Those that may yet step, in the order of their first steps."""

    def __init__(self) -> None:
        super().__init__()
        self.owners = weakref.WeakKeyDictionary[Optimizer, ModelRun]()
        self.starts = weakref.WeakKeyDictionary[Optimizer, OptimizerStart]()
        """Those of the optimisers that have no run yet."""
        self.lines = weakref.WeakKeyDictionary[Optimizer, Line | None]()
        """Where each was built, if that was while the watch ran."""
        self.wrappers = weakref.WeakSet[Optimizer]()
        self.latest: ModelRun | None = None
        self.active: dict[ModelRun, int] = {}
        """Those that are not retired, with the loop's step at which each has last stepped."""
        self.numbers: dict[ModelRun, int] = {}
        self._stepping: weakref.ref[Optimizer] | None = None
        self.steps, self._by_number = 0, weakref.WeakValueDictionary[int, ModelRun]()
        self._over, self._numbers_over, self._rounds = Summary(), list[int](), Rounds()

    @property
    def is_in_step(self) -> bool:
        return self._stepping is not None

    def add(self, run: ModelRun) -> None:
        self.numbers[run], self.active[run] = len(self) + len(self._numbers_over), self.steps
        self._by_number[self.numbers[run]] = run
        self.append(run)

    def numbered(self, number: int) -> ModelRun | None:
        return self._by_number.get(number)

    def of(self, modules: Iterable[nn.Module]) -> ModelRun | None:
        """The latest that trains any of them. Weights that are gone may have left their ids to others."""
        alive = (each for each in reversed(self) if not each.is_abandoned or each.has_modules)
        return next((each for each in alive if any(map(each.trains_module, modules))), None)

    def line_of_holder(self, weights: Iterable[Tensor]) -> Line | None:
        """The one that has built an optimiser for any of them."""
        keys = set(map(id, weights))
        return next((line for each, line in self.lines.items() if keys & weights_of(each)), None)

    def begin_step(self, optimizer: Optimizer, start: Callable[[Optimizer], OptimizerStart]) -> bool:
        """False for a step inside that of another optimiser."""
        if outer := self._wrapper_of(optimizer):
            self.wrappers.add(outer)
            if outer in self.starts:
                self.starts[outer].kind = type(optimizer)
            return False
        self._stepping = weakref.ref(optimizer)
        if optimizer in self.owners:
            return True
        if run := next((each for each in self if each.is_for(optimizer)), None):
            self.assign(optimizer, run)
        elif optimizer not in self.starts:
            self.starts[optimizer] = start(optimizer)
        return True

    def end_step(self, optimizer: Optimizer) -> bool:
        """As `begin_step`."""
        if self._stepping and self._wrapper_of(optimizer):
            return False
        self._stepping = None
        return True

    def _wrapper_of(self, optimizer: Optimizer) -> Optimizer | None:
        """The optimiser that is now stepping this one, if one is."""
        outer = self._stepping() if self._stepping else None
        is_inner = outer is not None and outer is not optimizer and weights_of(optimizer) <= weights_of(outer)
        return outer if is_inner else None

    def assign(self, optimizer: Optimizer, run: ModelRun, start: OptimizerStart | None = None) -> None:
        run.log.locator.classes.setdefault(Part.OPTIMIZER, type(optimizer))
        run.log.locator.lines.setdefault(Part.OPTIMIZER, self.lines.get(optimizer))
        run.adopt(optimizer, start)
        self.owners[optimizer] = run

    def pause_of(self, run: ModelRun) -> int:
        """The steps that others have taken since its last, but for one of each, which is its turn."""
        return self.steps - self.active.get(run, 0) - len(self.active)

    def stepped(self, run: ModelRun) -> None:
        self.latest, self.steps, self.active[run] = run, self.steps + 1, self.steps

    def ended(self) -> Iterator[ModelRun]:
        """Those that have long been idle, or have lost their optimisers, and are not yet `retire`d."""
        for each, last in list(self.active.items()):
            is_idle = self.steps - last > _IDLE_STEPS + 2 * len(self.active)
            if each is not self.latest and (is_idle or not each.optimizers):
                yield each

    def finish(self, run: ModelRun, *, is_whole_run: bool = False) -> None:
        run.setup.finish(is_whole_run=is_whole_run)
        run.data.judge(is_final=is_whole_run)
        if run in self.active:
            self._rounds.add(self.numbers[run], run)

    def retire(self, run: ModelRun) -> None:
        """Its start is judged, so that its weights and their copies can be freed."""
        self.finish(run)
        run.setup.release()
        self.active.pop(run, None)
        idle = [each for each in self if not (each in self.active or each.optimizers or each is self.latest)]
        for each in idle:
            if not each.has_modules or each in idle[:-_MOST_RETIRED]:
                self._over = Summary.of([self._over, each.summary()])
                self._numbers_over.append(self.numbers.pop(each))
                self.remove(each)
                each.release()

    def trained_by_others(self, run: ModelRun) -> frozenset[int]:
        others = (each.weights for each in self if each is not run and each.optimizers)
        return frozenset[int]().union(*others) - run.weights

    def summary(self) -> Summary:
        whole = Summary.of([self._over, *map(ModelRun.summary, self)])
        models = dict(
            zip((*self._numbers_over, *map(self.numbers.__getitem__, self)), whole.models, strict=True)
        )
        return replace(
            whole, models=tuple(self._rounds.revised(each, models[each]) for each in sorted(models))
        )
