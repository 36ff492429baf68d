"""Finds the state that the user's code keeps outside its own objects, by the names that it reads and writes.

That is its globals, closures and class attributes, and the attributes of plain objects such as settings.
"""

import dis
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache, partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from skipscope._utils.user_code import is_users_class, is_users_function, is_users_module

MISSING = object()
CACHED_FUNCTION = type(cache(int))

_PROTOCOLS = frozenset({"__call__", "__iter__", "__next__", "__getitem__", "__getitems__", "__len__"})
_READS = {"LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD"}
_WRITES = {"STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"}


class Variable(NamedTuple):
    """An attribute, a slot or a cell. Where it is not set, its value is `MISSING`."""

    get: Callable[[], Any]
    set: Callable[[Any], None]
    delete: Callable[[], None]
    name: str = ""
    code: "UserCode | None" = None
    """That which reaches it by this name."""
    is_attribute: bool = False
    """Whether a plain object holds it."""

    @classmethod
    def descriptor(cls, descriptor: Any, owner: Any) -> "Variable":
        get, put, delete = descriptor.__get__, descriptor.__set__, descriptor.__delete__
        return cls(partial(get, owner), partial(put, owner), partial(delete, owner))

    @property
    def is_assigned(self) -> bool:
        """If it is not, any change is someone else's, such as a signal handler's, and must stay."""
        return self.code is None or self.name in self.code.writes

    @property
    def is_tally(self) -> bool:
        """Whether it is only added to, as a count of calls is."""
        reads, writes = (self.code.reads[self.name], self.code.writes[self.name]) if self.code else (1, 0)
        return isinstance(self.read(), int | float) and reads <= writes

    def read(self) -> Any:
        with suppress(AttributeError, KeyError, ValueError):
            return self.get()
        return MISSING

    def write(self, value: Any) -> None:
        if self.read() is not value:
            self.delete() if value is MISSING else self.set(value)


class UserCode:
    """The functions that some objects may run, outside installed libraries. It grows with each call."""

    def __init__(self) -> None:
        self.reads, self.writes = Counter[str](), Counter[str]()
        """How often each name occurs in them."""
        self._called = set(_PROTOCOLS)
        """The methods that Python or a library may call."""
        self._created: set[str] = set()
        self._attributes: set[int] = set()
        self._makers: set[int] = set()
        """The ids of the globals and the attributes of the functions that create names."""
        self._entered: dict[int, Any] = {}
        self._owners: list[tuple[Any, set[str]]] = []
        """Each namespace or dict of globals, with the names that were already looked up in it."""

    def variables_of(self, objects: Iterable[Any]) -> list[Variable]:
        """Those that were not found earlier."""
        given = list(objects)
        kinds = set(map(type, given))
        own = {each for each in kinds if each is FunctionType or is_plain_class(each)}
        pending, found = [*kinds, *(each for each in given if type(each) in own)], []
        while pending:
            new = [variable for each in pending for variable in self._enter(each)] + list(self._by_name())
            found += new
            pending = [each.read() for each in new]
        return [each for each in found if not isinstance(each.read(), type | FunctionType | ModuleType)]

    def _enter(self, item: Any) -> Iterator[Variable]:
        if id(item) in self._entered:
            return
        self._entered[id(item)], kind = item, type(item)
        if issubclass(kind, type):
            own = list(filter(is_users_class, item.__mro__))
            self._owners += [(each, set()) for each in own]
            self._called.update(*(vars(each) for each in item.__mro__[:-1] if own and each not in own))
        elif kind is FunctionType and is_users_function(item):
            yield from self._enter_function(item)
        elif is_plain_class(kind):
            self._owners.append((vars(item), set()))
            self._attributes.add(id(vars(item)))
        elif kind is ModuleType and is_users_module(item):
            self._owners.append((vars(item), set()))
        for inner in _code_in(item):
            yield from self._enter(inner)

    def _enter_function(self, function: FunctionType) -> Iterator[Variable]:
        names = _names_in(function.__code__)
        self.reads.update(names.reads)
        self.writes.update(names.writes)
        self._created.update(names.created)
        if names.created:
            self._makers.update((id(function.__globals__), id(vars(function))))
        for table in (function.__globals__, vars(function)):
            if self._entered.setdefault(id(table), function) is function:
                self._owners.append((table, set()))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            yield Variable.descriptor(CellType.cell_contents, cell)._replace(name=name, code=self)
        yield Variable.descriptor(vars(FunctionType)["__defaults__"], function)._replace(code=self)

    def _by_name(self) -> Iterator[Variable]:
        for owner, known in self._owners:
            is_class = isinstance(owner, type)
            table = vars(owner) if is_class else owner
            wanted = {each for each in table if each in self.reads or each in self.writes}
            if is_class:
                wanted |= {key for key in table if key in self._called or type(table[key]) is CACHED_FUNCTION}
            if is_class or id(table) in self._attributes or id(table) in self._makers:
                wanted |= self._created
            for name in wanted - known - {"__init__"}:  # which has already run
                known.add(name)
                put = partial(setattr, owner) if is_class else table.__setitem__
                delete = partial(delattr, owner) if is_class else table.pop
                get, is_attribute = partial(table.__getitem__, name), id(table) in self._attributes
                yield Variable(get, partial(put, name), partial(delete, name), name, self, is_attribute)


def is_plain_class(kind: type) -> bool:
    """Whether its objects only hold settings or records, which more than a model or a loader may use."""
    if not kind.__dictoffset__ or kind in (Namespace, SimpleNamespace):
        return bool(kind.__dictoffset__)
    return all(is_users_class(each) and _PROTOCOLS.isdisjoint(vars(each)) for each in kind.__mro__[:-1])


class _Names(NamedTuple):
    reads: list[str]
    writes: list[str]
    created: list[str]
    """Those that may not exist yet: it assigns them, and also has them as text, as for `hasattr`."""


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> _Names:
    """With those of any functions inside it."""
    steps = list(dis.get_instructions(code))
    reads, writes = ([each.argval for each in steps if each.opname in kind] for kind in (_READS, _WRITES))
    found = _Names(reads, writes, [each for each in writes if each in code.co_consts])
    for inner in (_names_in(each) for each in code.co_consts if isinstance(each, CodeType)):
        for own, more in zip(found, inner, strict=True):
            own.extend(more)
    return found


def _code_in(item: Any) -> list[Any]:
    """What a decorator has wrapped, or else an object's class."""
    if isinstance(item, property):
        return [item.fget]
    if isinstance(item, staticmethod | classmethod | MethodType):
        return [item.__func__]
    if isinstance(item, FunctionType | CACHED_FUNCTION):
        return [vars(item).get("__wrapped__")]
    return [type(item)]
