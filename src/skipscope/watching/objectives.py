"""Knows the kind of a run's objective, which may depend on the runs that take turns with it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from skipscope._utils.global_state import isolated
from skipscope.diagnosis.collectors.loop import SameSide
from skipscope.graph import Graph
from skipscope.replay.critics import ScorePulls, weights_downstream
from skipscope.replay.recording import Recording
from skipscope.trials.objective_kind import ObjectiveKind, kind_of

Kind = ObjectiveKind


class RunObjective:
    """What the first step shows."""

    def __init__(self) -> None:
        self.kind = Kind.SUPERVISED
        self.partners = [self]
        """All that take turns with each other share this list."""
        self._alone = self._if_acting = Kind.SUPERVISED
        self._acts = False
        self._own = self._downstream = frozenset[int]()
        self._recordings: Sequence[Recording] = ()
        self._on_same_side: Callable[[SameSide], None] = lambda _: None

    def learn(
        self,
        recordings: Sequence[Recording],
        graphs: Sequence[Graph],
        own: frozenset[int],
        on_same_side: Callable[[SameSide], None],
    ) -> None:
        """`own` are the ids of the weights that the run trains."""
        self._recordings, self._own, self._on_same_side = recordings, own, on_same_side
        self._downstream = frozenset[int]().union(*(weights_downstream(each, own) for each in recordings))
        self._alone, self._if_acting = (
            max((kind_of(each, acts=acts) for each in graphs), key=list(Kind).index) for acts in (False, True)
        )
        self._update()

    @property
    def partners_weights(self) -> frozenset[int]:
        """The ids of those that only the others train."""
        return frozenset[int]().union(*(each._own for each in self.partners)) - self._own

    def forget_first_step(self) -> None:
        self._recordings = ()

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
            if maker.kind is Kind.ADVERSARIAL and maker._is_scored_by(critic):
                isolated(partial(maker._check_side, critic))

    def _is_scored_by(self, other: RunObjective) -> bool:
        return not self._downstream.isdisjoint(other._own)

    def _update(self) -> None:
        is_acting = any(each._acts or each._alone.is_reinforcement for each in self.partners)
        for each in self.partners:
            is_scored = any(map(each._is_scored_by, self.partners))
            if is_acting:
                each.kind = Kind.POLICY_GRADIENT if is_scored else each._if_acting
            elif is_scored or any(other._is_scored_by(each) for other in self.partners):
                each.kind = Kind.ADVERSARIAL
            else:
                each.kind = each._alone

    def _check_side(self, critic: RunObjective) -> None:
        wanted, judged = (ScorePulls(each._recordings, critic._own, self._own) for each in (self, critic))
        for layer, pull in wanted.on_made.items():
            if pull == judged.on_made.get(layer) == -judged.on_others.get(layer, 0) != 0:
                self._on_same_side(SameSide(wanted.node, is_raised=pull > 0))
