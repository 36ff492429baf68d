"""The codes of the findings. They are read from the names of the rules' files, without importing PyTorch."""

from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path

from skipscope.errors import InputError


def all_codes() -> dict[str, str]:
    """Each with its subject."""
    files = sorted(Path(__file__).parent.glob("diagnosis/rules/*/[a-z]*.py"))
    return {each.stem: each.parent.name for each in files}


def known_codes(given: str | Iterable[str] | None) -> frozenset[str]:
    """The codes to ignore, as a user has typed them: in either case, and with hyphens or underscores."""
    given = () if given is None else given
    names = [given] if isinstance(given, str) else list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(each, str) for each in names):
        raise InputError(f"ignore takes the codes of findings, such as ignore=['chaos'], not {given!r}.")
    codes = {code.lower().replace("-", "_") for each in names for code in each.replace(",", " ").split()}
    for code in sorted(codes - all_codes().keys()) if codes else ():
        nearest = ", ".join(get_close_matches(code, all_codes(), cutoff=0))
        raise InputError(
            f"No finding has the code {code!r}, so it cannot be ignored. The nearest are {nearest}."
        )
    return frozenset(codes)
