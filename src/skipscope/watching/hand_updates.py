"""Notices weights that change after a backward pass with no optimiser's step, and stands in for one.

The change is seen only at the loop's next call or backward pass, by reading a few entries of the weights.
"""

import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from skipscope._utils._torch import version
from skipscope._utils.instances import instances_of
from skipscope.capture.modules import parameters_of
from skipscope.diagnosis.collectors.trial import FIRST_TRIAL
from skipscope.replay.backward_pass import BackwardPass
from skipscope.replay.device_buffer import DeviceBuffer, Reading, own_numbers, spread_entries
from skipscope.replay.weight_holders import BareWeights
from skipscope.watching.optimizer_start import OptimizerStart
from skipscope.watching.unstepped import MANY_PASSES

_RUNS, _FEWEST_ENTRIES = 16, 8
_PATIENCE = 64
"""Weights that an optimiser holds may change so often before its first step, as they do under SAM."""
_MOST_TRIES = 3
"""A model is no longer looked at once so many steps of optimisers have followed its passes."""
_PARALLEL, _NEARLY_PARALLEL, _ALONG_THE_GRADIENT = 0.999, 0.9, 0.2

Readings = dict[int, tuple[Reading, Reading]]
"""By the id of each weight, some entries of it or of its gradient, and the sum of all."""


class HandUpdate(Optimizer):
    """It never steps. Its rate is the update over the gradient, or else the size of the first update."""

    def __init__(self, weights: Sequence[Tensor], buffer: DeviceBuffer) -> None:
        super().__init__(weights, {"lr": 0.0})
        self.start = OptimizerStart(self, buffer)
        self.start.kind = SGD
        self.steps, self.models = 0, weakref.WeakSet[nn.Module]()
        self._buffer, self._is_rate_rising = buffer, True
        self._before: Readings = {}
        self._gradients: Readings = {}
        self._version, self._is_in_pass = 0, False
        self._follows_version = self._follows_each_pass = True
        """A rule that has held through the first steps takes the place of reading the device."""

    @property
    def weights(self) -> list[Tensor]:
        weights: list[Tensor] = self.param_groups[0]["params"]
        return weights

    def keep_only(self, weights: list[Tensor]) -> None:
        self.param_groups[0]["params"], self.start.groups[0]["params"] = weights, list(weights)

    def before_backward(self, current: BackwardPass) -> None:
        self._is_in_pass = any(each in self.models for each in current.modes)
        self._version = sum(map(version, self.weights))
        has_rule = self._follows_version or (self._follows_each_pass and self._is_in_pass)
        is_known = has_rule and self.steps > FIRST_TRIAL and not self._is_rate_rising
        self._before = {} if is_known else self._read(lambda weight: weight)

    def after_backward(self, gradients: Mapping[int, Tensor | None]) -> None:
        if self._before:
            self._gradients = self._read(lambda weight: gradients.get(id(weight), weight.grad))

    def changed(self) -> set[int]:
        """The ids of the weights that have changed since the backward pass began."""
        has_new_version = self._version != sum(map(version, self.weights))
        if not self._before:
            is_step = has_new_version or not self._follows_version
            return set(map(id, self.weights)) if is_step else set()
        now, clipped = self._read(lambda weight: weight), self._read(lambda weight: weight.grad)
        self._buffer.transfer()
        changed = {key for key in now.keys() & self._before.keys() if _differ(now[key], self._before[key])}
        if not changed and self.steps and self._is_in_pass and self._cannot_move():
            return set(now)
        self._follows_version &= has_new_version == bool(changed)
        self._follows_each_pass &= bool(changed) or not self._is_in_pass
        if changed and (self.steps < FIRST_TRIAL or self._is_rate_rising):
            has_gradients = any(each[0].array.any() for each in clipped.values())
            self._estimate_rate(changed, now, clipped if has_gradients else self._gradients)
        return changed

    @property
    def has_left_gradients(self) -> bool:
        """False where hooks step and clear each weight's gradient inside the backward pass."""
        return bool(self._gradients)

    def has_zero_gradient(self, weight: Tensor) -> bool:
        """As before a layer of zeros, so that it cannot yet have changed."""
        return id(weight) in self._gradients and not self._gradients[id(weight)][0].array.any()

    def _cannot_move(self) -> bool:
        numbers = [each.array for pair in self._gradients.values() for each in pair]
        size = sum(float(np.abs(each).sum()) for each in numbers)
        return bool(numbers) and not 0 < size < math.inf

    @np.errstate(all="ignore")
    def _estimate_rate(self, changed: set[int], now: Readings, gradients: Readings) -> None:
        updates = {key: self._before[key][0].array.astype(float) - now[key][0].array for key in changed}
        keys = [key for key in changed if key in gradients]
        update = np.concatenate([updates[key] for key in keys] or list(updates.values()))
        gradient = np.concatenate([gradients[key][0].array for key in keys] or [0 * update]).astype(float)
        if not (update.any() and np.isfinite(update).all()):
            return
        cosine = update @ gradient / np.linalg.norm(update) / np.linalg.norm(gradient)
        if not self.steps and cosine < -_ALONG_THE_GRADIENT:
            self.param_groups[0]["maximize"] = self.start.groups[0]["maximize"] = True
        if self.param_groups[0].get("maximize"):
            gradient, cosine = -gradient, -cosine
        if not cosine > _PARALLEL or len(np.unique(update)) < _FEWEST_ENTRIES:
            self.start.kind = type(self)
        earlier = rate = self.param_groups[0]["lr"]
        if self.start.kind is SGD or (not self.steps and cosine > _NEARLY_PARALLEL):
            rate = update @ gradient / (gradient @ gradient)
        elif not self.steps or not earlier:  # the first step of Adam, say, is as large as its rate
            rate = np.median(np.abs(update[update != 0]))
        rate = earlier if math.isclose(rate, earlier, rel_tol=1e-3) else float(f"{rate:.3g}")
        self._is_rate_rising &= rate > earlier
        self.param_groups[0]["lr"] = rate
        if not self.steps:
            self.start.groups[0]["lr"] = rate

    def _read(self, part: Callable[[Tensor], Tensor | None]) -> Readings:
        found = ((id(each), own_numbers(part(each))) for each in self.weights)
        put, put_sum = self._buffer.put, self._buffer.put_sum
        return {
            key: (put(spread_entries(own.detach(), _RUNS)), put_sum(own))
            for key, own in found
            if own is not None
        }


class HandUpdates:
    def __init__(self, buffer: DeviceBuffer, restart: Callable[[], None]) -> None:
        """`restart` is called if the passes so far belong to steps that were missed."""
        self.known = weakref.WeakKeyDictionary[nn.Module, HandUpdate]()
        """Each lives as long as its models do."""
        self.pending: list[HandUpdate] = []
        """Those that may step on the latest backward pass."""
        self.candidate: HandUpdate | None = None
        """It holds the weights that no run trains."""
        self.is_in_use = False
        self._buffer, self._restart = buffer, restart
        self._tries = weakref.WeakKeyDictionary[nn.Module, int]()
        self._passes = self._changes = 0

    def consider(self, models: Sequence[nn.Module], loose: Callable[[], Sequence[Tensor]]) -> None:
        """No run trains these models of the coming pass. `loose` finds its other leaves."""
        models = [each for each in models if self._tries.get(each, 0) < _MOST_TRIES]
        if self.candidate and all(each in self.candidate.models for each in models):
            return
        weights = [each for model in models for each in parameters_of(model) if each.requires_grad]
        if weights := [each for each in weights if each.is_leaf]:
            self.candidate = HandUpdate(list(dict.fromkeys([*weights, *loose()])), self._buffer)
            self.candidate.models.update(models)
            self._passes = 0

    def considers(self, current: BackwardPass) -> bool:
        """Whether it is the pass of a model that has not yet stepped."""
        return self.candidate is not None and any(each in self.candidate.models for each in current.modes)

    def before_backward(self, current: BackwardPass) -> None:
        self._passes += 1
        if self.candidate and self._passes > MANY_PASSES:
            self._give_up(_MOST_TRIES)
        self.pending = [*dict.fromkeys(self.known.values()), *filter(None, [self.candidate])]
        self.is_in_use = bool(self.pending)
        for each in self.pending:
            each.before_backward(current)

    def optimizer_stepped(self) -> None:
        self.pending, self._changes = [], 0
        self._give_up(1)

    def forget(self, optimizers: Sequence[Optimizer]) -> None:
        for model in [model for model, each in self.known.items() if each in optimizers]:
            del self.known[model]

    def stepped(self) -> Iterator[HandUpdate]:
        for each in list(self.pending):
            if (changed := each.changed()) and (each.steps or self._admit(each, changed)):
                self.pending, each.steps = [], each.steps + 1
                yield each

    def _give_up(self, tries: int) -> None:
        for each in self.candidate.models if self.candidate else ():
            self._tries[each] = self._tries.get(each, 0) + tries
        self.candidate = None

    def _admit(self, candidate: HandUpdate, changed: set[int]) -> bool:
        """A model of which any weight has changed is trained whole. An attack changes only inputs."""
        moved = [each for each in candidate.models if not changed.isdisjoint(map(id, parameters_of(each)))]
        if not moved:
            return False
        may_precede_a_step = candidate.has_left_gradients and self._changes < _PATIENCE
        if may_precede_a_step and (self._changes or _is_in_an_optimizer(changed)):
            self._changes, self.pending = self._changes + 1, []
            if self._changes == _PATIENCE:
                self.candidate = None
                self._restart()
            return False
        whole = (each for each in moved if not isinstance(each, BareWeights))
        trained = changed.union(id(each) for model in whole for each in parameters_of(model))
        bare = (each for model in moved if isinstance(model, BareWeights) for each in parameters_of(model))
        trained.update(id(each) for each in bare if candidate.has_zero_gradient(each))
        others = [each for each in candidate.models if each not in moved]
        candidate.keep_only([each for each in candidate.weights if id(each) in trained])
        candidate.models, self.candidate, self._changes = weakref.WeakSet(moved), None, 0
        self.known.update(dict.fromkeys(moved, candidate))
        self.consider(others, list)
        return True


def _differ(now: Sequence[Reading], before: Sequence[Reading]) -> bool:
    return any(one.array.tobytes() != other.array.tobytes() for one, other in zip(now, before, strict=True))


def _is_in_an_optimizer(weights: set[int]) -> bool:
    found = (each for each in instances_of(Optimizer) if type(each) is not HandUpdate)
    groups = (group for each in found for group in vars(each).get("param_groups", ()))
    return any(id(each) in weights for group in groups for each in group["params"])
