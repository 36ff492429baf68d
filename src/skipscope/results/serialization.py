"""Results as versioned, strict JSON."""

import json
import os
from contextlib import suppress
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from skipscope._utils.files import expand_user
from skipscope.errors import InputError
from skipscope.results.records import Finding, Sample

FORMAT = "skipscope-report"
VERSION = 1
KINDS: dict[str, type] = {}
"""Each class of result enters itself here."""
MAX_BYTES = 2**30
_SUBJECTS = {
    **dict.fromkeys(["bad_data", "label_leak", "target_scale"], "data"),
    **dict.fromkeys(["loss_broadcast", "loss_mismatch", "unbalanced_loss"], "loss"),
    **dict.fromkeys(
        ["low_precision", "lr_too_high", "lr_too_low", "not_learning", "not_updated"], "optimiser"
    ),
    **dict.fromkeys(["diverging", "stale_gradients"], "loop"),
}
"""For the findings that were stored without one. Those of the other codes are about the network."""


def strict_json(document: Any) -> str:
    """JSON has no NaN or infinity, so these become the strings "NaN", "Infinity" and "-Infinity"."""
    return json.dumps(json.loads(json.dumps(document, default=_plain), parse_constant=str))


def _plain(value: Any) -> Any:
    """A dataclass as a dictionary, a path as a string, and an array or a NumPy number as Python's own."""
    if is_dataclass(value):
        found = {field.name: getattr(value, field.name) for field in fields(value)}
        left_out = found if isinstance(value, Sample) else ["step"] if isinstance(value, Finding) else ()
        return {name: each for name, each in found.items() if each is not None or name not in left_out}
    return str(value) if isinstance(value, Path) else value.tolist()


def dumps(result: object, kind: str) -> str:
    return strict_json({"format": FORMAT, "version": VERSION, "kind": kind, **_plain(result)})


def read_result(path: str | os.PathLike[str]) -> Any:
    from pydantic import TypeAdapter, ValidationError

    document = _read(path)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError(f"{path} is JSON, but no skipscope report. Write one with --json or .save().")
    version, kind = document.get("version"), str(document.get("kind"))
    if version != VERSION or kind not in KINDS:
        raise InputError(
            f"{path} holds a {kind!r} report of version {version!r}, which this release cannot read: "
            f"it knows version {VERSION}, of the kinds {', '.join(KINDS)}. Upgrade skipscope."
        )
    try:
        return TypeAdapter(KINDS[kind]).validate_python(_with_verdicts(document))
    except ValidationError as error:
        first = error.errors()[0]
        location = ".".join(map(str, first["loc"])) or "its top level"
        raise InputError(
            f"{path} is damaged at {location}: {first['msg']}. Write the report again."
        ) from None


def _with_subject(stored: dict[str, Any]) -> dict[str, Any]:
    subject = _SUBJECTS.get(str(stored.get("code"))) if "remedy" in stored else None
    return {"subject": subject} | stored if subject else stored


def _with_verdicts(stored: dict[str, Any]) -> dict[str, Any]:
    """A watched model that was stored without one gets that of its findings, or of a healthy run."""
    with suppress(AttributeError, KeyError, TypeError):  # the validation says what is damaged
        for model in stored["models"] if stored["kind"] == "watch" else ():
            severities = {each["severity"] for each in model.get("findings", ())}
            fault = next((each for each in ("failing", "at_risk") if each in severities), None)
            model.setdefault("verdict", fault or ("healthy" if stored["verdict"] == "healthy" else None))
    return stored


def _read(path: str | os.PathLike[str]) -> Any:
    file = expand_user(path)
    try:
        if file.stat().st_size > MAX_BYTES:
            raise InputError(
                f"{path} is over the limit of 1 GiB for a report. Check that it is the right file."
            )
        return json.loads(file.read_bytes(), object_hook=_with_subject)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give the path of a JSON report.") from None
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(
            f"{path} is not JSON, or is cut short: {error}. Only reports saved as .json load back."
        ) from None
