"""The list of commands, and what happens when one of them fails."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from skipscope._utils.imports import SeparateImports

# Under `python -m skipscope`, a file in the current folder would come before a library of the same name.
with SeparateImports().libraries_first():
    from traceback import print_exc
    from typing import Annotated, Any

    import typer
    from typer.core import TyperCommand, TyperGroup

    from skipscope.cli.console import ERROR, PIPE_CLOSED, discard_output, note, reserved_stdout, say
    from skipscope.cli.scripts import INTERRUPTED
    from skipscope.errors import SkipscopeError, error_text, is_out_of_memory

# Each is a module of this package that holds a function, or a `typer.Typer`, of the same name.
COMMANDS = [
    "watch",
    "diagnose",
    "compare",
    "predict",
    "repair",
    "find-lr",
    "models",
    "train",
    "evaluate",
    "classify",
    "fewshot",
    "detect",
    "reproduce",
]


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with SeparateImports().libraries_first():  # Typer imports more as it parses
            return super().parse_args(ctx, args)


class Commands(TyperGroup):
    """Turns every failure into a message and an exit status. Status 1 is kept for a failing verdict."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with _reported(ctx), SeparateImports().libraries_first():  # --help prints from here
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> None:
        with _reported(ctx):
            super().invoke(ctx)
            sys.stdout.flush()


@contextmanager
def _reported(ctx: Any) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt as error:
        note(_with_notes("Interrupted.", error))
        raise typer.Exit(INTERRUPTED) from None
    except BrokenPipeError:
        discard_output()
        raise typer.Exit(PIPE_CLOSED) from None
    except SystemExit as error:
        note(f"The model's or the data's code called sys.exit({error.code!r}).", label="Error")
        raise typer.Exit(ERROR) from None
    except BaseException as error:  # such as asyncio.CancelledError, from the user's code
        from_parser = type(error).__module__.partition(".")[0] in ("typer", "click")
        if (from_parser and not isinstance(error, typer.Abort)) or ctx.params.get("traceback"):
            raise
        note(_with_notes(_message(error), error), label="Error")
        raise typer.Exit(ERROR) from None


def _message(error: BaseException) -> str:
    if isinstance(error, SkipscopeError):
        return str(error)
    if is_out_of_memory(error):
        return "There is not enough memory. Choose a smaller --batch-size, smaller inputs or a smaller model."
    advice = "To see where it was raised, put --traceback before the command's name."
    return f"Unexpected {error_text(error)}. {advice}"


def _with_notes(message: str, error: BaseException) -> str:
    return " ".join([message, *getattr(error, "__notes__", ())])


def skipscope(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
    traceback: Annotated[
        bool, typer.Option("--traceback", help="On an error, show the calls that led to it.")
    ] = False,
) -> None:
    """Tell whether a deep PyTorch network will train, where and why not, and repair it.

    Try: skipscope diagnose mlp-100
    """
    if version:
        from importlib import metadata

        say(f"skipscope {metadata.version('skipscope')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        say(context.get_help())


def build() -> typer.Typer:
    app = typer.Typer(
        cls=Commands,
        callback=skipscope,
        invoke_without_command=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in COMMANDS:
        identifier = name.replace("-", "_")
        module = import_module(f"skipscope.cli.{identifier}")
        command, settings = getattr(module, identifier), getattr(module, "SETTINGS", {})
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            summary = command.__doc__.splitlines()[0]
            app.command(name, cls=Command, short_help=summary, context_settings=settings)(command)
    return app


def main() -> None:
    """Run the command that the process's arguments name, and exit with its status."""
    try:
        with reserved_stdout():
            with SeparateImports().libraries_first():
                # Calling the app itself would replace `sys.excepthook`, which a watched script would see.
                command = typer.main.get_command(build())
            command(prog_name="skipscope")
    except KeyboardInterrupt:  # before any command had started
        sys.exit(INTERRUPTED)
    except SystemExit:
        raise
    except BaseException:  # --traceback lets it through, and Python would exit with status 1
        print_exc()
        sys.exit(ERROR)
