"""Finds the line of the user's own code for each place that a rule may name."""

from __future__ import annotations

import ast
import linecache
import re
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
    Matches,
    Scope,
    assigns,
    callers,
    calls,
    name_of,
    running_line,
    scopes_of,
    search,
    statement_at,
)
from skipscope.diagnosis.check import Built, Part, Place
from skipscope.graph import Graph, Node
from skipscope.graph.nodes import LOSS, Line
from skipscope.results.records import Location
from skipscope.trials.training_setup import TrainingSetup

FACTORY = ContextVar[object]("factory", default=None)
"""The user's function that built the model, where a command has called it."""

_CONSTANT_INITIALISERS = calls("zeros_", "zero_", "ones_", "constant_", "fill_")
_PATTERNS: dict[Part, Matches] = {
    Part.LOADER: calls("DataLoader"),
    Part.OPTIMIZER: lambda tree: assigns("lr")(tree) or assigns("learning_rate")(tree),
    Part.SCHEDULER: lambda tree: (
        isinstance(tree, ast.Call) and bool(re.search("LR($|On)|schedule", name_of(tree)))
    ),
    Part.INITIALISER: lambda tree: _CONSTANT_INITIALISERS(tree) and "bias" not in ast.unparse(tree),
    Part.FREEZE: lambda tree: (
        (calls("requires_grad_")(tree) and bool(getattr(tree, "args", None)))
        or assigns("requires_grad")(tree)
    ),
    Part.CAST: lambda tree: isinstance(tree, ast.Attribute) and tree.attr in ("half", "float16", "bfloat16"),
    Part.CHECKPOINT: calls("checkpoint", "checkpoint_sequential", "gradient_checkpointing_enable"),
    Part.ZERO_GRAD: calls("zero_grad"),
    Part.BACKWARD: calls("backward"),
}
"""How the libraries' own names for each part read, where the class of its object does not occur."""
_LONGEST_LINE = 500
_LISTS = nn.ModuleList, nn.ModuleDict


@dataclass
class Locator:
    """It starts from the calls that are running when it is made."""

    models: Mapping[str, Callable[[], nn.Module | None]] = field(default_factory=dict)
    """By the starts of their modules' paths."""
    classes: dict[Part, type] = field(default_factory=dict)
    factory: object = field(default_factory=FACTORY.get)
    callers: tuple[Caller, ...] = field(default_factory=lambda: tuple(callers()))

    @classmethod
    def of(cls, setup: TrainingSetup) -> Locator:
        given = {Part.LOSS: [setup.loss], Part.OPTIMIZER: setup.optimizers, Part.SCHEDULER: setup.schedulers}
        return cls({"": lambda: setup.model}, {part: type(each[0]) for part, each in given.items() if each})

    def location(self, places: Iterable[Place], graph: Graph | None) -> Location | None:
        """That of the first place which has a line."""
        lines = (self._line(place, graph) for place in (*places, Part.STEP))
        if (line := next(filter(None, lines), None)) is None:
            return None
        return Location(
            file=line.file, line=line.number, text=linecache.getline(*line).strip()[:_LONGEST_LINE]
        )

    def _line(self, place: Place, graph: Graph | None) -> Line | None:
        match place:
            case Node(module=path, line=line) if path != LOSS:
                return self._in_model(path, line, depth=2)
            case Node(line=line):
                return line or self._part(Part.LOSS)
            case Built(path, line):
                return self._in_model(path, line, depth=1)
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
        own = [calls(self.classes[part].__name__)] if part in self.classes else []
        searches = (search(self._scopes, each) for each in (*own, _PATTERNS.get(part)) if each)
        found = next(filter(None, searches), None)
        return self._likeliest(found, self._statements).line if found else None

    @cached_property
    def _statements(self) -> list[Scope]:
        return [statement for each in self.callers if (statement := each.statement)]

    @property
    def _scopes(self) -> list[Scope]:
        classes = (type(unwrapped(model)) for each in self.models.values() if (model := each()) is not None)
        methods = [scope for each in classes for scope in scopes_of(each)]
        return [*scopes_of(self.factory), *(each.function for each in self._statements), *methods]

    @staticmethod
    def _likeliest(found: list[Scope], running: list[Scope]) -> Scope:
        """The one that the running statements use. Of several that are assigned to one name, the latest."""
        loops = [each.tree for statement in running for each in statement.around(ast.For)]
        used = [*(each.tree for each in running), *(each.iter for each in loops if isinstance(each, ast.For))]
        names = {name_of(each) for tree in used for each in ast.walk(tree)}
        ends = {each.function.tree: getattr(each.tree, "end_lineno", 0) for each in running}
        earlier = [
            each for each in found if each.line.number <= ends.get(each.function.tree, each.line.number)
        ]
        latest = {each.targets or each: each for each in earlier or found}.values()
        return max(latest, key=lambda each: each.statement.tree in used or bool(each.targets & names))

    def _in_model(self, path: str, line: Line | None, depth: int) -> Line | None:
        """The running line if one of the `depth` innermost modules is the user's, or else the builder."""
        prefixes = (each for each in self.models if not each or f"{path}.".startswith(f"{each}."))
        prefix = max(prefixes, key=len, default=None)
        if prefix is None or (model := self.models[prefix]()) is None:
            return line
        modules = list(lineage(model, path.removeprefix(prefix)))
        called = [each.module for each in modules if not isinstance(each.module, _LISTS)]
        if line and any(is_users_class(type(each)) for each in called[-depth:]):
            return line
        running = [*filter(None, [statement_at(line, {}) if line else None]), *self._statements]
        found = search(self._scopes, calls(type(modules[0].module).__name__))
        built = construction(
            modules, self._likeliest(found, running) if found else self._first_argument(), self._scopes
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
