"""The errors that skipscope raises. Each message gives the cause and the next step."""


class SkipscopeError(Exception):
    """The base of every error that bad input causes."""


class InputError(SkipscopeError, ValueError):
    """A batch, label, option or file cannot be used as given."""


class ModelError(SkipscopeError):
    """A model cannot be found, built, loaded or run."""


class UnsupportedError(SkipscopeError):
    """The theory has no rule for an operator, or for the way a model uses it."""


class DivergedError(SkipscopeError):
    """The loss or the weights stopped being finite. `history` holds the epochs that were finished."""

    history: tuple[dict[str, float], ...] = ()


class OutputError(SkipscopeError, OSError):
    """A result cannot be written."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed. PyTorch says so only in the text of a RuntimeError."""
    text = str(error).lower() if isinstance(error, RuntimeError | OSError) else ""
    return isinstance(error, MemoryError) or any(
        words in text for words in ("out of memory", "allocate memory", "not enough memory", "bad_alloc")
    )
