"""One model's run: its optimisers, its steps, and all that is found in them."""

import math
import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager

from torch import nn
from torch.optim import Optimizer

from skipscope.capture.modules import unwrapped
from skipscope.capture.whole_weights import is_sharded
from skipscope.diagnosis.training_setup import rates_of
from skipscope.errors import SkipscopeError, error_text
from skipscope.records import Finding, Sample
from skipscope.report.results import WatchedModel
from skipscope.watching import loop_checks
from skipscope.watching.backward_pass import BackwardPass
from skipscope.watching.divergence import Divergence
from skipscope.watching.history import History
from skipscope.watching.initial_optimizer import InitialOptimizer
from skipscope.watching.layer_sampling import LayerSampling
from skipscope.watching.ledger import Ledger
from skipscope.watching.mode_checks import ModeChecks
from skipscope.watching.module_names import ModuleNames
from skipscope.watching.recording import Recording, module_of
from skipscope.watching.replay import Replay
from skipscope.watching.start import Start
from skipscope.watching.tape import context_of
from skipscope.watching.weight_sample import STRIDE, StepSizes, WeightSample, trained_by

_CLEAR_FALL = 0.3
"""A run whose loss has lost this fraction learns, whether or not the loss could be checked."""


class Learner:
    """Once its start is settled, it lets go of the model as soon as the loop lets go of the optimisers."""

    def __init__(
        self,
        first: BackwardPass,
        names: ModuleNames,
        others: Callable[["Learner"], Container[int]],
        ledger: Ledger,
        every: int,
    ) -> None:
        """`others` gives the ids of the weights that other learners train."""
        self.names, self.ledger, self.steps = names, ledger, 0
        self.name = " and ".join(type(unwrapped(each)).__name__ for each in first.modules) or "A model"
        self.trains: list[frozenset[int]] = []
        """For each optimiser, the ids of its weights."""
        self.alternates = False
        """Another learner has stepped between two of its steps."""
        self.acts = False
        """It makes its own data, as in reinforcement learning."""
        self.checked: tuple[str, ...] = ()
        self.constant_loss: float | None = None
        self.history, self.divergence = History(), Divergence()
        self.start: Start | None = Start(first.modules)
        self.gradient_checks: loop_checks.GradientChecks | None = loop_checks.GradientChecks([])
        self.weight_sample: WeightSample | None = None
        self._others, self._every, self._schedule = others, every, loop_checks.ScheduleCheck()
        self._modules = weakref.WeakSet(map(unwrapped, first.modules))
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._sampling: LayerSampling | None = None
        self._modes = ModeChecks(self._layers_with_modes)
        self._can_sample, self._next_early_sample = True, 0
        self._names_of_sample: list[str] = []
        self._sizes: StepSizes | None = None
        if any(map(is_sharded, first.modules)):
            self.start, self.gradient_checks, self._can_sample = None, None, False
            ledger.skip(
                "The model is sharded, so only its loss and its rate were followed. Give it to "
                "skipscope.diagnose."
            )

    @property
    def optimizers(self) -> list[Optimizer]:
        return [optimizer for reference in self._optimizers if (optimizer := reference())]

    @property
    def is_checked(self) -> bool:
        """Whether enough is known to call it healthy."""
        loss = self.divergence.loss
        has_fallen = loss.smoothed < loss.start - _CLEAR_FALL * abs(loss.start)
        return "the optimiser" in self.checked or (bool(self.checked) and has_fallen)

    @property
    def _measures_progress(self) -> bool:
        return not (self.alternates or self.acts)

    def adopt(self, optimizer: Optimizer, initial: InitialOptimizer | None) -> None:
        """Without `initial`, it takes the place of an optimiser for the same weights."""
        reference, weights = weakref.ref(optimizer, self._release), weights_of(optimizer)
        if initial is None:
            self._optimizers[self.trains.index(weights)] = reference
            self.divergence.restart()  # the weights may have been reset too, for another fold
            return
        self._optimizers.append(reference)
        self.trains.append(weights)
        self.weight_sample = None
        if self.start:
            self.start.optimizers.append(initial)
        if self.gradient_checks:
            self.gradient_checks.weights += trained_by([optimizer])

    def is_for(self, optimizer: Optimizer) -> bool:
        return bool(self._modules) and weights_of(optimizer) in self.trains

    def _release(self, _: object) -> None:
        if not self.optimizers:
            self._sampling = self.weight_sample = self.gradient_checks = None

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        if self.start and optimizer in (live := [each() for each in self._optimizers]):
            self.start.optimizers[live.index(optimizer)].stepped(optimizer)

    def step(self, passes: Sequence[BackwardPass], lost_batches: int) -> list[Sample]:
        """Returns the step's samples, if it is one that has any."""
        loss, rates, step = sum(each.loss for each in passes), rates_of(self.optimizers), self.steps
        self.history.add_loss(loss)
        self._check_loop(passes, lost_batches, sum(rates))
        if self.start:
            self.start.add(passes, rates)
            self.look_at_start()
        self.divergence.follows_loss &= self._measures_progress
        self._measure_weights()
        self._warn(self.divergence.after_step(loss, sum(rates)))
        samples = []
        is_early = self.divergence.is_uneasy and step >= self._next_early_sample
        if (step % self._every == 0 or is_early) and math.isfinite(loss):
            self._next_early_sample = step + self._every if is_early else self._next_early_sample
            samples = self._sample(passes[0]) + self._updates()
            self.history.add_samples(samples)
            self._warn(self.divergence.after_samples(samples))
        self.steps += 1
        return samples

    def _measure_weights(self) -> None:
        if self.weight_sample is None:
            self.weight_sample, self._names_of_sample = WeightSample(self.optimizers), []
        elif (sizes := self.weight_sample.after_step()) and self.weight_sample.weights:
            self._sizes = sizes
            self.divergence.after_sizes(self.steps, sizes, self._sampled_names())
        if (self.steps + 1) % STRIDE == 0:
            self.weight_sample.arm()

    def _warn(self, finding: Finding | None) -> None:
        """Only a run that began well can diverge."""
        if finding and not self.ledger.has_early_fault:
            self.ledger.add("run", finding, self.steps)
        self.ledger.grade("diverging", self.divergence.severity)

    def _check_loop(self, passes: Sequence[BackwardPass], lost_batches: int, rate: float) -> None:
        found = [self._schedule.after_step(rate)]
        if checks := self.gradient_checks:
            found += checks.after_step(lost_batches, self._weight_names)
            self.gradient_checks = None if checks.is_done else checks
            if self.alternates and self.steps == loop_checks.OFTEN and not checks.ever_had_gradient:
                found, self.start = [*found, loop_checks.cut_off()], None
        calls = passes[0].calls
        in_eval_mode = not all(context_of(each).training for each in calls) and {False} == {
            context_of(each).training for each in calls if self.trains_module(module_of(each))
        }
        found.append(self._modes.after_step(self.name, in_eval_mode=in_eval_mode))
        for finding in filter(None, found):
            self.ledger.add("loop", finding, self.steps)

    def called_without_gradients(self, module: nn.Module) -> None:
        """In train mode."""
        is_own = unwrapped(module) in self._modules and self.trains_module(module) and self._measures_progress
        if is_own and (finding := self._modes.called_without_gradients(self.name, module, self.steps)):
            self.ledger.add("loop", finding, self.steps - 1)

    def trains_module(self, module: nn.Module) -> bool:
        return any(id(each) in weights for each in module.parameters() for weights in self.trains)

    def _layers_with_modes(self) -> list[str]:
        with self._guarded("The modes were not checked"):
            return self._sampling.layers_with_modes() if self._sampling else []
        return []

    def broke(self, finding: Finding, broken: BackwardPass) -> None:
        """The loss or the gradient of the coming step is not finite. The start may hold the cause."""
        if self.start and finding.code != "bad_data":
            self.start.add([BackwardPass(broken.loss)], rates_of(self.optimizers))
            self.look_at_start(ended=True, broken=broken.recording)
        else:
            self.look_at_start(ended=True)
        self.ledger.add("run", finding, self.steps)

    def release(self) -> None:
        self.start = self._sampling = self.weight_sample = self.gradient_checks = None

    def look_at_start(
        self, *, ended: bool = False, is_whole_run: bool = False, broken: Recording | None = None
    ) -> None:
        start = self.start
        if start is None:
            return
        if start.is_due(ended=ended):
            with self._guarded("The checks of the set-up could not run"):
                start.examine(
                    self._others(self),
                    self.names,
                    is_whole_run=is_whole_run,
                    measures_progress=self._measures_progress,
                    broken=broken,
                )
                self._note(start)
        if start.is_settled or ended:
            self.start = None

    def _note(self, start: Start) -> None:
        if start.diagnosis is None:
            self.ledger.skip(
                "No call of a model was seen. It may be inside a compiled function, or use no nn.Module."
            )
            return
        self.checked, self.constant_loss = start.diagnosis.checked, start.constant_loss
        if start.constant_loss is not None:
            self.divergence.loss.start = start.constant_loss
        elif "the loss" in self.checked:
            self.divergence.follows_loss = False
        self.ledger.replace("start", start.findings, start.steps - 1)
        self.ledger.replace_skipped(start.unchecked)

    def _sample(self, first: BackwardPass) -> list[Sample]:
        if not self._can_sample or not (self._sampling or first.recording):
            return []
        self._can_sample = False
        with self._guarded("The layers could not be sampled"):
            if self._sampling is None:
                assert first.recording
                replay = Replay([first.recording], self._others(self), self.names)
                self.name, self._sampling = replay.name, LayerSampling(replay)
            samples, self._can_sample = self._sampling.measure(self.steps), True
            return samples
        return []

    @property
    def _weight_names(self) -> dict[int, str]:
        return self._sampling.weight_names if self._sampling else {}

    def _sampled_names(self) -> list[str]:
        if self.weight_sample and not self._names_of_sample:
            weights = enumerate(self.weight_sample.weights)
            self._names_of_sample = [
                self._weight_names.get(id(each), f"weight {index}") for index, each in weights
            ]
        return self._names_of_sample

    def _updates(self) -> list[Sample]:
        pairs = zip(self._sampled_names(), self._sizes.update if self._sizes else (), strict=False)
        return [Sample(step=self.steps, layer=name, update=float(size)) for name, size in pairs]

    @contextmanager
    def _guarded(self, failure: str) -> Iterator[None]:
        """One part's failure leaves the others running."""
        try:
            yield
        except Exception as error:
            cause = (
                str(error).partition(". ")[0].rstrip(".")
                if isinstance(error, SkipscopeError)
                else error_text(error)
            )
            self.ledger.fault(f"{failure}. {cause}.", error)

    def summary(self) -> WatchedModel:
        return WatchedModel(
            name=self.name,
            steps=self.steps,
            losses=self.history.losses,
            constant_loss=self.constant_loss,
            samples=self.history.samples,
            findings=self.ledger.findings,
        )


def weights_of(optimizer: Optimizer) -> frozenset[int]:
    return frozenset(id(each) for group in optimizer.param_groups for each in group["params"])
