"""From a result to the screen and to files."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skipscope._utils.files import expand_user, write_text
from skipscope.cli.console import note, say, say_json
from skipscope.errors import OutputError
from skipscope.results.reports import Result, report_suffix
from skipscope.results.serialization import strict_json

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def check_writable(*paths: Path | None) -> None:
    """Refuse before the work, rather than after it, what can be seen to be unwritable."""
    for given in filter(None, paths):
        # The folders on the way are created, so one that is missing does not hide where `..` leads.
        path = Path(os.path.realpath(expand_user(given).parent), given.name)
        try:
            if path.is_dir():
                raise IsADirectoryError(0, "it is a folder")
            folder = next(parent for parent in path.parents if parent.exists())
        except OSError as error:
            raise OutputError(f"Cannot write {given}: {error.strerror}. Name another file.") from None
        if path.exists():
            from skipscope.runs.folder import require_outside_run  # torch is slow to import

            require_outside_run(path)
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise OutputError(
                f"Cannot write {given}: {folder} is not a folder that you can write to. Choose another."
            )


def output_check(*suffixes: str) -> Callable[[list[Path] | None], list[Path]]:
    """A callback for a flag, which refuses files that cannot be written or have another suffix."""

    def check(paths: list[Path] | None) -> list[Path]:
        for path in paths or ():
            report_suffix(path, suffixes)
            check_writable(path)
        return paths or []

    return check


def print_and_save(
    result: Result,
    *,
    json: bool = False,
    full: bool = False,
    html: Path | None = None,
    save: Iterable[Path] | None = None,
) -> None:
    """Print the result and write its files. If one of the two fails, the other still happens."""
    try:
        say(result.to_json() if json else result.summary(full=True) if full else result)
    finally:
        if html:
            write_text(html, result.to_html())
            note(f"Wrote {html}")
        for path in save or ():
            result.save(path)
            note(f"Wrote {path}")


def print_and_save_scores(
    document: dict[str, Any],
    summary: Iterable[object],
    plot: Callable[[], "Figure"],
    *,
    json: bool,
    save: Iterable[Path] | None,
) -> None:
    """As `print_and_save`, for a result that has a JSON form and a plot, but no page."""
    try:
        if json:
            say_json(document)
        else:
            for part in summary:
                say(part)
    finally:
        for path in save or ():
            if path.suffix.lower() == ".json":
                write_text(path, strict_json(document) + "\n")
            else:
                from skipscope.report.style import save_figure

                save_figure(plot(), path)
            note(f"Wrote {path}")
