"""Finds the line of the user's own code for each place that a rule may name."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property

from torch import nn

from skipscope._utils.user_code import is_users_class
from skipscope.capture.construction import construction, lineage
from skipscope.capture.modules import unwrapped
from skipscope.capture.source import (
    Caller,
    Scope,
    assigns,
    callers,
    calls,
    earlier_cells,
    name_of,
    running_line,
    scopes_of,
    search,
    statement_at,
)
from skipscope.diagnosis.check import Built, Part, Place
from skipscope.diagnosis.spellings import SPELLINGS
from skipscope.errors import raise_if_from_signal
from skipscope.graph import Graph, Node
from skipscope.graph.nodes import LOSS, Line
from skipscope.results.records import Location
from skipscope.trials.training_setup import TrainingSetup

FACTORY = ContextVar[object]("factory", default=None)
"""The user's function that built the model, where a command has called it."""

_LONGEST_LINE = 500
_LISTS = nn.ModuleList, nn.ModuleDict


@dataclass
class Locator:
    """It starts from the calls that are running when it is made."""

    models: Mapping[str, Callable[[], nn.Module | None]] = field(default_factory=dict)
    """By the starts of their modules' paths."""
    classes: dict[Part, type] = field(default_factory=dict)
    lines: dict[Part, Line | None] = field(default_factory=dict)
    """Those that were noted as they ran."""
    factory: object = field(default_factory=FACTORY.get)
    callers: tuple[Caller, ...] = field(default_factory=lambda: tuple(callers()))

    @classmethod
    def of(cls, setup: TrainingSetup) -> Locator:
        given = {Part.LOSS: [setup.loss], Part.OPTIMIZER: setup.optimizers, Part.SCHEDULER: setup.schedulers}
        return cls({"": lambda: setup.model}, {part: type(each[0]) for part, each in given.items() if each})

    def location(self, places: Iterable[Place], graph: Graph | None) -> Location | None:
        """That of the first place which has a line."""
        for place in (*places, Part.STEP):
            try:
                if line := self._line(place, graph):
                    text = "".join(line.source[line.number - 1 : line.number]).strip()[:_LONGEST_LINE]
                    return Location(file=line.file, line=line.number, text=text)
            except Exception as error:  # no source, however strange, may cost the finding itself
                raise_if_from_signal(error)
        return None

    def _line(self, place: Place, graph: Graph | None) -> Line | None:
        match place:
            case Node(module=path, line=line) if path != LOSS:
                return self._in_model(path, line, built_first=False)
            case Node(line=line):
                return line or self._part(Part.LOSS)
            case Built(path, line):
                return self._in_model(path, line, built_first=True)
            case Line() | None:
                return place
            case Part.LOSS:
                losses = (each.node for each in graph.loss_values) if graph else ()
                return next((each.line for each in losses if each and each.line), None) or self._part(place)
            case Part.STEP:
                return next((each.line for each in self.callers), None)
            case Part.NOW:
                return running_line()
        return self._part(place)

    def _part(self, part: Part) -> Line | None:
        if line := self.lines.get(part):
            return line
        own = [calls(self.classes[part].__name__)] if part in self.classes else []
        searches = (search(self._scopes, each) for each in (*own, *SPELLINGS.get(part, ())))
        found = next(filter(None, searches), None)
        return _likeliest(found, self._statements).line if found else None

    @cached_property
    def _statements(self) -> list[Scope]:
        return [statement for each in self.callers if (statement := each.statement)]

    @property
    def _scopes(self) -> list[Scope]:
        classes = (type(unwrapped(model)) for each in self.models.values() if (model := each()) is not None)
        cells = [cell for each in self.callers[:1] for cell in earlier_cells(each)]
        methods = [scope for each in classes for scope in scopes_of(each)]
        return [*scopes_of(self.factory), *(each.function for each in self._statements), *cells, *methods]

    def _in_model(self, path: str, line: Line | None, *, built_first: bool) -> Line | None:
        """The line that has run a module, or the one that has built it."""
        prefixes = (each for each in self.models if not each or f"{path}.".startswith(f"{each}."))
        prefix = max(prefixes, key=len, default=None)
        if prefix is None or (model := self.models[prefix]()) is None:
            return line
        modules = list(lineage(model, path.removeprefix(prefix)))
        if line and _is_called_by_user([each.module for each in modules], is_layer_enough=not built_first):
            return line
        running = [*filter(None, [statement_at(line, {}) if line else None]), *self._statements]
        found = search(self._scopes, calls(type(modules[0].module).__name__))
        built = construction(
            modules, _likeliest(found, running) if found else self._first_argument(), self._scopes
        )
        return built.line if built else line

    def _first_argument(self) -> Scope | None:
        """For a library's model: where a factory returns it, or the name that skipscope is given."""
        if factory := next(scopes_of(self.factory), None):
            return next(iter(search([factory], lambda tree: isinstance(tree, ast.Return))), factory)
        for call in search(self._statements[:1], calls("diagnose", "repair", "find_lr", "train"))[:1]:
            given = getattr(call.tree, "args", [])[:1]
            found = [each for name in map(name_of, given) for each in search([call.function], assigns(name))]
            return next((each for each in found if each.line.number <= call.line.number), None)
        return None


def _is_called_by_user(modules: list[nn.Module], *, is_layer_enough: bool) -> bool:
    """Whether the last of a lineage is the user's own. It may be enough that they call it, or its block."""
    own = max((index for index, each in enumerate(modules) if is_users_class(type(each))), default=None)
    if own is None:
        return False
    inside = modules[own + 1 :]
    return not inside or (is_layer_enough and (len(inside) == 1 or isinstance(inside[0], _LISTS)))


def _likeliest(found: list[Scope], running: list[Scope]) -> Scope:
    """The first that the running statements use. Of several with the same targets, the last that has run."""
    loops = (each.tree for statement in running for each in statement.around(ast.For))
    used = [*(each.tree for each in running), *(each.iter for each in loops if isinstance(each, ast.For))]
    names = {name_of(each) for tree in used for each in ast.walk(tree)}
    reached = {each.function.tree: getattr(each.tree, "end_lineno", 0) for each in running}
    have_run = [each for each in found if each.line.number <= reached.get(each.function.tree, math.inf)]
    latest = {each.targets: each for each in have_run or found}.values()
    return max(latest, key=lambda each: each.statement.tree in used or bool(each.targets & names))
