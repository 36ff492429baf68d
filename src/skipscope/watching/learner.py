"""One model's run: its optimisers, its steps, and all that is found in them."""

import math
import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn
from torch.optim import Optimizer

from skipscope.capture import preserved, record
from skipscope.capture.modules import members, unwrapped
from skipscope.capture.whole_weights import is_sharded
from skipscope.diagnosis.training_setup import rates_of
from skipscope.errors import SkipscopeError, error_text
from skipscope.graph.layers import dropout_rate, uses_batch_statistics
from skipscope.measurement.sampler import Sampler
from skipscope.records import Finding, Sample
from skipscope.report.results import WatchedModel
from skipscope.watching import loop_checks
from skipscope.watching.backward_pass import BackwardPass
from skipscope.watching.divergence import Divergence
from skipscope.watching.history import History
from skipscope.watching.initial_optimizer import InitialOptimizer
from skipscope.watching.ledger import Ledger
from skipscope.watching.module_names import ModuleNames
from skipscope.watching.recording import Recording, context_of, module_of
from skipscope.watching.replay import Replay
from skipscope.watching.side_passes import unnoticed
from skipscope.watching.start import Start
from skipscope.watching.weight_sample import STRIDE, StepSizes, WeightSample, trained_by

_LAYERS, _EXAMPLES = 8, 16
"""A sample takes so many rows of each kind, on so many examples."""
_STEPS_IN_EVAL_MODE = 3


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
        self.checked: tuple[str, ...] = ()
        self.constant_loss: float | None = None
        self.history, self.divergence = History(), Divergence()
        self.start: Start | None = Start(first.modules)
        self.gradient_checks: loop_checks.GradientChecks | None = loop_checks.GradientChecks([])
        self.weight_sample: WeightSample | None = None
        self._others, self._every, self._schedule = others, every, loop_checks.ScheduleCheck()
        self._modules = weakref.WeakSet(map(unwrapped, first.modules))
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._sampler: Sampler | None = None
        self._autocast: torch.dtype | None = None
        self._weight_names: dict[int, str] = {}
        self._can_sample, self._steps_in_eval_mode, self._last_without_gradients = True, 0, -1
        self._mode_matters, self._next_early_sample = True, 0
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

    def adopt(self, optimizer: Optimizer, initial: InitialOptimizer | None) -> None:
        """Without `initial`, it takes the place of an optimiser for the same weights."""
        reference, weights = weakref.ref(optimizer, self._release), weights_of(optimizer)
        if initial is None:
            self._optimizers[self.trains.index(weights)] = reference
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
            self._sampler = self.weight_sample = self.gradient_checks = None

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
        self.divergence.follows_loss &= not self.alternates
        self._measure_weights()
        self._warn(self.divergence.after_step(step, loss))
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
        if self.gradient_checks:
            found += self.gradient_checks.after_step(lost_batches, self._weight_names)
            self.gradient_checks = None if self.gradient_checks.is_done else self.gradient_checks
        calls = passes[0].calls
        in_eval_mode = not all(context_of(each).training for each in calls) and {False} == {
            context_of(each).training for each in calls if self.trains_module(module_of(each))
        }
        self._steps_in_eval_mode = self._steps_in_eval_mode + 1 if in_eval_mode else 0
        if self._steps_in_eval_mode == _STEPS_IN_EVAL_MODE and (layers := self._layers_with_modes()):
            found.append(loop_checks.trains_in_eval_mode(self.name, layers))
        for finding in filter(None, found):
            self.ledger.add("loop", finding, self.steps)

    def called_without_gradients(self, module: nn.Module) -> None:
        """In train mode. A loop that does so at every step is making targets, and not validating."""
        if unwrapped(module) in self._modules and self.trains_module(module):
            is_rare = self.steps - self._last_without_gradients > 2 and not self.alternates
            self._last_without_gradients = self.steps
            if is_rare and (layers := self._layers_with_modes()):
                self.ledger.add(
                    "loop", loop_checks.validates_in_train_mode(self.name, layers), self.steps - 1
                )

    def trains_module(self, module: nn.Module) -> bool:
        return any(id(each) in weights for each in module.parameters() for weights in self.trains)

    def _layers_with_modes(self) -> list[str]:
        """Those that act otherwise in train mode. They are looked for once."""
        if not (self._sampler and self._mode_matters):
            return []
        self._mode_matters, model, batch = False, self._sampler.model, self._sampler.batch
        with (
            self._guarded("The modes were not checked"),
            unnoticed(model, self._autocast),
            preserved(model, batch.objects),
        ):
            graph = record(model.train(), batch, varied=False)
            nodes = [
                each
                for each in graph.nodes
                if dropout_rate(each)
                or (uses_batch_statistics(each) and each.arg(1, "running_mean") is not None)
            ]
            return list(dict.fromkeys(each.name or each.module for each in nodes))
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
        self.start = self._sampler = self.weight_sample = self.gradient_checks = None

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
                    alternates=self.alternates,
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
            self.divergence.loss.start = min(self.divergence.loss.start, start.constant_loss)
        elif "the loss" in self.checked:
            self.divergence.follows_loss = False
        self.ledger.replace("start", start.findings, start.steps - 1)
        self.ledger.replace_skipped(start.unchecked)

    def _sample(self, first: BackwardPass) -> list[Sample]:
        if not self._can_sample or not (self._sampler or first.recording):
            return []
        self._can_sample = False
        with self._guarded("The layers could not be sampled"):
            self._sampler = self._sampler or self._new_sampler(first)
            with unnoticed(self._sampler.model, self._autocast):
                samples, _ = self._sampler.measure(self.steps)
            self._can_sample = True
            return samples
        return []

    def _new_sampler(self, first: BackwardPass) -> Sampler:
        assert first.recording
        replay = Replay([first.recording], self._others(self), self.names)
        self.name, self._autocast = replay.name, replay.autocast
        self._weight_names = {
            id(weight): f"{member.path}.{name}".lstrip(".")
            for member in members(replay.model)
            for name, weight in member.module.named_parameters(recurse=False)
        }
        batch = replay.setup(with_loss=False).batch
        with unnoticed(replay.model, replay.autocast):
            if batch.count > _EXAMPLES and not batch.listed:
                try:
                    return Sampler(replay.model, batch.select(torch.arange(_EXAMPLES)), _LAYERS)
                except SkipscopeError:  # its examples belong together, as a graph's nodes do
                    pass
            return Sampler(replay.model, batch, _LAYERS)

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
