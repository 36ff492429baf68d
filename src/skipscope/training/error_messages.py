"""Turns what a model raises in training into an error that gives the cause and the next step."""

from collections.abc import Iterator
from contextlib import contextmanager

from skipscope.errors import ModelError, SkipscopeError, is_out_of_memory


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".rstrip(".: ")


@contextmanager
def wrap_model_errors(task: str, batch_size: int, advice: str = "Check the model's code.") -> Iterator[None]:
    """`task` completes "The model cannot", and `batch_size` is that of one process."""
    try:
        yield
    except SkipscopeError:
        raise
    except Exception as error:  # the model is the user's code, and may raise anything
        if is_out_of_memory(error):
            advice = (
                f"The memory ran out, with {batch_size:,} examples in a batch. Free some, or choose a "
                "smaller batch_size or model, or precision = bfloat16."
            )
        elif "more than 1 value per channel" in str(error):
            advice = "BatchNorm needs two or more examples in the batch of each process. Raise batch_size."
        raise ModelError(f"The model cannot {task}: {describe(error)}.\n{advice}") from error
