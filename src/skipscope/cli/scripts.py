"""Runs a user's script in this process, as Python itself would."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

INTERRUPTED = 130


def run_script(script: Path, arguments: Sequence[str], around: AbstractContextManager[Any]) -> int:
    """Returns its exit status. An error that `around` lets through is printed as Python prints it."""
    sys.argv[:] = [str(script), *arguments]
    sys.path[0] = str(script.resolve().parent)
    # Unlike with `runpy`, it stays the main module, for the threads and exit handlers that outlive its code.
    main, script = ModuleType("__main__"), script.absolute()
    main.__file__, main.__loader__ = str(script), (loader := SourceFileLoader("__main__", str(script)))
    sys.modules["__main__"] = main
    try:
        with around:
            exec(loader.source_to_code(script.read_bytes(), str(script)), vars(main))
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except BaseException as error:
        error = error.with_traceback(_from_script(error.__traceback__, script))
        sys.excepthook(type(error), error, error.__traceback__)
        return INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _from_script(frames: TracebackType | None, script: Path) -> TracebackType | None:
    while frames and frames.tb_frame.f_code.co_filename != str(script):
        frames = frames.tb_next
    return frames


@contextmanager
def after_import(name: str, action: Callable[[], None]) -> Iterator[None]:
    """Do something as soon as a package has been imported, or now if it already is."""

    class Finder(PathFinder):
        @classmethod
        def find_spec(cls, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
            spec = super().find_spec(fullname, path, target) if fullname == name else None
            if spec and spec.loader:
                execute = spec.loader.exec_module

                def execute_and_act(module: ModuleType) -> None:
                    execute(module)
                    action()

                spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
            return spec

    if name in sys.modules:
        action()
    sys.meta_path.insert(0, Finder)
    try:
        yield
    finally:
        sys.meta_path.remove(Finder)
