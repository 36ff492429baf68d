"""Finds the weights that a loss depends on, and their models, where no call of a module has shown them."""

import math
import weakref
from collections import deque
from collections.abc import Container, Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from skipscope._utils._torch import creation_number, tensor_tables
from skipscope._utils.instances import instances_of
from skipscope.capture.modules import members, parameters_of, unwrapped
from skipscope.replay.call_sites import variables_by_id
from skipscope.replay.replica import ReplicaModule

_KEPT, _MOST_SEARCHES = 8, 32


class BareWeights(nn.Module):
    """Stands for the model of weights that no module holds."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        super().__init__()
        variables = variables_by_id()
        for index, weight in enumerate(weights):
            name = variables.get(id(weight))
            is_free = name and "." not in name and not hasattr(ReplicaModule, name)
            tensor_tables(self)[0][str(name) if is_free else f"weight_{index}"] = weight

    def keep_only(self, trained: Container[int]) -> None:
        """Data may want a gradient too."""
        table = tensor_tables(self)[0]
        for name in [name for name, each in table.items() if id(each) not in trained]:
            del table[name]


class WeightHolders:
    def __init__(self) -> None:
        self.searches = 0
        """Since a run last began. A loop that makes new weights at each step is soon given up."""
        self._known = weakref.WeakKeyDictionary[nn.Module, None]()
        self._latest = deque[nn.Module](maxlen=_KEPT)
        """Nothing else may keep a `BareWeights` alive."""
        self._owners: dict[int, weakref.ref[nn.Module] | None] = {}

    def note(self, module: nn.Module) -> None:
        self._known[module] = None

    def of(self, leaves: Sequence[Tensor]) -> list[nn.Module]:
        """Beside parameters, other tensors are taken for data."""
        missing = {id(each): each for each in _parameters_among(leaves) or leaves}
        found = []
        for module in reversed(list(self._known)):
            if missing and (held := missing.keys() & set(map(id, parameters_of(module)))):
                found.append(module)
                missing = {key: each for key, each in missing.items() if key not in held}
        if missing and self.searches < _MOST_SEARCHES:
            self.searches += 1
            found += (new := _new_holders(list(missing.values())))
            self._known.update(dict.fromkeys(new))
        for each in (each for each in found if isinstance(each, BareWeights)):
            self.forget(each)
            self._latest.append(each)
        return found

    def of_all(self, weights: Sequence[Tensor]) -> nn.Module | None:
        """The one module that holds them all, if there is one."""
        first, *others = _new_holders(weights)
        if others or isinstance(first, BareWeights):
            return None
        self.note(first)
        return first

    def forget(self, module: nn.Module) -> None:
        if module in self._latest:
            self._latest.remove(module)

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
            self._owners[id(weight)] = next(map(weakref.ref, filter(holds, roots())), None)
        return owner() if (owner := self._owners[id(weight)]) else None


def leaves_of(tensors: Iterable[Tensor], *, read_before: float = math.inf) -> list[Tensor]:
    """Those that a backward pass from these gives a gradient. `read_before` is a `creation_number`."""
    pending, seen, leaves = [each.grad_fn for each in tensors], set(), dict[int, Tensor]()
    while pending:
        if (step := pending.pop()) is not None and step not in seen:
            seen.add(step)
            pending += (earlier := [each for each, _ in step.next_functions])
            for leaf in (getattr(each, "variable", None) for each in earlier):
                if isinstance(leaf, Tensor) and creation_number(step) < read_before:
                    leaves[id(leaf)] = leaf
    return list(leaves.values())[::-1]


def has_layers(model: nn.Module) -> bool:
    return any(each.numel() > 1 for each in parameters_of(model))


def trainable_ids(module: nn.Module) -> set[int]:
    return {id(each) for each in parameters_of(module) if each.requires_grad}


def roots() -> list[nn.Module]:
    """No reference leads to a parent, and reading the callers' variables would keep them alive."""
    built = [each for each in instances_of(nn.Module) if is_built(each)]
    built = [each for each in built if not isinstance(each, ReplicaModule | BareWeights)]
    children = {id(child) for each in built for _, child in nn.Module.named_children(each)}
    return [unwrapped(each) for each in built if id(each) not in children]


def is_built(item: Any) -> bool:
    return issubclass(type(item), nn.Module) and "_modules" in vars(item)


def _parameters_among(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [each for each in tensors if isinstance(each, nn.Parameter)]


def _new_holders(weights: Sequence[Tensor]) -> list[nn.Module]:
    """In each tree of modules, the smallest that holds all of its share. The rest are bare."""
    missing, found = {id(each): each for each in weights}, []
    for root in roots() if _parameters_among(weights) else ():
        if held := missing.keys() & trainable_ids(root):
            found.append([each.module for each in members(root) if held <= trainable_ids(each.module)][-1])
            missing = {key: each for key, each in missing.items() if key not in held}
    return [*found, BareWeights(list(missing.values()))] if missing else found
