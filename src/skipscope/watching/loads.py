"""Follows the weights that a script loads, up to the first call of a model that holds them."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from skipscope.capture.modules import parameters_of
from skipscope.capture.source import running_line
from skipscope.diagnosis.collectors.checkpoints import ChangedSinceLoad, PartialLoad
from skipscope.replay.device_buffer import is_readable

_MOST_LOADS, _SAMPLED = 16, 16
_MOST_CALLS = 1000
"""A model that is not among so many calls after its load is no longer waited for."""
_CORNER = slice(4), slice(64)
_FEWEST_NUMBERS, _RELATED = 16, 0.5
"""A corner of so many numbers resembles another if their cosine is above the second."""


class _Load:
    def __init__(self, module: nn.Module, state: Mapping[str, Any], keys: Any, *, samples: bool) -> None:
        """`keys` is what `load_state_dict` has returned."""
        self.module, self._line = weakref.ref(module), running_line()
        self._given, self._used = len(state), len(state) - len(keys.unexpected_keys)
        self._is_flat = all(isinstance(state[each], Tensor) for each in keys.unexpected_keys)
        weights, missing = _weights_of(module), set(keys.missing_keys)
        self._missing = [name for name in weights if name in missing]
        self._renamed = _renamed(self._missing, weights, state, keys.unexpected_keys)
        matrices = [name for name, each in weights.items() if name not in missing and _is_matrix(each)]
        chosen = matrices[:: max(len(matrices) // _SAMPLED, 1)] if samples else ()
        self._corners = {name: _corner(weights[name]) for name in chosen}

    @property
    def weights(self) -> dict[str, Tensor]:
        module = self.module()
        return {} if module is None else _weights_of(module)

    @property
    def is_open(self) -> bool:
        return bool(self._missing or self._corners) and self.module() is not None

    def supersede(self, later: "_Load") -> None:
        """Forget the weights that a later load has written."""
        filled = {id(each) for name, each in later.weights.items() if name not in later._missing}
        kept = {name for name, each in self.weights.items() if id(each) not in filled}
        self._missing = [name for name in self._missing if name in kept]
        self._corners = {name: each for name, each in self._corners.items() if name in kept}

    def facts(self) -> Iterator[PartialLoad | ChangedSinceLoad]:
        if self._missing:
            renamed = tuple((name, self._renamed[name]) for name in self._missing if name in self._renamed)
            yield PartialLoad(
                self._line, self._given, self._used, self._is_flat, tuple(self._missing), renamed
            )
        now = {
            name: each for name, each in self.weights.items() if name in self._corners and _is_matrix(each)
        }
        unrelated = tuple(name for name in now if _are_unrelated(_corner(now[name]), self._corners[name]))
        yield ChangedSinceLoad(self._line, len(now), unrelated)


class Loads(list[_Load]):
    """Those of which something is still to be seen."""

    def __init__(self) -> None:
        super().__init__()
        self._calls, self._known = 0, weakref.WeakSet[nn.Module]()

    def loaded(self, module: nn.Module, state: Mapping[str, Any], keys: Any, *, has_trained: bool) -> None:
        """Weights are read only before the training, since a target network may be loaded at every step."""
        if self or keys.missing_keys or not has_trained:
            new = _Load(module, state, keys, samples=not has_trained)
            for each in self:
                each.supersede(new)
            if new.is_open:
                self._calls, self._known = 0, weakref.WeakSet()
            self[:] = [each for each in (*self, new) if each.is_open][-_MOST_LOADS:]

    def called(self, module: nn.Module) -> Iterator[PartialLoad | ChangedSinceLoad]:
        self._calls += 1
        if self._calls > _MOST_CALLS:
            self.clear()
        if module in self._known:
            return
        self._known.add(module)
        own = set(map(id, parameters_of(module)))
        for each in [each for each in self if not own.isdisjoint(map(id, each.weights.values()))]:
            self.remove(each)
            yield from each.facts()


def _weights_of(module: nn.Module) -> dict[str, Tensor]:
    return dict(nn.Module.named_parameters(module))


def _renamed(
    missing: Sequence[str], weights: Mapping[str, Tensor], state: Mapping[str, Any], unused: Sequence[str]
) -> dict[str, str]:
    """One name is a shorter form of the other. That both have a part of their own counts only if it holds for
    most of the model, since a new head may have the shapes of an old one."""
    keys, pairs = {form: key for key in unused if missing for form in _shorter_forms(key)}, {}
    for name in (each for each in missing if not nn.parameter.is_lazy(weights[each])):
        found = (keys[form] for form in _shorter_forms(name) if form in keys)
        shaped = (each for each in found if getattr(state[each], "shape", None) == weights[name].shape)
        if key := next(shaped, None):
            pairs[name] = key
    is_most = len(pairs) > len(weights) / 2
    return {name: key for name, key in pairs.items() if is_most or name.count(".") != key.count(".")}


def _shorter_forms(name: str) -> list[tuple[str, ...]]:
    """The longest first. Each keeps the layer's own name, and every number."""
    parts = tuple(name.split("."))
    words = [at for at, part in enumerate(parts[:-2]) if not part.isdigit()]
    without_one = [parts[:at] + parts[at + 1 :] for at in words]
    return [parts, *without_one, *(parts[at + 1 :] for count, at in enumerate(words) if at == count)]


def _is_matrix(weight: Tensor) -> bool:
    is_plain = not nn.parameter.is_lazy(weight) and is_readable(weight) and weight.is_floating_point()
    return is_plain and weight.ndim > 1


def _corner(weight: Tensor) -> Tensor:
    return weight.detach()[_CORNER].to("cpu", torch.float32, copy=True)


def _are_unrelated(now: Tensor, loaded: Tensor) -> bool:
    """Weights that were pruned may have been rewound on purpose, as for a lottery ticket."""
    if now.shape != loaded.shape or now.numel() < _FEWEST_NUMBERS or not (now.all() and loaded.any()):
        return False
    return bool(torch.cosine_similarity(now.flatten(), loaded.flatten(), 0, eps=1e-30) < _RELATED)
