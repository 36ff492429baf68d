"""Knows the kind of a run's objective, which may depend on the runs that take turns with it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from skipscope._utils.global_state import isolated
from skipscope.diagnosis.collectors.loop import LoweredValues, SameSide
from skipscope.graph import Graph
from skipscope.replay.critics import FirstStep, ScorePulls, weights_behind, weights_downstream
from skipscope.trials.objective_kind import ObjectiveKind, kind_of

Kind = ObjectiveKind


class RunObjective:
    """What the first step shows."""

    def __init__(self) -> None:
        self.kind = Kind.SUPERVISED
        self.partners = [self]
        """All that take turns with each other share this list."""
        self._alone, self._if_acting = Kind.SUPERVISED, Kind.VALUE_LEARNING
        self._acts = self._scores_twice = False
        self._first = FirstStep()
        self._downstream = self._upstream = frozenset[int]()
        self._observe: Callable[[object], object] = lambda _: None

    def learn(self, first: FirstStep, graphs: Sequence[Graph], observe: Callable[[object], object]) -> None:
        """`observe` is given a fact if the run pushes a critic's scores the wrong way."""
        recordings, self._first, self._observe = first.recordings, first, observe
        self._downstream = frozenset[int]().union(
            *(weights_downstream(each, first.own) for each in recordings)
        )
        self._upstream = frozenset[int]().union(*map(weights_behind, recordings))
        self._scores_twice = sum(len(each.whole.calls) for each in recordings) > 1
        self._alone, self._if_acting = (
            max((kind_of(each, acts=acts) for each in graphs), key=list(Kind).index) for acts in (False, True)
        )
        self._update()

    @property
    def partners_weights(self) -> frozenset[int]:
        """The ids of those that only the others train."""
        return frozenset[int]().union(*(each._first.own for each in self.partners)) - self._first.own

    def forget_first_step(self) -> None:
        self._first = self._first._replace(recordings=())

    def note_acting(self) -> None:
        """The model makes its own data, as in reinforcement learning."""
        self._acts = True
        self._update()

    def join(self, other: RunObjective) -> None:
        if other.partners is self.partners:
            return
        pairs = [(first, second) for first in self.partners for second in other.partners]
        self.partners += other.partners
        for each in other.partners:
            each.partners = self.partners
        self._update()
        for maker, critic in (pair for one in pairs for pair in (one, one[::-1])):
            if maker.kind is Kind.ADVERSARIAL and maker._is_opposed_by(critic):
                isolated(partial(maker._check_side, critic))
            elif maker.kind is Kind.POLICY_GRADIENT and maker._is_scored_by(critic):
                isolated(maker._check_values)

    def _is_scored_by(self, other: RunObjective) -> bool:
        return not self._downstream.isdisjoint(other._first.own)

    def _is_opposed_by(self, other: RunObjective) -> bool:
        """A surrogate that only fits data of its own is no discriminator."""
        sees_samples = other._scores_twice or not other._upstream.isdisjoint(self._first.own)
        return sees_samples and self._is_scored_by(other)

    def _update(self) -> None:
        is_acting = any(each._acts or each._alone.is_reinforcement for each in self.partners)
        for each in self.partners:
            if is_acting:
                is_scored = any(map(each._is_scored_by, self.partners))
                each.kind = Kind.POLICY_GRADIENT if is_scored else each._if_acting
            elif any(each._is_opposed_by(other) or other._is_opposed_by(each) for other in self.partners):
                each.kind = Kind.ADVERSARIAL
            else:
                each.kind = each._alone

    def _check_side(self, critic: RunObjective) -> None:
        wanted, judged = (
            ScorePulls(each._first, critic._first.own, self._first.own) for each in (self, critic)
        )
        for layer, pull in wanted.on_made.items():
            if pull == judged.on_made.get(layer) == -judged.on_others.get(layer, 0) != 0:
                self._observe(SameSide(wanted.node, is_raised=pull > 0))

    def _check_values(self) -> None:
        """An actor with a critic of rewards may have one of costs too, which has not yet been met."""
        wanted = ScorePulls(self._first, self._downstream, self._first.own)
        if set(wanted.on_made.values()) == {-1} and wanted.is_one_each:
            self._observe(LoweredValues(wanted.node))
