"""Tells the user's own code from libraries and from skipscope. Like `imports.py`, it imports little."""

import os
import sys
from functools import lru_cache
from types import ModuleType

STANDARD_LIBRARY = os.__file__.removesuffix("os.py")
PACKAGE = __file__.rsplit(os.sep, 2)[0] + os.sep
_GENERATED = "<frozen", "<eval_with_key"
"""The names of Python's own frozen modules, and of the code that `torch.fx` writes."""


def is_library(path: str) -> bool:
    return path.startswith(STANDARD_LIBRARY) or "site-packages" in path or "dist-packages" in path


@lru_cache(maxsize=1024)
def is_users_file(path: str) -> bool:
    return not (is_library(path) or path.startswith((PACKAGE, *_GENERATED)))


def is_users_function(function: object) -> bool:
    return hasattr(function, "__code__") and is_users_file(function.__code__.co_filename)


def is_users_module(module: ModuleType | None) -> bool:
    """A notebook's has no file."""
    held = getattr(module, "__dict__", {})
    return held.get("__name__") == "__main__" or is_users_file(held.get("__file__") or _GENERATED[0])


def is_users_class(kind: type) -> bool:
    return is_users_module(sys.modules.get(kind.__module__))
