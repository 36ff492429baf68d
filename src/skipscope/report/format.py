"""Numbers and names as a person reads them."""

import math
import re

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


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


def percent(fraction: float | None) -> str:
    return number(fraction) if fraction is None or math.isnan(fraction) else f"{fraction:.0%}"


def share(fraction: float) -> str:
    """A relative size of any magnitude, such as "0.02%", "35%" or "120×"."""
    if fraction == 0 or not math.isfinite(fraction):
        return number(fraction)
    if fraction >= 10:
        return f"{number(fraction)}×"
    if fraction >= 0.0995:
        return percent(fraction)
    return f"{100 * fraction:.2g}%" if fraction >= 1e-4 else f"{number(100 * fraction)}%"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def in_sentence(name: str) -> str:
    """A row's name in a sentence, where the bare numbers of a Sequential would read as quantities."""
    return f"module {name}" if name.replace(".", "").isdigit() else name


def verdict_name(verdict: str | None) -> str:
    return verdict or "unclear"


def humanise(code: str) -> str:
    return code.replace("_", " ")
