"""One model's run: its optimisers, its steps, and all that is found in them.

A step is *taken* as the loop takes it, and *judged* once its numbers have been fetched from the device.
"""

import math
import weakref
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from torch import Tensor, nn
from torch.optim import Optimizer

from skipscope.capture.modules import unwrapped
from skipscope.errors import SkipscopeError, error_text, raise_if_from_signal
from skipscope.global_state import isolated
from skipscope.graph import Value
from skipscope.records import Finding, Sample
from skipscope.report.results import WatchedModel
from skipscope.watching import loop_checks, non_finite
from skipscope.watching.backward_pass import BackwardPass
from skipscope.watching.device_buffer import DeviceBuffer, Reading, is_readable
from skipscope.watching.divergence import Divergence
from skipscope.watching.finding_log import FindingLog
from skipscope.watching.history import History
from skipscope.watching.layer_probe import LayerProbe
from skipscope.watching.layer_samples import LayerSamples
from skipscope.watching.mode_checks import ModeChecks
from skipscope.watching.optimizer_start import Changes, OptimizerStart
from skipscope.watching.pass_recorder import Evaluation, PassRecorder
from skipscope.watching.recording import Recording
from skipscope.watching.replica_setup import ReplicaSetup
from skipscope.watching.startup_check import LOOKS, Present, StartupCheck, eval_findings
from skipscope.watching.weight_sample import (
    STRIDE,
    StepSizes,
    WeightCopy,
    WeightSample,
    put_gradient_sum,
    trained_by,
)

_CLEAR_FALL = 0.3
"""A run whose loss has lost this fraction learns, whether or not the loss could be checked."""

Rates = Sequence[float | Reading]


class ModelRun:
    """It lets go of the model as soon as the loop lets go of the optimisers, once its start is settled."""

    def __init__(
        self,
        first: BackwardPass,
        recorder: PassRecorder,
        buffer: DeviceBuffer,
        others: Callable[["ModelRun"], Container[int]],
        log: FindingLog,
        every: int,
        on_samples: Callable[["ModelRun", int, list[Sample]], None],
    ) -> None:
        """`others` gives the ids of the weights that other runs train."""
        self.log, self.steps, self.judged = log, 0, 0
        self.name = (
            " and ".join(dict.fromkeys(type(unwrapped(each)).__name__ for each in first.modes)) or "A model"
        )
        self.trains: list[frozenset[int]] = []
        """For each optimiser, the ids of its weights."""
        self.alternates = False
        """Another run has stepped between two of its steps."""
        self.acts = False
        """It makes its own data, as in reinforcement learning."""
        self.checked: tuple[str, ...] = ()
        self.constant_loss: float | None = None
        self.history, self.divergence = History(), Divergence()
        self.start: StartupCheck | None = StartupCheck()
        self.gradient_checks: loop_checks.GradientChecks | None = loop_checks.GradientChecks([])
        self._recorder, self._buffer, self._on_samples = recorder, buffer, on_samples
        self._others, self._every, self._schedule = others, every, loop_checks.ScheduleCheck()
        self._modules = weakref.WeakSet(map(unwrapped, first.modes))
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._modes = ModeChecks(lambda: self._layers.layers_with_modes if self._layers else [])
        self._weight_sample: WeightSample | None = None
        self._weight_copy = WeightCopy()
        self._weight_names: dict[int, str] = {}
        self._borrow_weights: Callable[[], dict[Value, Tensor]] = dict
        self._names_of_sample: list[str] = []
        self._sizes: StepSizes | None = None
        self._layers: LayerSamples | None = None
        self._probe: LayerProbe | None = None
        self._can_sample, self._wants_sample, self._next_early_sample = True, False, 0
        self._examined: StartupCheck | None = None
        """Its replica is kept, to trace a NaN and to check eval mode."""
        self._evaluation: Recording | None = None
        self._has_judged_training = self.has_checked_eval_mode = False

    @property
    def optimizers(self) -> list[Optimizer]:
        return [optimizer for reference in self._optimizers if (optimizer := reference())]

    @property
    def is_checked(self) -> bool:
        """Whether enough is known to call it healthy."""
        loss = self.divergence.loss
        has_fallen = loss.smoothed < loss.first - _CLEAR_FALL * abs(loss.first)
        cannot_fall = "the optimiser" in self.checked and not self._measures_progress
        return self._has_judged_training or cannot_fall or (bool(self.checked) and has_fallen)

    @property
    def is_starting(self) -> bool:
        return self.steps < LOOKS[0] and self.start is not None

    @property
    def _measures_progress(self) -> bool:
        return not (self.alternates or self.acts)

    def adopt(self, optimizer: Optimizer, start: OptimizerStart | None) -> None:
        """Without `start`, it takes the place of an optimiser for the same weights."""
        reference, weights = weakref.ref(optimizer, self._release), weights_of(optimizer)
        if start is None:
            self._optimizers[self.trains.index(weights)] = reference
            self._buffer.then(
                self.divergence.restart
            )  # the weights may have been reset too, for another fold
            return
        self._optimizers.append(reference)
        self.trains.append(weights)
        self._weight_sample = None
        if self.start:
            self.start.optimizers.append(start)
        if self.gradient_checks:
            self.gradient_checks.weights += trained_by([optimizer])

    def is_for(self, optimizer: Optimizer) -> bool:
        return bool(self._modules) and weights_of(optimizer) in self.trains

    def trains_module(self, module: nn.Module) -> bool:
        return any(id(each) in weights for each in module.parameters() for weights in self.trains)

    def _release(self, _: object) -> None:
        if not self.optimizers:
            self._weight_sample = self.gradient_checks = None
            self._weight_copy = WeightCopy()

    def release(self) -> None:
        self.start = self._examined = self._layers = self._probe = self._evaluation = None
        self._borrow_weights = dict
        self._weight_sample = self.gradient_checks = None
        self._weight_copy = WeightCopy()

    # As the loop goes

    def after_backward(self, current: BackwardPass) -> None:
        if self.gradient_checks:
            self.gradient_checks.after_backward()
        if sample := self._weight_sample:
            if sample.is_armed:
                sample.after_backward()
            if sample.first is not None and current.scaled is None:
                current.gradients += put_gradient_sum(sample.first, self._buffer)
        probe, shown = self._probe, self._recorder.samples
        if probe and probe in shown and self._layers and self._layers.has_seen(probe):
            shown.remove(probe)

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        if self.start and self.is_starting and optimizer in (live := [each() for each in self._optimizers]):
            self.start.optimizers[live.index(optimizer)].stepped(optimizer)

    def take_step(self, passes: Sequence[BackwardPass], lost_batches: int) -> None:
        if self._layers is None and self._can_sample and self.is_starting and passes[0].recording:
            self._learn_layers(passes[0].recording)
        if self.gradient_checks:
            self._check_gradients(self.gradient_checks, lost_batches)
        if self._weight_sample is None:
            self._weight_sample, self._names_of_sample = WeightSample(self.optimizers, self._buffer), []
        sizes = self._weight_sample.after_step() if self._weight_sample.is_armed else None
        names = self._sampled_names() if sizes else ()
        probe, self.steps = self._probe and self._end_sample(), self.steps + 1
        look = self._read_changes() if self.start and self.steps in LOOKS else None
        self._buffer.then(partial(self._judge_step, passes, self._rates(), sizes, names, probe, look))
        if self.steps % STRIDE == 0:
            self._weight_sample.arm()
        if self._layers and self._can_sample and (self.steps % self._every == 0 or self._wants_sample):
            self._probe, self._wants_sample = self._layers.new_probe(), False
            self._recorder.samples += [self._probe] * self._layers.needs_pass

    def copy_weights(self) -> None:
        """Call it when all steps so far are known to be finite."""
        start = self.start or self._examined
        if start and not (start.copy and start.copy.obstacle):
            self._weight_copy.take(trained_by(self.optimizers))

    def called_without_gradients(self, module: nn.Module) -> None:
        """In train mode."""
        is_own = unwrapped(module) in self._modules and self.trains_module(module) and self._measures_progress
        if is_own and (finding := self._modes.called_without_gradients(self.name, module, self.steps)):
            self.log.add("loop", finding, self.steps - 1)

    def _rates(self) -> Rates:
        rates: list[float | Reading] = []
        for reference in self._optimizers:
            for group in getattr(reference(), "param_groups", ()):
                rate = group.get("lr")
                rates.append(self._buffer.put(rate) if isinstance(rate, Tensor) else rate or 0.0)
        return rates

    def _check_gradients(self, checks: loop_checks.GradientChecks, lost_batches: int) -> None:
        found = list(checks.after_step(lost_batches, self._weight_names))
        self.gradient_checks = None if checks.is_done else checks
        if self.alternates and self.steps == loop_checks.OFTEN and not checks.ever_had_gradient:
            found, self.start = [*found, loop_checks.cut_off()], None
        for finding in found:
            self.log.add("loop", finding, self.steps)

    def _in_eval_mode(self, modes: Mapping[nn.Module, bool]) -> bool:
        own = (training for module, training in modes.items() if self.trains_module(module))
        return not all(modes.values()) and set(own) == {False}

    def _learn_layers(self, recording: Recording) -> None:
        """From the first recorded pass, whose own measurements are the first sample."""
        self._can_sample, first_rows = False, self._recorder.first_rows
        if self.start:
            self.start.first_rows = first_rows
        with self._guarded("The layers could not be sampled"):
            parts = recording.cut(self._others(self))
            self.name = parts.title or self.name
            names = {
                key: parts.path(recording.names.get(value, "")) for key, value in recording.weights.items()
            }
            self._weight_names = {key: name for key, name in names.items() if name}
            models = [call.module for call in parts.model.calls]
            self._borrow_weights = partial(_weights_in, models, recording.weights)
            self._layers = LayerSamples(parts, self._buffer, self._borrow_weights)
            self._probe, self._can_sample = first_rows, True
            if len(models) == 1 and (model := models[0]()) is not None and model.training:
                known = {recording.names[each] for each in parts.model.constants if each in recording.names}
                self._recorder.evaluations[model] = Evaluation(known, self._evaluated)

    def _end_sample(self) -> LayerProbe | None:
        probe, self._probe = self._probe, None
        if probe and self._layers:
            if probe in self._recorder.samples:
                self._recorder.samples.remove(probe)
            self._can_sample = False
            with self._guarded("The layers could not be sampled"):
                self._layers.fill(probe)
                self._can_sample = True
        return probe

    def _sampled_names(self) -> list[str]:
        if self._weight_sample and not self._names_of_sample:
            weights = enumerate(self._weight_sample.weights)
            self._names_of_sample = [
                self._weight_names.get(id(each), f"weight {index}") for index, each in weights
            ]
        return self._names_of_sample

    def _read_changes(self) -> list[Callable[[], Changes]]:
        return [each.changes() for each in self.start.optimizers] if self.start else []

    # Once the numbers have been fetched

    def _judge_step(
        self,
        passes: Sequence[BackwardPass],
        given_rates: Rates,
        sizes: Callable[[float], StepSizes] | None,
        names: Sequence[str],
        probe: LayerProbe | None,
        look: list[Callable[[], Changes]] | None,
    ) -> None:
        loss, rates, step = sum(each.loss for each in passes), tuple(map(float, given_rates)), self.judged
        self.history.add_loss(loss)
        in_eval_mode = self._in_eval_mode(passes[0].modes)
        found = (
            self._schedule.after_step(sum(rates)),
            self._modes.after_step(self.name, in_eval_mode=in_eval_mode),
        )
        for finding in filter(None, found):
            self.log.add("loop", finding, step)
        if self.start:
            self.start.add(passes, rates)
            if look is not None:
                self._look(look)
        self.divergence.follows_loss &= self._measures_progress
        if sizes and names:
            self._sizes = sizes(passes[-1].scale or 1)
            self.divergence.after_sizes(step, self._sizes, names)
        self._warn(self.divergence.after_step(loss, sum(rates)))
        if self.divergence.near_threshold and step >= self._next_early_sample:
            self._wants_sample, self._next_early_sample = True, step + self._every
        if (probe or step % self._every == 0) and math.isfinite(loss):
            samples = []
            with self._guarded("The layers could not be sampled"):
                samples = self._layers.samples(probe, step) if probe and self._layers else []
            pairs = zip(self._names_of_sample, self._sizes.update if self._sizes else (), strict=False)
            samples += [Sample(step=step, layer=name, update=float(size)) for name, size in pairs]
            if samples:
                self.history.add_samples(samples)
                self._warn(self.divergence.after_samples(samples))
                self._on_samples(self, step, samples)
        self.judged += 1

    def _warn(self, finding: Finding | None) -> None:
        """Only a run that began well can diverge."""
        if finding and not self.log.has_early_fault:
            self.log.add("run", finding, self.judged)
        self.log.grade("diverging", self.divergence.severity)

    def broke(self, broken: BackwardPass, place: str, *, has_stepped: bool) -> None:
        """The loss or the gradient of a pass is not finite. The start may hold the cause."""
        if not has_stepped:
            self._weight_copy.take(trained_by(self.optimizers))
        start, weights, others = self.start or self._examined, self._weight_copy.fetch(), self._others(self)

        def explain() -> Finding:
            if broken.recording:
                return non_finite.explain(
                    broken, place, ReplicaSetup([broken.recording], (), others), weights
                )
            return non_finite.explain(broken, place, start and start.replica_setup(others), weights)

        finding = isolated(explain)
        if self.start and not has_stepped and finding.code != "bad_data":
            self.start.add([BackwardPass(losses=[broken.loss])], self.start.last_rates(self.optimizers))
            self.finish(broken=broken)
        elif not has_stepped:
            self.finish()
        self.start = None
        self.log.add("run", finding, self.judged)

    def finish(self, *, is_whole_run: bool = False, broken: BackwardPass | None = None) -> None:
        """Look at the start for the last time. All steps must have been judged."""
        if self.start:
            look = self._read_changes()
            self._buffer.transfer()
            self._look(look, ended=True, is_whole_run=is_whole_run, broken=broken)

    def _look(
        self,
        changes: list[Callable[[], Changes]],
        *,
        ended: bool = False,
        is_whole_run: bool = False,
        broken: BackwardPass | None = None,
    ) -> None:
        start = self.start
        assert start
        if start.is_due(ended=ended):
            with self._guarded("The checks of the set-up could not run"):
                if not (start.copy and start.copy.obstacle):
                    self._weight_copy.take(
                        [each for one in start.optimizers for each in one.weights if each.requires_grad]
                    )
                found = {key: pair for read in changes for key, pair in read().items()}
                weights, others = self._weight_copy.fetch(), self._others(self)
                present = Present(
                    found,
                    weights,
                    self._borrow_weights(),
                    others,
                    self._measures_progress,
                    is_whole_run,
                    broken,
                )
                isolated(partial(start.examine, present))
                self._note(start)
        if start.is_settled or ended:
            self.start, start.optimizers = None, []

    def _note(self, start: StartupCheck) -> None:
        if start.diagnosis is None:
            if error := self._recorder.error:
                self.log.fault(f"No pass of the model could be recorded. {error_text(error)}.", error)
            else:
                self.log.skip(
                    "No call of a model was seen. It may use no nn.Module, or was compiled before the watch."
                )
            return
        self._examined, self._has_judged_training = start, start.has_judged_training
        self.checked, self.constant_loss = start.checked, start.constant_loss
        if start.constant_loss is not None:
            self.divergence.loss.start = start.constant_loss
        elif "the loss" in self.checked:
            self.divergence.follows_loss = False
        self.log.replace("start", start.findings, start.steps - 1)
        self.log.replace_skipped(start.unchecked)
        self._check_eval_mode()

    def _evaluated(self, recording: Recording) -> None:
        self._evaluation = recording
        self._check_eval_mode()

    def _check_eval_mode(self) -> None:
        start, recording = self._examined, self._evaluation
        if not (start and recording and start.copy and start.evidence):
            return
        self._evaluation = None
        with self._guarded("Eval mode was not checked"):
            findings, is_whole = isolated(
                partial(eval_findings, start.copy, start.evidence, recording.cut(()))
            )
            self.has_checked_eval_mode = is_whole
            for finding in findings:
                self.log.add("run", finding, self.judged - 1)

    @contextmanager
    def _guarded(self, failure: str) -> Iterator[None]:
        """One part's failure leaves the others running."""
        try:
            yield
        except Exception as error:
            raise_if_from_signal(error)
            cause = (
                str(error).partition(". ")[0].rstrip(".")
                if isinstance(error, SkipscopeError)
                else error_text(error)
            )
            self.log.fault(f"{failure}. {cause}.", error)

    def summary(self) -> WatchedModel:
        return WatchedModel(
            name=self.name,
            steps=self.steps,
            losses=self.history.losses,
            constant_loss=self.constant_loss,
            samples=self.history.samples,
            findings=self.log.findings,
        )


def weights_of(optimizer: Optimizer) -> frozenset[int]:
    return frozenset(id(each) for group in optimizer.param_groups for each in group["params"])


def _weights_in(
    models: Sequence[Callable[[], nn.Module | None]], values: Mapping[int, Value]
) -> dict[Value, Tensor]:
    weights = (
        each for reference in models if (model := reference()) is not None for each in model.parameters()
    )
    return {values[id(each)]: each.detach() for each in weights if id(each) in values and is_readable(each)}
