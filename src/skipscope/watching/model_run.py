"""One model's run: its optimisers, its steps, and all that is found in them.

A step is *taken* as the loop takes it, and *judged* once its numbers have been fetched from the device.
"""

import math
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from skipscope.capture.modules import parameters_of, unwrapped
from skipscope.diagnosis.check import Part
from skipscope.diagnosis.collectors.loop import OFTEN, Clipping, NoGradient, WrongMode
from skipscope.diagnosis.collectors.trial import FIRST_TRIAL
from skipscope.diagnosis.judge import verdict_of
from skipscope.diagnosis.locator import Locator
from skipscope.graph import Value
from skipscope.replay.backward_pass import BackwardPass
from skipscope.replay.critics import FirstStep
from skipscope.replay.device_buffer import Reading, is_readable
from skipscope.replay.pass_recorder import Evaluation, PassRecorder
from skipscope.replay.recording import Recording
from skipscope.results.records import Sample
from skipscope.results.reports import WatchedModel
from skipscope.trials.loss_curve import LEAD
from skipscope.trials.step_sizes import STRIDE
from skipscope.watching.clips import Clips
from skipscope.watching.divergence import Divergence
from skipscope.watching.finding_log import FindingLog
from skipscope.watching.history import History
from skipscope.watching.layer_samples import LayerSamples, SampledPass
from skipscope.watching.loop_collectors import Gradients, Motion, Rates
from skipscope.watching.modes import Modes
from skipscope.watching.optimizer_start import OptimizerStart
from skipscope.watching.run_data import LossForm, RunData
from skipscope.watching.run_progress import RunProgress
from skipscope.watching.setup_judge import Look, SetupJudge
from skipscope.watching.startup_check import LOOKS, StartupCheck
from skipscope.watching.summary import Summary
from skipscope.watching.weight_sample import StepSizes, WeightSample, put_gradient_sum, trained_by, weights_of

_NOT_SAMPLED = "The layers could not be sampled"
_LONG_PAUSE = 20
_SHOWN_STEPS = 10, 20, 40, 70
"""A short run's heat maps get these samples too. They are too early for a trend, and are not judged."""
_DENSE_NORMS, _NORM_EVERY = 5 * STRIDE, 4 * STRIDE
"""The gradient's norm is taken at each measured step up to the first, and then once in the second."""


class ModelRun:
    """It lets go of the model as soon as the loop lets go of the optimisers, once its start is settled."""

    def __init__(
        self,
        first: BackwardPass,
        recorder: PassRecorder,
        others: Callable[["ModelRun"], frozenset[int]],
        log: FindingLog,
        every: int,
        on_samples: Callable[["ModelRun", int, list[Sample]], None],
    ) -> None:
        """`others` gives the ids of the weights that other runs train."""
        self.log, self.steps, self.judged, buffer = log, 0, 0, recorder.buffer
        log.locator = Locator()
        self.has_layers = any(each.numel() > 1 for each in first.weights)
        self.has_loss = True
        """False for a stage of a pipeline that is given the gradient of its outputs."""
        self._is_side_loss = not first.shows_calls and any(map(recorder.was_called, first.modes))
        """It calls no module, and is for some weights of a model that the loop calls for another loss."""
        self.shapes = tuple(each.shape for each in first.weights)
        self.trains: list[frozenset[int]] = []
        """For each optimiser, the ids of its weights."""
        self.alternates = False
        """Another run has stepped between two of its steps."""
        self.has_rounds = False
        """It has paused while others took many steps."""
        self.is_abandoned = False
        """The loop has let go of its optimisers."""
        self.history, self.divergence, self._clips = History(), Divergence(), Clips()
        self.setup = SetupJudge(buffer, log, lambda: others(self) | self.objective.partners_weights)
        self.objective = self.setup.objective
        self.progress = RunProgress(self.setup, self.history, self.divergence, self.has_layers)
        self.data, self.trains_in_eval_mode = RunData(buffer, log, self.progress), False
        self.setup.why_unrecorded = lambda: recorder.error
        self.gradients: Gradients | None = Gradients()
        self._recorder, self._buffer, self._on_samples = recorder, buffer, on_samples
        self._others, self._every, self._rate_log, self._motion = others, every, Rates(), Motion()
        self._modules = weakref.WeakKeyDictionary(dict.fromkeys(map(unwrapped, first.modes)))
        self._is_own = weakref.WeakKeyDictionary[nn.Module, bool]()
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self.modes = Modes(log.model, lambda: self._layers.layers_with_modes if self._layers else [])
        self._weight_sample: WeightSample | None = None
        self._weight_names: dict[int, str] = {}
        self._updates: list[tuple[str, float]] = []
        self._layers: LayerSamples | None = None
        self._knows_layers = self._wants_sample = False
        self._next_early_sample, self._only_shown = 0, set[int]()

    @property
    def optimizers(self) -> list[Optimizer]:
        return [optimizer for reference in self._optimizers if (optimizer := reference())]

    @property
    def weights(self) -> frozenset[int]:
        """The ids of those that it trains."""
        return frozenset[int]().union(*self.trains)

    @property
    def design(self) -> Hashable:
        """The same for copies of a model whose optimisers one line has built."""
        line = self.log.locator.lines.get(Part.OPTIMIZER)
        return self.shapes, line and (line.file, line.number)

    @property
    def modules(self) -> list[nn.Module]:
        return list(self._modules)

    @property
    def has_modules(self) -> bool:
        """False once the loop has let go of them."""
        return bool(self._modules)

    @property
    def is_auxiliary(self) -> bool:
        """Whether it only serves other models, so that their progress is its own."""
        return (self._is_side_loss and self.alternates and self.progress.has_fallen) or not (
            self.has_loss and self.has_layers
        )

    @property
    def is_starting(self) -> bool:
        return self.steps < LOOKS[0] and self.setup.start is not None

    def adopt(self, optimizer: Optimizer, start: OptimizerStart | None) -> None:
        """Without `start`, it takes the place of an optimiser for the same weights."""
        reference, weights = weakref.ref(optimizer, self._release), weights_of(optimizer)
        self.is_abandoned = False
        if start is None:  # the weights may have been reset too, for another fold
            self._optimizers[self.trains.index(weights)] = reference
            self._buffer.then(self.divergence.restart)
            self._buffer.then(self.data.restart)
            return
        self._optimizers.append(reference)
        self.trains.append(weights)
        self._weight_sample = None
        if self.setup.start:
            self.setup.start.optimizers.append(start)
        if self.gradients:
            self.gradients.weights += trained_by([optimizer])

    def is_for(self, optimizer: Optimizer) -> bool:
        return self.has_modules and weights_of(optimizer) in self.trains

    def trains_module(self, module: nn.Module) -> bool:
        return any(id(each) in weights for each in parameters_of(module) for weights in self.trains)

    def _release(self, _: object) -> None:
        if not self.optimizers:
            self._weight_sample = self.gradients = None
            self.is_abandoned = True

    def release(self) -> None:
        self._layers = self._weight_sample = self.gradients = None
        self.objective.forget_first_step()
        self.log.locator = Locator(callers=())
        self.setup.release()

    # As the loop goes

    def after_backward(self, current: BackwardPass) -> None:
        if self.gradients:
            self.gradients.after_backward()
        if sample := self._weight_sample:
            if sample.is_armed:
                sample.after_backward()
            if sample.first is not None and current.scaled is None:
                current.gradients += put_gradient_sum(sample.first, self._buffer)
        if self._layers and self._layers.probe:
            self._layers.after_backward()

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        start = self.setup.start
        if start and self.is_starting and optimizer in (live := [each() for each in self._optimizers]):
            start.optimizers[live.index(optimizer)].stepped(optimizer)

    def alternate_with(self, other: "ModelRun", steps: int) -> None:
        """That was the last to take one of so many steps between two of its own."""
        self.alternates = True
        if min(steps, other.steps) >= _LONG_PAUSE:
            self.has_rounds = True
            self._buffer.then(lambda: self.divergence.loss.resume())
        with self.log.guarded("The kind of objective was not found"):
            self.objective.join(other.objective)

    def take_step(self, passes: Sequence[BackwardPass], lost_batches: int) -> None:
        if not self._knows_layers and self.is_starting and passes[0].recording:
            self._learn_layers(passes[0].recording)
            self._learn_objective([each.recording for each in passes if each.recording])
        if self.steps == FIRST_TRIAL:
            self.objective.forget_first_step()
        if self.gradients:
            self._check_gradients(self.gradients, lost_batches)
        if (weights := self._weight_sample) is None:
            weights = self._weight_sample = WeightSample(self.optimizers, self._weight_names, self._buffer)
        sizes = weights.after_step() if weights.is_armed else None
        layers = self._end_sample() if self._layers and self._layers.probe else None
        self.note_mode(self.modes.stepped(lambda: passes[0].recording))
        self.steps += 1
        look = self.setup.prepare_look(self.steps)
        self.trains_in_eval_mode = in_eval_mode = self._in_eval_mode(passes[0].modes)
        self._buffer.then(partial(self._judge_step, passes, self._rates(), sizes, layers, look, in_eval_mode))
        if self.steps % STRIDE == 0:
            weights.arm(takes_norm=self.steps <= _DENSE_NORMS or self.steps % _NORM_EVERY == 0)
        if self._layers and (
            self.steps % self._every == 0
            or self._wants_sample
            or (self.steps in _SHOWN_STEPS and self.steps < self._every)
        ):
            if self.steps % self._every and not self._wants_sample:
                self._only_shown.add(self.steps)
            self._wants_sample = False
            self._layers.begin()

    def called(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not (self._layers and self._layers.layers_with_modes):
            return
        if (is_own := self._is_own.get(module)) is None:
            is_own = self._is_own[module] = unwrapped(module) in self._modules and self.trains_module(module)
        if is_own:
            self.modes.called(module, args, kwargs)

    def note_mode(self, wrong: WrongMode | None) -> None:
        """A model that makes its own data, or another's, may do so in train mode."""
        if wrong and self.objective.kind.must_beat_constant:
            self.log.observe("loop", wrong, self.steps - 1)

    def _rates(self) -> list[float | Reading]:
        rates: list[float | Reading] = []
        for reference in self._optimizers:
            for group in getattr(reference(), "param_groups", ()):
                rate = group.get("lr")
                rates.append(self._buffer.put(rate) if isinstance(rate, Tensor) else rate or 0.0)
        return rates

    def _check_gradients(self, gradients: Gradients, lost_batches: int) -> None:
        log = gradients.after_step(lost_batches, self._weight_names)
        self.log.observe("loop", log, self.steps)
        self.gradients = gradients if log.steps < FIRST_TRIAL else None
        if self.alternates and self.steps == OFTEN and not gradients.ever_had_gradient:
            self.log.observe("loop", NoGradient(), self.steps)
            self.setup.release()

    def _in_eval_mode(self, modes: Mapping[nn.Module, bool]) -> bool:
        own = (training for module, training in modes.items() if self.trains_module(module))
        return not all(modes.values()) and set(own) == {False}

    def _learn_layers(self, recording: Recording) -> None:
        """From the first recorded pass."""
        self._knows_layers = True
        if self.setup.start:
            self.setup.start.first_rows = self._recorder.first_rows
        with self.log.guarded(_NOT_SAMPLED):
            parts = recording.cut(self._others(self))
            models = [call.module for call in parts.model.calls]
            self.log.locator.models = {parts.prefixes[call.path]: call.module for call in parts.model.calls}
            self._weight_names = parts.weight_names
            self.setup.borrow_weights = partial(_weights_in, models, recording.weights)
            if len(models) == 1 and (model := models[0]()) is not None and model.training:
                known = {recording.names[each] for each in parts.model.constants if each in recording.names}
                evaluation = Evaluation(known, lambda found: self.setup.evaluated(found, self.judged - 1))
                self._recorder.evaluations[model] = evaluation
            self._layers = LayerSamples(parts, self._recorder, self._buffer, self.setup.borrow_weights)

    def _learn_objective(self, recordings: Sequence[Recording]) -> None:
        with self.log.guarded("The kind of objective was not found"):
            graphs = [each.cut(self._others(self)).graph()[0] for each in recordings]
            ascends = any(group.get("maximize") for each in self.optimizers for group in each.param_groups)
            self.data.loss_form = LossForm.of(graphs[0])
            first = FirstStep(recordings, self.weights, -1 if ascends else 1)
            self.objective.learn(first, graphs, partial(self.log.observe, "loop", step=0))

    def _end_sample(self) -> Callable[[int], SampledPass] | None:
        """After a failure, no more are taken."""
        layers, self._layers = self._layers, None
        assert layers
        with self.log.guarded(_NOT_SAMPLED):
            samples, self._layers = layers.end(), layers
            return samples
        return None

    # Once the numbers have been fetched

    def _judge_step(
        self,
        passes: Sequence[BackwardPass],
        given_rates: Sequence[float | Reading],
        sizes: Callable[[float], StepSizes] | None,
        layers: Callable[[int], SampledPass] | None,
        look: Look | None,
        in_eval_mode: bool,
    ) -> None:
        loss, rates, step = sum(each.loss for each in passes), tuple(map(float, given_rates)), self.judged
        self.history.add_loss(loss)
        self.history.rates.add(step, max(rates, default=0.0))
        self.log.observe("loop", self._rate_log.after_step(sum(rates)), step)
        is_in_wrong_mode = self.log.observe("loop", self.modes.trained(in_eval_mode=in_eval_mode), step)
        if is_in_wrong_mode and step < FIRST_TRIAL and "eval_mismatch" not in self.log.ignored:
            self.log.overrule_forecasts(step, "note", "at_risk", "failing")  # its norms were switched off
        if self.setup.start:
            self.setup.start.add(passes, rates)
            self._judge_clips(passes, self.setup.start)
        if look:
            look()
            self._follow_constant_guess()
        self.divergence.follows_loss &= self.objective.kind.must_fall and (
            self.has_layers or not self.alternates
        )
        if sizes and (measured := sizes(passes[-1].scale or 1)).names:
            self._updates = list(zip(measured.names, measured.update.tolist(), strict=True))
            self.divergence.after_sizes(step, measured)
            if measured.norm is not None:
                self.history.gradient_norms.add(step, measured.norm)
            if self.setup.start:
                self.setup.start.measured.append(measured.summary(rates))
            if self.log.observe("loop", self._motion.after_sizes(measured), step):
                self.log.withdraw_warning(step)
        self.log.warn(self.divergence.after_step(loss, sum(rates), passes[0].count), step)
        if self.divergence.near_threshold and step >= self._next_early_sample:
            self._wants_sample, self._next_early_sample = True, step + self._every
        if (layers or step % self._every == 0) and math.isfinite(loss):
            self._add_samples(layers, is_judged=step not in self._only_shown)
            if step > LOOKS[1] and self.progress.beats_constant(2 * LEAD if step > LOOKS[-1] else 1 / 2):
                self.log.overrule_forecasts(step, "at_risk", "failing")
        self.log.regrade(self.divergence.recovery)
        self.data.trained(passes, step + 1)
        self.judged += 1

    def _judge_clips(self, passes: Sequence[BackwardPass], start: StartupCheck) -> None:
        """One that has no effect is no mistake of the loop that would explain a poor start."""
        found = self._clips.after_step(passes, self.weights) if any(each.clips for each in passes) else None
        if isinstance(found, Clipping):
            start.clipping = found
        self.log.observe("loop" if isinstance(found, Clipping) else "run", found, self.judged)

    def _follow_constant_guess(self) -> None:
        if (constant := self.setup.found.constant_loss) is not None:
            # Where nearly all examples are of one class, each of the others is a spike above that loss.
            classes = self.data.loss_form.classes
            self.divergence.loss.start = max(constant, math.log(classes) / 4) if classes else constant
        elif self.setup.found.has_checked_loss and self.objective.kind.must_beat_constant:
            self.divergence.follows_loss = False

    def _add_samples(self, layers: Callable[[int], SampledPass] | None, *, is_judged: bool) -> None:
        samples, step = list[Sample](), self.judged
        with self.log.guarded(_NOT_SAMPLED):
            samples, weights, terms = layers(step) if layers else SampledPass([], {}, {})
            self.history.add_terms(step, terms)
            if layers and is_judged and self.divergence.after_loss_weights(weights):
                self.log.withdraw_warning(step, since=step - self._every)
        if samples := samples + [Sample(step=step, layer=name, update=size) for name, size in self._updates]:
            self.history.add_samples(samples)
            self._on_samples(self, step, samples)
        if samples and is_judged:
            trends = self.divergence.after_samples(
                samples, self.objective.kind, beats_constant=self.progress.beats_constant()
            )
            self.divergence.layers_have_failed = self.log.warn(trends, step)

    def summary(self) -> Summary:
        findings, found, progress = self.log.findings, self.setup.found, self.progress
        model = WatchedModel(
            name=self.log.model,
            steps=self.steps,
            verdict=verdict_of(findings, can_tell=self.has_loss and progress.can_tell),
            is_auxiliary=self.is_auxiliary,
            losses=self.history.losses if self.has_loss else (),
            validation_losses=validation.losses if (validation := self.data.log.validation) else (),
            loss_terms=tuple((name, each.points) for name, each in self.history.terms.items()),
            rates=self.history.rates.points,
            gradient_norms=self.history.gradient_norms.points,
            constant_loss=found.constant_loss,
            objective=self.objective.kind.value,
            is_progress_judged=progress.can_be_judged,
            samples=self.history.samples,
            findings=findings,
        )
        unchecked = (*(() if progress.is_shown else found.doubts), *self.log.unchecked)
        is_checked = found.has_checked_optimizer or progress.can_tell or self.is_auxiliary
        return Summary((model,), (), self.setup.checked + self.data.checked, unchecked, not is_checked)


def _weights_in(
    models: Sequence[Callable[[], nn.Module | None]], values: Mapping[int, Value]
) -> dict[Value, Tensor]:
    weights = (
        each for reference in models if (model := reference()) is not None for each in parameters_of(model)
    )
    return {values[id(each)]: each.detach() for each in weights if id(each) in values and is_readable(each)}
