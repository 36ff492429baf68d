"""What to call a module that the loop calls by itself, and which model holds a weight."""

import gc
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from skipscope._utils._torch import tensor_tables
from skipscope.capture.modules import members, parameters_of, unwrapped
from skipscope.graph.nodes import Line
from skipscope.replay import call_sites
from skipscope.replay.backward_pass import BackwardPass
from skipscope.replay.replica import ReplicaModule
from skipscope.report.phrases import listed

_MOST_NAMES = 3


class BareWeights(nn.Module):
    """Stands for the model of weights that no module holds."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        super().__init__()
        variables = _by_id(call_sites.global_variables(call_sites.running_sites()))
        names = [variables.get(id(each), "") for each in weights]
        for index, (name, weight) in enumerate(zip(names, weights, strict=True)):
            is_free = name and "." not in name and not hasattr(ReplicaModule, name)
            tensor_tables(self)[0][name if is_free else f"weight_{index}"] = weight


class ModuleNames:
    def __init__(self) -> None:
        self._names = weakref.WeakKeyDictionary[nn.Module, str]()
        self._sites = weakref.WeakKeyDictionary[nn.Module, list[call_sites.CallSite]]()
        self._owners: dict[int, weakref.ref[nn.Module] | None] = {}

    def note_call(self, module: nn.Module) -> None:
        """Call it from inside its first call."""
        self._sites[unwrapped(module)] = call_sites.running_sites()

    def of_run(self, passes: Sequence[BackwardPass], weights: Sequence[Tensor], line: Line | None) -> str:
        """The name of what an optimiser trains. `line` is the one that has built it."""
        trained = set(map(id, weights))
        called = list(dict.fromkeys(unwrapped(module) for each in passes for module in each.modes))
        own = [each for each in called if trained & _weights_of(each)] or called
        if not own or isinstance(own[0], BareWeights):
            variables = _by_id(call_sites.global_variables(call_sites.running_sites()))
            names = [variables[key] for key in map(id, weights) if key in variables]
            names = names if len(names) == len(weights) else call_sites.names_of_weights(line) if line else []
            return _few(names) or "weights"
        sites = self._sites.get(own[0]) or call_sites.running_sites()
        if not own[1:] and trained <= _weights_of(own[0]) and (name := self._variable(own[0], sites)):
            return name
        return self._of_parts(own, trained, sites)

    def _of_parts(self, own: Sequence[nn.Module], trained: set[int], sites: list[call_sites.CallSite]) -> str:
        """Modules are named together if one that holds them all has no other weights."""
        found = [each for root in _roots() if _holds_all(root, own) for each in members(root)]
        paths = {each.module: each.path for each in found if each.path}
        used = trained.union(*map(_weights_of, own))
        holders = [each.module for each in found if _holds_all(each.module, own)]
        holders = [each for each in holders if _weights_of(each) <= used]
        inner = (each.module for each in members(own[0]) if not own[1:] and used <= _weights_of(each.module))
        for each in (*holders, *inner):
            if name := self._variable(each, sites) or (each in holders and paths.get(each)):
                return name
        if holders and not isinstance(holders[0], nn.ModuleList | nn.ModuleDict):
            return type(holders[0]).__name__
        return _few([self._name(each, paths.get(each)) for each in own])

    def _variable(self, module: nn.Module, sites: Sequence[call_sites.CallSite]) -> str | None:
        """A global variable that holds it, or else the name by which the source calls it or its method."""
        modules = ((name, each) for name, each in call_sites.global_variables(sites) if _is_built(each))
        variables = [name for name, each in modules if unwrapped(each) is module]
        in_source = call_sites.name_of_receiver(type(module), sites)
        if not in_source and module in self._sites:
            in_source = call_sites.name_of_called(self._sites[module])
        return in_source if in_source in variables or not variables else variables[0]

    def _name(self, module: nn.Module, path: str | None) -> str:
        return path or self._variable(module, self._sites.get(module, ())) or type(module).__name__

    def titles(self, models: Mapping[str, nn.Module]) -> dict[str, str]:
        """Of several, each is called by its path in the largest module that holds it, or else by the script's
        variable. Otherwise a model is called by its class."""
        if len(models) < 2:
            return {key: type(each).__name__ for key, each in models.items()}
        if missing := {each for each in models.values() if each not in self._names}:
            paths = {each.module: each.path for root in _roots() for each in members(root) if each.path}
            self._names.update({each: self._name(each, paths.get(each)) for each in missing})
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
    built = [each for each in gc.get_objects() if issubclass(type(each), nn.Module) and _is_built(each)]
    built = [each for each in built if not isinstance(each, ReplicaModule | BareWeights)]
    children = {id(child) for each in built for child in each.children()}
    return [unwrapped(each) for each in built if id(each) not in children]


def _is_built(item: Any) -> bool:
    return issubclass(type(item), nn.Module) and "_modules" in vars(item)


def _weights_of(module: nn.Module) -> set[int]:
    return {id(each) for each in parameters_of(module) if each.requires_grad}


def _holds_all(module: nn.Module, parts: Iterable[nn.Module]) -> bool:
    return set(map(id, parts)) <= set(map(id, nn.Module.modules(module)))


def _by_id(variables: Iterable[tuple[str, object]]) -> dict[int, str]:
    return {id(each): name for name, each in reversed(list(variables))}


def _few(names: Sequence[str]) -> str:
    names = list(dict.fromkeys(names))
    if len(names) > _MOST_NAMES + 1:
        names[_MOST_NAMES:] = [f"{len(names) - _MOST_NAMES} more"]
    return listed(names)
