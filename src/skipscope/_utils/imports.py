"""Keeps a project's files apart from the libraries whose names they share, such as its own statistics.py.

The script gets the project's file, as it does under Python, and skipscope gets the library. This module is
loaded before that protection starts, so it imports only what Python itself needs to run a module.
"""

import builtins
import os
import sys
from _thread import allocate_lock, get_ident
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, PathFinder
from types import FrameType, ModuleType

from skipscope._utils.user_code import PACKAGE, STANDARD_LIBRARY, is_library

_LOADED_BY_PYTHON = {"__main__", "encodings"}
_RUNNERS = "skipscope.cli.scripts", "skipscope.watching.children"
"""What these call is the user's code."""


class SeparateImports:
    """A finder for `sys.meta_path`. While no file shadows a library, it leaves every import as it is."""

    def __init__(self) -> None:
        without_project = sys.path[0 if sys.flags.safe_path else 1 :]
        self._path = sorted(without_project, key=lambda folder: not is_library(folder + os.sep))
        self._searched: set[str] = set()
        self._shadowed: dict[str, ModuleSpec] = {}
        """The library for each name that a project's file has too."""
        self._project_files: set[str] = set()
        """Those with no library of their name. A library may still try that name, as an optional import."""
        self._hidden: dict[str, ModuleType] = {}
        """Those libraries' modules, while they are out of `sys.modules`."""
        self._lock = allocate_lock()
        self._own_thread: int | None = None
        self._is_installed = False
        self._import = builtins.__import__

    @contextmanager
    def libraries_first(self) -> Iterator[None]:
        """For the command line's own imports, before any of the user's code has run."""
        sys.meta_path.insert(0, self)
        self._own_thread = get_ident()
        try:
            yield
        finally:
            self._own_thread = None
            sys.meta_path.remove(self)

    def install(self, *, forget: Container[str]) -> None:
        """Separate the imports from now on. Call it once `sys.path` is the script's.

        The packages to `forget` are loaded afresh by whoever imports them next.
        """
        self._is_installed = True
        _pop_modules(forget)
        self._find_shadows(loaded=sys.modules)
        self._hidden = _pop_modules(self._shadowed)
        sys.meta_path.insert(0, self)

    @contextmanager
    def own(self) -> Iterator[None]:
        """Inside, a shadowed name means the library."""
        if not self._lock.acquire(blocking=False):
            yield
            return
        try:
            self._find_shadows()
            names = {name for name, spec in self._shadowed.items() if not _is_loaded(name, spec.origin)}
            scripts = _pop_modules(names)
            sys.modules.update({name: each for name, each in self._hidden.items() if _top(name) in names})
            self._own_thread = get_ident()
            try:
                yield
            finally:
                self._own_thread = None
                self._hidden |= _pop_modules(names)
                sys.modules.update(scripts)
        finally:
            self._lock.release()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        self._find_shadows()
        if path is None and name in self._project_files and _is_imported_by_our_library():
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        return self._shadowed.get(name) if self._own_thread == get_ident() else None

    def _find_shadows(self, loaded: Container[str] = ()) -> None:
        """Search the folders that are new on `sys.path`. A `loaded` library is never taken for a copy."""
        for folder in [each for each in sys.path if isinstance(each, str) and each not in self._searched]:
            self._searched.add(folder)
            if folder in self._path and is_library(folder + os.sep):
                continue
            files = set(_listing(folder))
            for name in filter(str.isidentifier, set(map(_top, files)) - _LOADED_BY_PYTHON):
                if library := self._shadowed_library(name, name in loaded):
                    self._shadowed[name] = library
                elif f"{name}.py" in files and not PathFinder.find_spec(name, self._path):
                    self._project_files.add(name)
        if self._shadowed and self._is_installed and builtins.__import__ is self._import:
            # A finder is not asked about a name that is in `sys.modules`.
            builtins.__import__ = self._import_for_caller  # type: ignore[assignment]

    def _shadowed_library(self, name: str, is_loaded: bool) -> ModuleSpec | None:
        library = (
            getattr(sys.modules[name], "__spec__", None)
            if is_loaded
            else PathFinder.find_spec(name, self._path)
        )
        if not library or not (found := PathFinder.find_spec(name)) or not found.origin:
            return None
        if not library.has_location:  # it is built in, or is a namespace package such as `google`
            return library if any(map(is_library, library.submodule_search_locations or ())) else None
        if os.path.realpath(found.origin) == os.path.realpath(str(library.origin)):
            return None
        return library if is_loaded or not _is_copy(found, library) else None

    def _import_for_caller(
        self,
        name: str,
        globals: dict[str, object] | None = None,
        locals: dict[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        package = str((globals or {}).get("__package__")).rsplit(".", level - 1)[0] if level else ""
        absolute = f"{package}.{name}".strip(".")
        members = getattr(sys.modules.get(absolute), "__dict__", None)
        is_loaded = members is not None and all(each in members for each in fromlist or ())
        if (is_loaded and _top(absolute) not in self._shadowed) or not _is_called_by_skipscope():
            return self._import(name, globals, locals, fromlist or (), level)
        with self.own():
            return self._import(name, globals, locals, fromlist or (), level)


@contextmanager
def standard_modules_forgotten() -> Iterator[None]:
    """Drop the block's new one-file standard modules from `sys.modules`. They are cheap to load again.

    The script may yet add a folder to `sys.path` that has a file of such a name.
    """
    before = set(sys.modules)
    yield
    for name in (sys.modules.keys() - before) & sys.stdlib_module_names:
        if _is_loaded(name, f"{STANDARD_LIBRARY}{name}.py"):
            del sys.modules[name]


def after_import(name: str, action: Callable[[], None]) -> None:
    """Do something as soon as a package has been imported, or now if it already is."""

    class Finder:
        def find_spec(
            self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
        ) -> ModuleSpec | None:
            if fullname != name:
                return None
            others = sys.meta_path[sys.meta_path.index(self) + 1 :]
            spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
            if spec and spec.loader:
                execute = spec.loader.exec_module

                def execute_and_act(module: ModuleType) -> None:
                    execute(module)
                    if self in sys.meta_path:
                        sys.meta_path.remove(self)
                        action()

                spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
            return spec

    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, Finder())


def _is_imported_by_our_library() -> bool:
    """Whether the import is a statement at the top level of a module that skipscope is loading."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename.startswith((__file__, "<frozen importlib")):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name == "<module>" and _is_called_by_skipscope()


def _is_called_by_skipscope() -> bool:
    """Whether the innermost caller that is not a library is skipscope, and not the script."""
    frame: FrameType | None = sys._getframe()
    while frame:
        file = frame.f_code.co_filename
        if file.startswith(PACKAGE) and file != __file__:
            return frame.f_globals.get("__name__") not in _RUNNERS
        if not (file == __file__ or file.startswith("<") or is_library(file)):
            return False
        frame = frame.f_back
    return False


def _is_copy(found: ModuleSpec, library: ModuleSpec) -> bool:
    """Whether it is another version of the same package, such as the user's own build of torch."""
    if not (found.submodule_search_locations and library.submodule_search_locations):
        return False
    files, expected = (
        set(_listing(folders[0])) - {"__init__.py", "__pycache__"}
        for folders in (found.submodule_search_locations, library.submodule_search_locations)
    )
    return len(files & expected) > len(expected) / 2


def _listing(folder: str) -> list[str]:
    with suppress(OSError):
        return os.listdir(folder or ".")  # noqa: PTH208
    return []


def _is_loaded(name: str, origin: str | None) -> bool:
    spec = getattr(sys.modules.get(name), "__spec__", None)
    return spec is not None and spec.origin == origin


def _pop_modules(packages: Container[str]) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if _top(name) in packages}


def _top(name: str) -> str:
    return name.partition(".")[0]
