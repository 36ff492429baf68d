"""Knows the run to which each optimiser belongs."""

import weakref
from collections.abc import Callable, Iterable, Iterator

from torch import nn
from torch.optim import Optimizer

from skipscope.diagnosis.check import Part
from skipscope.graph.nodes import Line
from skipscope.watching.model_run import ModelRun, weights_of
from skipscope.watching.optimizer_start import OptimizerStart

MOST_MODELS = 16
_IDLE_STEPS = 200
"""After so many steps of others, a model's run is over."""


class ModelRuns(list[ModelRun]):
    """In the order of their first steps."""

    def __init__(self) -> None:
        super().__init__()
        self.owners = weakref.WeakKeyDictionary[Optimizer, ModelRun | None]()
        """None for an optimiser that came past `MOST_MODELS`."""
        self.starts = weakref.WeakKeyDictionary[Optimizer, OptimizerStart]()
        """Those of the optimisers that have no run yet."""
        self.lines = weakref.WeakKeyDictionary[Optimizer, Line | None]()
        """Where each was built, if that was while the watch ran."""
        self.wrappers = weakref.WeakSet[Optimizer]()
        self.latest: ModelRun | None = None
        self.has_too_many = False
        self._stepping: weakref.ref[Optimizer] | None = None
        self._last_steps: dict[ModelRun, int] = {}
        self._steps = 0

    def of(self, modules: Iterable[nn.Module]) -> ModelRun | None:
        """The latest that trains any of them."""
        return next((each for each in reversed(self) if any(map(each.trains_module, modules))), None)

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
        elif len(self) == MOST_MODELS:
            self.owners[optimizer], self.has_too_many = None, True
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

    def stepped(self, run: ModelRun) -> None:
        self.latest, self._steps, self._last_steps[run] = run, self._steps + 1, self._steps

    def ended(self) -> Iterator[ModelRun]:
        """Those that have long been idle, or have lost their optimisers, and are not yet `retire`d."""
        for each, last in list(self._last_steps.items()):
            if each is not self.latest and (self._steps - last > _IDLE_STEPS or not each.optimizers):
                yield each

    def retire(self, run: ModelRun) -> None:
        """Its start is judged, so that its weights and their copies can be freed."""
        run.setup.finish()
        run.setup.release()
        self._last_steps.pop(run, None)

    def trained_by_others(self, run: ModelRun) -> frozenset[int]:
        others = (weights for each in self if each is not run and each.optimizers for weights in each.trains)
        return frozenset[int]().union(*others).difference(*run.trains)
