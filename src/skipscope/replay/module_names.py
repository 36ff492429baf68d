"""What to call a module that the loop calls by itself, and what an optimiser trains."""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

from torch import Tensor, nn

from skipscope.capture.modules import members, unwrapped
from skipscope.errors import first_few
from skipscope.graph.nodes import Line
from skipscope.replay import call_sites
from skipscope.replay.replica import ReplicaModule
from skipscope.replay.weight_holders import BareWeights, is_built, roots, trainable_ids
from skipscope.report.phrases import listed

_MOST_NAMES = 3


class ModuleNames:
    def __init__(self) -> None:
        self._names = weakref.WeakKeyDictionary[nn.Module, str]()
        self._sites = weakref.WeakKeyDictionary[nn.Module, list[call_sites.CallSite]]()

    def note_call(self, module: nn.Module) -> None:
        """Call it from inside a call. The first counts."""
        if (inner := unwrapped(module)) not in self._sites:
            self._sites[inner] = call_sites.running_sites()

    def of_run(self, models: Iterable[nn.Module], weights: Sequence[Tensor], line: Line | None) -> str:
        """The name of what an optimiser trains. `line` is the one that has built it."""
        trained = set(map(id, weights))
        called = list(dict.fromkeys(map(unwrapped, models)))
        own = [each for each in called if trained & trainable_ids(each)] or called
        in_line = call_sites.names_of_trained(line) if line else []
        if not own or isinstance(own[0], BareWeights):
            variables = call_sites.variables_by_id()
            names = [variables[key] for key in map(id, weights) if key in variables]
            return _few(names if len(names) == len(weights) else in_line) or "weights"
        sites = self._sites.get(own[0]) or call_sites.running_sites()
        if (
            not own[1:]
            and trained <= trainable_ids(own[0])
            and (name := self._variable(own[0], sites, in_line))
        ):
            return name
        return self._of_parts(own, trained, sites, _few(in_line))

    def _of_parts(
        self, own: Sequence[nn.Module], trained: set[int], sites: list[call_sites.CallSite], in_line: str
    ) -> str:
        """Modules are named together if one that holds them all has no other weights."""
        found = [each for root in roots() if _holds_all(root, own) for each in members(root)]
        paths = {each.module: each.path for each in found if each.path}
        used = trained.union(*map(trainable_ids, own))
        holders = [each.module for each in found if _holds_all(each.module, own)]
        holders = [each for each in holders if trainable_ids(each) <= used]
        inner = (
            each.module for each in members(own[0]) if not own[1:] and used <= trainable_ids(each.module)
        )
        variables = (self._variable(each, sites) for each in (*holders, *inner))
        if name := next(filter(None, chain(variables, map(paths.get, holders))), None):
            return name
        if holders and not isinstance(holders[0], nn.ModuleList | nn.ModuleDict):
            return in_line or type(holders[0]).__name__
        return _few([self._name(each, paths.get(each)) for each in own])

    def _variable(
        self, module: nn.Module, sites: Sequence[call_sites.CallSite], preferred: Sequence[str] = ()
    ) -> str | None:
        """A global variable that holds it, or else the name by which the source calls it or its method."""
        modules = ((name, each) for name, each in call_sites.global_variables(sites) if is_built(each))
        variables = [name for name, each in modules if unwrapped(each) is module]
        in_source = call_sites.name_of_receiver(type(module), sites)
        if not in_source and module in self._sites:
            in_source = call_sites.name_of_called(self._sites[module])
        known = (each for each in (*preferred, in_source, *variables) if each in variables)
        return next(known, in_source)

    def _name(self, module: nn.Module, path: str | None) -> str:
        return path or self._variable(module, self._sites.get(module, ())) or type(module).__name__

    def titles(self, models: Mapping[str, nn.Module]) -> dict[str, str]:
        """Of several, each is called by its path in the largest module that holds it, or else by the script's
        variable. Otherwise a model is called by its class."""
        if len(models) < 2:
            return {key: type(each).__name__ for key, each in models.items()}
        if missing := {each for each in models.values() if each not in self._names}:
            paths = {each.module: each.path for root in roots() for each in members(root) if each.path}
            self._names.update({each: self._name(each, paths.get(each)) for each in missing})
        titles: dict[str, str] = {}
        for key, model in models.items():
            name = self._names[model]
            is_taken = name in titles.values() or hasattr(ReplicaModule, name)
            titles[key] = f"{name}#{len(titles)}" if is_taken else name
        return titles


def _holds_all(module: nn.Module, parts: Iterable[nn.Module]) -> bool:
    return set(map(id, parts)) <= set(map(id, nn.Module.modules(module)))


def _few(names: Sequence[str]) -> str:
    names = list(dict.fromkeys(names))
    return first_few(names, _MOST_NAMES) if names[_MOST_NAMES + 1 :] else listed(names)
