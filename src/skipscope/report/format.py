"""Numbers and names as a person reads them."""

import math
import re
from collections.abc import Sequence

from skipscope.records import Change, Finding
from skipscope.report.results import Comparison, Diagnosis, Profile, Repair

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")

OUTLOOK = {
    "healthy": "Nothing was found that would stop this network from training.",
    "at_risk": "This network may train slowly, or only with some seeds and learning rates.",
    "failing": "This network is not expected to train as it stands.",
}


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey. Line breaks stay."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def shortened(name: str, width: int) -> str:
    """On one line, and cut in the middle: both ends of a module's path tell more than its middle."""
    name = printable(name).replace("\n", r"\n")
    if len(name) <= width:
        return name
    head = (width - 1) // 3
    return f"{name[:head]}…{name[len(name) - (width - 1 - head) :]}"


def number(value: float | None) -> str:
    """Three significant figures, or two beside an exponent."""
    if value is None:
        return ""
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else str(value)
    if value == 0:
        return "0"
    if 0.01 <= abs(value) < 9999.5:
        return f"{value:#.3g}" if abs(value) < 99.95 else f"{value:.0f}"
    mantissa, exponent = f"{value:.1e}".split("e")
    return f"{mantissa}e{int(exponent)}"


def magnitude(log10: float) -> str:
    """The number with this logarithm, also where a float cannot hold it."""
    if not math.isfinite(log10) or abs(log10) < 300:
        return number(10.0**log10)
    mantissa, carry = f"{10 ** (log10 % 1):.1e}".split("e")
    return f"{mantissa}e{math.floor(log10) + int(carry)}"


def power_of_ten(power: int) -> str:
    return f"{10.0**power:g}" if abs(power) <= 2 else f"1e{power}"


def degrees(radians: float | None) -> str:
    if radians is None or not math.isfinite(radians):
        return number(radians)
    angle = math.degrees(radians)
    if angle >= 1:
        return f"{angle:.1f}°"
    return f"{angle:.2g}°" if angle >= 0.01 else f"{number(angle)}°"


def abbreviated(count: int) -> str:
    """A large count, such as "4.09 G"."""
    for size, prefix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if count >= size:
            return f"{number(count / size)} {prefix}"
    return str(count)


def percent(share: float | None) -> str:
    return number(share) if share is None or math.isnan(share) else f"{share:.0%}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def humanise(code: str) -> str:
    return code.replace("_", " ")


def with_layer_name(finding: Finding) -> str:
    """The finding's message, led by its layer unless it names it."""
    return finding.message if finding.layer in finding.message else f"{finding.layer}: {finding.message}"


def facts(profile: Profile) -> str:
    """What was looked at, such as "201 rows, 32 inputs, loss 2.30"."""
    parts = [plural(len(profile), "row")]
    if profile.inputs:
        parts.append(plural(profile.inputs, "input"))
    if profile.loss is not None:
        parts.append(f"loss {number(profile.loss)}")
    return ", ".join(parts)


def all_notes(result: Diagnosis | Profile) -> list[str]:
    """Everything that a reader must know to trust the result, each thing once."""
    if isinstance(result, Diagnosis):
        predicted = all_notes(result.predicted) if result.predicted else []
        return list(dict.fromkeys([*result.notes, *all_notes(result.measured), *predicted]))
    notes = list(result.notes)
    if result.output != "output":
        notes.append(f"The tensor taken as the output is {result.output}.")
    return notes


def shared_notes(comparison: Comparison) -> list[str]:
    first, *others = map(all_notes, comparison.diagnoses)
    return [note for note in first if all(note in notes for notes in others)]


def outcome(repair: Repair) -> str:
    parameters = plural(len({change.parameter for change in repair.changes}), "parameter")
    if not repair.changes:
        return "no weights changed"
    return f"{parameters} changed" if repair.applied else f"{parameters} planned, none changed"


def sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:].rstrip('.')}."


def span(parameters: Sequence[str]) -> str:
    if len(parameters) <= 2:
        return " and ".join(parameters)
    return f"{plural(len(parameters), 'parameter')}, {parameters[0]} to {parameters[-1]}"


def grouped(changes: Sequence[Change]) -> dict[str, dict[str, list[str]]]:
    """The changed parameters, by reason and then by action."""
    groups: dict[str, dict[str, list[str]]] = {}
    for change in changes:
        groups.setdefault(change.reason, {}).setdefault(change.action, []).append(change.parameter)
    return groups
