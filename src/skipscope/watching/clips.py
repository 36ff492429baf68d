"""Follows the calls that clip a run's gradients, in its first steps."""

import math
from collections.abc import Container, Sequence
from statistics import median

from skipscope.diagnosis.collectors.loop import Clipping, IdleClipping
from skipscope.replay.backward_pass import BackwardPass


class Clips:
    def __init__(self) -> None:
        self._steps = self._idle_steps = 0
        self._kept: list[float] = []

    def after_step(
        self, passes: Sequence[BackwardPass], weights: Container[int]
    ) -> Clipping | IdleClipping | None:
        """Call it once the passes' numbers have been fetched. `weights` are the ids of the run's own."""
        own = [(each, clip) for each in passes for clip in each.clips if clip.weight in weights]
        if not (effective := [pair for pair in own if not pair[1].is_early]):
            self._idle_steps += bool(own)
            return IdleClipping(own[0][1].line, own[0][1].limit, self._idle_steps) if own else None
        current, clip = effective[-1]
        self._steps, self._idle_steps = self._steps + 1, 0
        if clip.norm is not None and 0 < (norm := float(clip.norm)) < math.inf:
            self._kept.append(min(clip.limit / norm, 1))
        kept, scale = median(self._kept) if self._kept else None, current.scale if clip.is_scaled else None
        return Clipping(clip.line, clip.limit, self._steps, kept, scale)
