"""How a check is declared: its code, its rules, and the messages that those may give."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, IntEnum, auto
from typing import Any, NamedTuple, TypeVar

from skipscope.graph import Node
from skipscope.graph.nodes import Line
from skipscope.results.records import Fix, Layer

NEW_WEIGHTS, EDIT = Fix(kind="weights"), Fix(kind="edit")
ADD_SKIP = Fix(kind="add_skip", value=1.0)


class Stage(IntEnum):
    """Checks run in this order, from causes to effects."""

    BEFORE_TRIAL = auto()
    """The fault would spoil a trial."""
    MISTAKE = auto()
    """It lies in one place, and no remedy need be tried to confirm it."""
    DEGREE = auto()
    """The risk score, or the trial and its remedies, decide whether it counts."""
    LAST_RESORT = auto()
    """It counts only if it is worse than every other fault that stops learning."""


class Harm(Enum):
    """What a rule knows of a fault's harm. `judge.SEVERITIES` turns it into a severity."""

    FATAL = auto()
    """Nothing can be learned."""
    DEFINITE = auto()
    """It is surely a mistake, but a run may survive it."""
    MILD = auto()
    """It makes the result worse, but stops no run."""
    LATENT = auto()
    """It would stop some runs, but not this one."""
    SUSPECT = auto()
    """It is so unusual that it foretells trouble."""
    UNUSUAL = auto()
    """It would explain a failure, but foretells none."""
    DEGREE = auto()
    """It is as bad as the risk score says."""
    SLIGHT = auto()


class Part(Enum):
    """A line to look at, by what is built or called there."""

    LOADER = auto()
    LOSS = auto()
    OPTIMIZER = auto()
    SCHEDULER = auto()
    ZEROS = auto()
    CONSTANT = auto()
    """An initialiser that sets weights to a constant, as `ZEROS` does to zero."""
    FREEZE = auto()
    CAST = auto()
    """To half precision."""
    CHECKPOINT = auto()
    ZERO_GRAD = auto()
    BACKWARD = auto()
    NOW = auto()
    """The line that is running as the fault is found."""
    STEP = auto()
    """The line that takes the optimiser's step, or else the one that calls skipscope."""


class Built(NamedTuple):
    """The line that built the module at this path."""

    path: str
    line: Line | None = None
    """That of an operation. It is the better one if it lies in the module's own `forward`."""

    @classmethod
    def of(cls, node: Node) -> Built:
        return cls(node.module, node.line)


Place = Node | Line | Built | Part | None
"""A node stands for the line that ran it or, where that only calls a library's container, for `Built`."""


@dataclass(frozen=True, eq=False)
class Message:
    """One thing that a check can say. Its texts are templates for `report.wording`."""

    harm: Harm
    text: str
    remedy: str
    """Where new weights are among the fixes, it gives the others, as a clause that can follow "or"."""
    fixes: tuple[Fix, ...] = (EDIT,)

    def at(self, row: Layer | str | None, *places: Place, **values: Any) -> Fault:
        """The fault at a row, or at a layer's name. The first of the `places` that has a line is quoted."""
        return Fault(self, self.harm, self.fixes, row, places, values)


@dataclass(frozen=True)
class Fault:
    """What a rule has found, as values. Where it names no place, the line that ran its row is quoted."""

    message: Message
    harm: Harm
    fixes: tuple[Fix, ...]
    row: Layer | str | None
    places: tuple[Place, ...]
    values: Mapping[str, Any]

    def with_harm(self, harm: Harm, condition: object = True) -> Fault:
        return replace(self, harm=harm) if condition else self

    def with_fixes(self, *fixes: Fix) -> Fault:
        return replace(self, fixes=fixes)

    def with_values(self, **values: Any) -> Fault:
        return replace(self, values={**self.values, **values})


Rule = Callable[..., Fault | None]
"""A pure function of the facts that its parameters name."""
AnyRule = TypeVar("AnyRule", bound=Rule)


@dataclass(frozen=True, eq=False)
class Check:
    """The rules behind one code. Its file is named for the code, and its folder for the subject."""

    module: str
    stage: Stage
    after: str | None = None
    """A check of the same stage that comes first, although it does not explain this one."""
    explains: tuple[str, ...] = ()
    """The codes of its effects, which are not reported beside it."""
    explains_all: bool = False
    """If it is failing, no later check runs."""
    stops_learning: bool = True
    """False for a fault that spoils a run, but lets its training loss fall."""
    is_repairable: bool = False
    """Whether other weights might cure it."""
    rules: list[Rule] = field(default_factory=list)
    """The first to find a fault speaks for the check."""

    @property
    def code(self) -> str:
        return self.module.rpartition(".")[2]

    @property
    def subject(self) -> Any:
        return self.module.split(".")[-2]

    def rule(self, function: AnyRule) -> AnyRule:
        self.rules.append(function)
        return function
