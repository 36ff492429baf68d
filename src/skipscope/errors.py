"""The errors that skipscope raises. Each message gives the cause and the next step."""

import importlib
import re
import signal
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType

from skipscope._utils.user_code import is_users_file


class SkipscopeError(Exception):
    """The base of every error that bad input causes."""


class InputError(SkipscopeError, ValueError):
    """A batch, label, option or file cannot be used as given."""


class ModelError(SkipscopeError):
    """A model cannot be found, built, loaded or run."""


class MissingPackageError(ModelError):
    """A model needs a package of an extra, which is not installed or cannot be imported."""


class CannotRunError(SkipscopeError):
    """A check needs another pass, and there is no model that may be run."""


class UnsupportedError(SkipscopeError):
    """The theory has no rule for an operator, or for the way a model uses it."""


class DivergedError(SkipscopeError):
    """The loss or the weights stopped being finite. `history` holds the epochs that were finished."""

    history: tuple[dict[str, float], ...] = ()


class OutputError(SkipscopeError, OSError):
    """A result cannot be written."""


def import_library(name: str) -> ModuleType:
    """A package of an extra, or an error that says how to install it beside the PyTorch that is there."""
    if name == "timm":
        import_library("torchvision")  # or else `pip install timm` would choose one, and with it a PyTorch
    try:
        return importlib.import_module(name)
    except Exception as error:  # a torchvision for another PyTorch raises RuntimeError or AttributeError
        is_missing = isinstance(error, ModuleNotFoundError) and error.name == name
        state = "is not installed" if is_missing else f"cannot be imported ({error_text(error)})"
        first = "Run" if is_missing else "Uninstall it, and then run"
        command = _torchvision_command() if name == "torchvision" else f"pip install {name} (the hub extra)."
        raise MissingPackageError(
            f"This model needs the package {name}, which {state}. {first}: {command}"
        ) from error


def _torchvision_command() -> str:
    """Each torchvision requires one release of PyTorch, and works only with the same build of it."""
    from importlib import metadata  # slow to import

    release, _, build = metadata.version("torch").partition("+")
    is_published = re.fullmatch(r"cpu|xpu|cu\d+|rocm[\d.]+", build)
    channel = "nightly/" if "dev" in release else ""
    index = f" --index-url https://download.pytorch.org/whl/{channel}{build}" if is_published else ""
    return (
        f"pip install torchvision torch=={release}{index} (naming your PyTorch keeps pip from replacing it)."
    )


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed. PyTorch says so only in the text of a RuntimeError."""
    text = str(error).lower() if isinstance(error, RuntimeError | OSError) else ""
    return isinstance(error, MemoryError) or any(
        words in text for words in ("out of memory", "allocate memory", "not enough memory", "bad_alloc")
    )


def raise_if_from_signal(error: Exception) -> None:
    """An error that the user's signal handler raised, in the midst of our code, is theirs to catch."""
    handlers = map(signal.getsignal, signal.valid_signals())
    codes = {getattr(getattr(each, "func", each), "__code__", None) for each in handlers}
    if any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__)):
        raise error


def first_few(names: Sequence[str], limit: int = 5) -> str:
    """A list that is short enough for a message, such as "a, b and 3 more"."""
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if names[limit:] else "")


def error_text(error: BaseException) -> str:
    """Someone else's error, as part of a sentence."""
    return f"{type(error).__name__}: {str(error).strip()}".rstrip(".: ")


@contextmanager
def wrap_user_errors(
    failure: str,
    advice: str = "Check the code, and the options passed to it.",
    *,
    raises: type[SkipscopeError] = ModelError,
    catches: tuple[type[BaseException], ...] = (Exception,),
    batch_size: int | None = None,
) -> Iterator[None]:
    """Report whatever someone else's code raises, with the line that raised it and the next step.

    Args:
        failure: Starts the message, as in "Cannot build net.py:make".
        batch_size: That of one process, if the block runs on a batch whose size the user can change.
    """
    try:
        yield
    except SkipscopeError:
        raise
    except catches as error:
        if batch_size and is_out_of_memory(error):
            advice = (
                f"The memory ran out, with {batch_size:,} examples in a batch. Free some, or choose a "
                "smaller batch_size or model, or train with precision = bfloat16."
            )
        elif batch_size and "more than 1 value per channel" in str(error):
            advice = "BatchNorm needs two or more examples in the batch of each process. Raise batch_size."
        raise raises(f"{failure}: {error_text(error)}{_users_line(error)}. {advice}") from error


def _users_line(error: BaseException) -> str:
    """The last line on the way to the error that is neither ours nor a library's."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if is_users_file(frame.filename) and frame.line:
            return f" (line {frame.lineno} of {frame.filename})"
    return ""
