"""What to call a module that the loop calls by itself, and which model holds a weight."""

import gc
import sys
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from skipscope.capture.modules import members, parameters_of, unwrapped
from skipscope.replay.replica import ReplicaModule


class ModuleNames:
    def __init__(self) -> None:
        self._names = weakref.WeakKeyDictionary[nn.Module, str]()
        self._owners: dict[int, weakref.ref[nn.Module] | None] = {}

    def titles(self, models: Mapping[str, nn.Module]) -> dict[str, str]:
        """Of several, each is called by its path in the largest module that holds it, or else by the script's
        variable. Otherwise a model is called by its class."""
        if len(models) < 2:
            return {key: type(each).__name__ for key, each in models.items()}
        if missing := {each for each in models.values() if each not in self._names}:
            variables = {id(each): name for name, each in vars(sys.modules["__main__"]).items()}
            self._names.update({each: variables.get(id(each), type(each).__name__) for each in missing})
            for root in _roots():
                self._names.update(
                    {each.module: each.path for each in members(root) if each.path and each.module in missing}
                )
        titles: dict[str, str] = {}
        for key, model in models.items():
            name = self._names[model]
            is_taken = name in titles.values() or hasattr(ReplicaModule, name)
            titles[key] = f"{name}#{len(titles)}" if is_taken else name
        return titles

    def owner(self, arguments: Sequence[Any]) -> nn.Module | None:
        """The largest module that holds the first weight among them."""
        weight = next(
            (each for each in arguments if isinstance(each, nn.Parameter) and each.requires_grad), None
        )
        if weight is None:
            return None

        def holds(module: nn.Module | None) -> bool:
            return module is not None and any(each is weight for each in parameters_of(module))

        if id(weight) not in self._owners or ((known := self._owners[id(weight)]) and not holds(known())):
            self._owners[id(weight)] = next(map(weakref.ref, filter(holds, _roots())), None)
        return owner() if (owner := self._owners[id(weight)]) else None


def _roots() -> list[nn.Module]:
    """No reference leads to a parent, and reading the callers' variables would keep them alive."""
    alive = [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]
    built = [each for each in alive if "_modules" in vars(each) and not isinstance(each, ReplicaModule)]
    children = {id(child) for each in built for child in each.children()}
    return [unwrapped(each) for each in built if id(each) not in children]
