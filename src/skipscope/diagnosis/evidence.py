"""What the checks look at."""

import math
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from skipscope.capture import Loss
from skipscope.diagnosis.constant_guess import ConstantGuess
from skipscope.diagnosis.eval_screen import EvalScreen
from skipscope.diagnosis.fault import Severity
from skipscope.diagnosis.held_signals import HeldSignals
from skipscope.diagnosis.loss_graph import LossGraph, predictions_behind
from skipscope.diagnosis.passes import Passes
from skipscope.diagnosis.probe import Probe, Response, held_features
from skipscope.diagnosis.profiled_graph import ProfiledGraph
from skipscope.diagnosis.risk import Risk, risk_score
from skipscope.diagnosis.trace import Trace
from skipscope.diagnosis.training_setup import TrainingSetup
from skipscope.errors import ModelError
from skipscope.global_state import fork_rng, paused_gc
from skipscope.graph import Graph, Value
from skipscope.graph.layers import (
    weight_layer,
)
from skipscope.measurement import measure_graph
from skipscope.measurement.loss import implied_loss, total_of

_WIDE_RESNET, _CHAOS_MARGIN = 1024, 4
"""ResNet-101 and -152 start out chaotic, and are known to train given a warm-up. So chaos alone does not fail
a residual network this wide, if its score without `log_nlc` is this far on the healthy side."""
_MANY_CONVOLUTIONS, _TOLERATED_CHAOS = 16, 2000
"""Normalised convolutional networks, from MobileNet to Inception, start with a nonlinearity coefficient of up
to about 1,000. Noise on single pixels, which it measures, is not how images differ."""
_MANY_SKIPS = 4
_HUGE_OUTPUTS = 20
_FAINT_ANGLE, _FAINT_RMS, _MOSTLY_SATURATED = math.radians(1), 0.01, 0.5
_LAST_WEIGHTS = 0.2
"""More weights only make an update larger. If this fraction's is enough, the others' need not be found."""
_MOST_INPUTS = 256
"""The angles of so many inputs are far more exact than a verdict needs."""


@dataclass
class DataRead:
    """How far the search for bad batches got."""

    batches: int = 0
    is_partial: bool = False
    """It ended before the epoch did."""
    has_one_class: bool = False


@dataclass
class Evidence(ProfiledGraph):
    """A measured pass, and what further passes and trials have added."""

    setup: TrainingSetup
    passes: Passes
    response: Response | None = None
    """None after an overflow, and where no weights come before the head."""
    numbers: dict[Value, Tensor] = field(default_factory=dict)
    """Those of the output and the features, where the measured pass has kept them."""
    trace: Trace | None = None
    """The trial of the user's optimiser, once it has run."""
    remedies: tuple[Trace, ...] = ()
    """The trials with other rates or weights, once they have."""
    sought_remedy: bool = False
    """No mistake explains the trial's failure, so remedies were tried or, where none can be, wanted."""
    data: DataRead = field(default_factory=DataRead)
    _recorded_loss: tuple[LossGraph, float] | None = None

    @classmethod
    def of(cls, setup: TrainingSetup) -> "Evidence":
        """The probe and the loss's checks read the measured pass, unless it has let go of what they need."""
        state, held = setup.saved_state(), HeldSignals()
        with paused_gc(), state.restored(), torch.inference_mode(False), torch.enable_grad():
            profile, graph = measure_graph(
                setup.model, setup.batch, setup.loss, observer=held, most_inputs=_MOST_INPUTS
            )
            evidence = cls(profile, graph, setup, Passes(setup, graph, state))
            evidence._keep_numbers(held)
            probe = evidence._probe()
            first = probe.response(held, 1.0 if setup.optimizers else _LAST_WEIGHTS) if probe else None
            graph.release()
            del held
        if probe:
            evidence.response = evidence._whole_response(probe, first)
        return evidence

    def _whole_response(self, probe: Probe, first: tuple[Response, Tensor] | None) -> Response | None:
        """`first` is from the measured pass, in which not all weights may have counted."""
        response = first and probe.with_noise(*first)
        if response and self.setup.optimizers and not probe.has_frozen_weights:
            return response
        if response and not self.setup.optimizers and self._risk_of(response).score <= 0:
            return response
        whole = probe.in_new_pass()
        if whole and response:
            return replace(whole[0], signal_fraction=response.signal_fraction)
        return whole and probe.with_noise(*whole)

    def _keep_numbers(self, held: HeldSignals) -> None:
        output, features = held.tensors([self.graph.output]) or {}, held_features(held, self.features)
        found = output | ({} if features is None else {self.features: features})
        self.numbers = {value: tensor.detach() for value, tensor in found.items()}
        if self.loss and self.graph.through_loss:
            self._recorded_loss = _with_predictions(self.graph.through_loss(self.loss), held)
        elif self.has_loss:
            self._recorded_loss = _with_predictions(self.graph, held)

    def _probe(self) -> Probe | None:
        if not all(row.finite for row in self.profile.layers):
            return None
        return Probe.of(self.passes, self.features, self.head, self.head_gain)

    @cached_property
    def loss(self) -> Loss | None:
        """The user's; or, unless the model returns its own, the one that the labels imply."""
        if self.graph.loss_values:
            return self.setup.loss
        return implied_loss(self.graph, self.setup.batch.labels)

    @property
    def has_loss(self) -> bool:
        return bool(self.loss or self.graph.loss_values)

    @property
    def can_train(self) -> bool:
        return self.graph.has_gradient and math.isfinite(self.profile.loss or 0.0)

    @property
    def objectives(self) -> tuple[Value, ...]:
        """Where the gradient starts."""
        return self.graph.loss_values or (self.graph.output,)

    @cached_property
    def losses(self) -> LossGraph | None:
        """None without a loss, and for one that cannot be run again."""
        if not self.has_loss:
            return None
        if self._recorded_loss is None:
            held = HeldSignals(
                {value.node.key for value in predictions_behind(self.objectives) if value.node}
            )
            with self.passes.preserved():
                graph = self.passes.record(grad=True, loss=self.loss, observer=held)
                self._recorded_loss = _with_predictions(graph, held)
                graph.release()
        losses, loss = self._recorded_loss or (None, math.nan)
        return losses if losses and losses.reproduces(loss) else None

    @cached_property
    def constant_guess(self) -> ConstantGuess | None:
        if self.losses is None:
            return None
        with fork_rng(), closing(self.setup.batches()) as batches:
            return ConstantGuess(self.losses, batches)

    @cached_property
    def eval_graph(self) -> Graph | None:
        """Its output keeps its numbers. None if the model does not run in eval mode."""
        try:
            with self.passes.probing(eval_mode=True):
                return self.passes.record([self.graph.output])
        except ModelError:
            return None

    @cached_property
    def eval_screen(self) -> EvalScreen | None:
        return EvalScreen.of(self.passes, self.features, self.numbers)

    @property
    def runs_in_eval_mode(self) -> bool:
        return bool(self.eval_screen or self.eval_graph)

    @property
    def fails(self) -> bool | None:
        """Whether the trial foretells a failure. None without a trial that can tell."""
        return None if self.trace is None or self.trace.verdict is None else self.trace.verdict != "healthy"

    @property
    def cure(self) -> Trace | None:
        """The best remedy, if it helped."""
        helping = [each for each in self.remedies if each.improves_on(self.trace)]
        return min(helping, key=lambda each: (each.verdict != "healthy", each.score or 0.0), default=None)

    def suspect_large_outputs(self) -> None:
        """Once a trial has failed, huge features are a fault even where the risk score let them pass."""
        if not self.trained and max(self.body[-1].rms, self.last_row.rms) > _HUGE_OUTPUTS:
            self.risk = replace(self.risk, overruled=True)

    @property
    def has_degenerate_features(self) -> bool:
        """Whether the rows alone show a fault of depth, for a model whose response cannot be probed."""
        last, is_saturated = self.body[-1], any((row.saturated or 0) > _MOSTLY_SATURATED for row in self.body)
        is_scaled_badly = last.rms < _FAINT_RMS or max(last.rms, self.last_row.rms) > _HUGE_OUTPUTS
        return not self.trained and (last.angle < _FAINT_ANGLE or is_scaled_badly or is_saturated)

    def trust_trial(self) -> None:
        """Let the trial, and not the risk score, decide whether the initial weights are at fault."""
        if self.cure and self.cure.trial.new_weights:
            self.risk = replace(self.risk, overruled=True)
            return
        # Outputs that are far too large remain a fault, even where a lower rate gets round them.
        rate_is_enough = self.cure and not self.risk.dominated_by("logit_scale")
        tried_in_vain = self.risk.verdict == "at_risk" and any(
            each.trial.new_weights for each in self.remedies
        )
        if self.fails is False or rate_is_enough or (tried_in_vain and not self.cure):
            self.risk = replace(self.risk, overruled=False)

    @property
    def severity_of_cause(self) -> Severity:
        """That of a definite mistake, which a run may still survive."""
        return "failing" if self.trace and self.trace.verdict == "failing" else "at_risk"

    def severity_of_suspect(self, strong: bool) -> Severity | None:
        """That of something unusual, which is a mistake only if it does harm."""
        if self.fails:
            return self.severity_of_cause
        return None if not strong else "at_risk" if self.fails is None else "note"

    @cached_property
    def risk(self) -> Risk:
        return self._risk_of(self.response) if self.response else Risk({})

    def _risk_of(self, response: Response) -> Risk:
        logit_rms = self.rows[self.head.logits].rms if self.head else 1.0
        return risk_score(response, self.design, logit_rms=logit_rms)

    @cached_property
    def severity(self) -> Severity:
        """That of a fault which is a matter of degree."""
        if self.fails:
            return self.severity_of_cause
        if self._tolerates_chaos:
            # An encoder whose stages are all read lies off the trunk, with its skip connections.
            is_residual = sum(each.is_skip for each in self.all_merges) >= _MANY_SKIPS
            return "at_risk" if self.risk.verdict == "failing" and not is_residual else "note"
        wide = self.response is not None and self.response.width >= _WIDE_RESNET
        only_chaos = self.risk.score < self.risk.contributions.get("log_nlc", 0) - _CHAOS_MARGIN
        failing = self.risk.verdict == "failing" and not (wide and only_chaos and self.has_skips)
        return "failing" if failing else "at_risk"

    @property
    def _tolerates_chaos(self) -> bool:
        """Whether it is a normalised convolutional network, with nothing else against it."""
        if not (self.response and self.is_normalised and self.risk.overruled is None and self.risk.score > 0):
            return False
        convolutions = sum(each.is_convolution for each in filter(None, map(weight_layer, self.graph.rows)))
        is_moderate = (self.response.nlc or 0) < _TOLERATED_CHAOS
        return (
            convolutions >= _MANY_CONVOLUTIONS
            and is_moderate
            and self.risk.without_chaos < -_CHAOS_MARGIN / 2
        )


def _with_predictions(graph: Graph, held: HeldSignals) -> tuple[LossGraph, float] | None:
    """The operations of a pass's loss, and its value. None if the predictions have not been kept."""
    if (numbers := held.tensors(predictions_behind(graph.loss_values))) is None or not graph.losses:
        return None
    released = replace(graph)
    released.release()
    return LossGraph(released, numbers), float(total_of(graph.losses).detach())
