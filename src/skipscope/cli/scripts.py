"""Runs a user's script or module in this process, as Python itself would."""

import builtins
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, ModuleType, TracebackType
from typing import Any

from skipscope.errors import InputError

INTERRUPTED = 130


class MissingModule(InputError):
    """The module to run was not found. Unlike any other error of `Script.run`, it is not the script's."""


@dataclass(frozen=True)
class Script:
    """What follows `python` on a command line."""

    name: str
    arguments: Sequence[str]
    is_module: bool

    def take_over(self) -> None:
        """Give the process the script's `sys.argv`, `sys.path` and main module, for the rest of its life."""
        sys.argv[:] = ["-m" if self.is_module else self.name, *self.arguments]
        if not sys.flags.safe_path:
            sys.path[0] = str(Path.cwd() if self.is_module else Path(self.name).resolve().parent)
        # Unlike with `runpy`, it stays the main module, for threads and exit handlers that outlive its code.
        main = sys.modules["__main__"] = ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __annotations__={})
        if "__mp_main__" in sys.modules:  # the name under which spawned children pickle the script's classes
            sys.modules["__mp_main__"] = main

    def run(self) -> None:
        main = sys.modules["__main__"]
        exec(self._load_module(main) if self.is_module else self._load_file(main), vars(main))

    def _load_file(self, main: ModuleType) -> CodeType:
        file = Path(self.name).absolute()
        loader = SourceFileLoader("__main__", str(file))
        vars(main).update(__file__=str(file), __cached__=None, __loader__=loader)
        return loader.source_to_code(file.read_bytes(), str(file))

    def _load_module(self, main: ModuleType) -> CodeType:
        spec = _module_spec(self.name)
        if spec and spec.submodule_search_locations is not None:
            spec = _module_spec(f"{self.name}.__main__")
            if not spec:
                raise MissingModule(f"The package {self.name} has no __main__.py. Name one of its modules.")
        if not spec:
            raise MissingModule(
                f"There is no module {self.name} in {sys.path[0]} or among the installed packages. "
                "Name it as for python -m, such as pkg.train, and put skipscope's flags before it."
            )
        loader: Any = spec.loader
        if not (spec.origin and hasattr(loader, "get_code") and (code := loader.get_code(spec.name))):
            raise MissingModule(f"The module {self.name} has no Python code to run. Name another.")
        sys.argv[0] = spec.origin
        vars(main).update(
            __file__=spec.origin,
            __cached__=spec.cached,
            __loader__=loader,
            __package__=spec.parent,
            __spec__=spec,
        )
        return code


def _module_spec(name: str) -> ModuleSpec | None:
    """It imports the packages above the module, whose own errors pass through."""
    if not all(name.split(".")):
        return None
    try:
        return find_spec(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            return None
        raise


def exit_status(error: BaseException | None) -> int:
    """The status that Python gives a script which ends so. The error is printed as Python prints it."""
    if error is None:
        return 0
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            return error.code or 0
        with suppress(Exception):  # the script may have closed the stream
            print(error.code, file=sys.stderr or sys.__stderr__)
        return 1
    error = error.with_traceback(_from_script(error.__traceback__))
    try:
        sys.excepthook(type(error), error, error.__traceback__)
    except SystemExit as stop:
        return exit_status(stop)
    except Exception:
        sys.__excepthook__(type(error), error, error.__traceback__)
    return INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1


def _from_script(frames: TracebackType | None) -> TracebackType | None:
    runners = (f"{Path(__file__).parent}{os.sep}", "<frozen importlib")
    while frames and frames.tb_frame.f_code.co_filename.startswith(runners):
        frames = frames.tb_next
    return frames
