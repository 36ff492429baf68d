"""Writes docs/findings/ and the list of codes in docs/findings.md. Run it as python -m docs.generate."""

import difflib
import inspect
import logging
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import get_args

import jinja2

from examples.findings import EXAMPLES
from skipscope.diagnosis.check import Check, Message, Stage
from skipscope.diagnosis.exemptions import EXEMPTIONS
from skipscope.diagnosis.judge import SEVERITIES
from skipscope.diagnosis.rules import checks
from skipscope.report.format import humanise
from skipscope.results.records import Finding, Severity, Subject

INDEX, FOLDER = Path(__file__).with_name("findings.md"), Path(__file__).with_name("findings")
_LIST = re.compile(r"(?<=<!-- codes -->\n).*?(?=<!-- end -->)", re.DOTALL)
_QUOTED_FINDING = re.compile(r"(?<=```text\n).*?(?=```)", re.DOTALL)
_NUMBER = re.compile(r"\d([\d.,]*\d)?(e[-+]?\d+)?")

_PAGE = jinja2.Template(
    """\
<!-- python -m docs.generate writes this page from the rule's file and its example. -->
# `{{ check.code }}`

{{ description }}

This is one of the [findings](../findings.md) about the {{ check.subject }}.
{%- if check.is_repairable %} If the weights cause it, [`repair`](../repair.md) may cure it.{% endif %}


## Example

[This script](../../examples/findings/{{ check.code }}.py) has the fault:

```python
{{ example.broken|join("\\n") }}
```

The finding reads as follows. Its numbers vary a little between machines.

```text
{{ quoted }}
```

With this change, the verdict is healthy:

```diff
{{ change|join("\\n") }}
```
{% if check.explains_all or effects or causes %}

## Causes and effects

{% if check.explains_all %}
- If it is `failing`, the later checks do not run, so other faults may come to light once it is fixed.
{% endif %}
{% if effects %}
- Unless it is only a note, it hides its effects: {{ effects }}.
{% endif %}
{% if causes %}
- It is left out as an effect of {{ causes }}.
{% endif %}
{% endif %}
{% if exemptions %}

## When it counts for less

| Reason | The finding is then |
|---|---|
{% for reason, outcome in exemptions %}
| {{ reason }} | {{ outcome }} |
{% endfor %}
{% endif %}
""",
    trim_blocks=True,
    undefined=jinja2.StrictUndefined,
)
_OUTCOMES = {None: "Left out", "note": "A note", "at_risk": "At worst `at_risk`"}
_TRIAL_LEARNS = 1
"""The column of `SEVERITIES` for a healthy trial."""


def page(finding: Finding) -> str:
    """For the code of a finding that its example has given."""
    check, example = checks()[finding.code], EXAMPLES[finding.code]
    change = difflib.unified_diff(example.broken, example.fixed, n=1, lineterm="")
    return _PAGE.render(
        check=check,
        description=_description(check),
        example=example,
        quoted=_quoted(finding),
        change=[line for line in list(change)[3:] if line.strip()],
        effects=_links(check.explains, "and"),
        causes=_links((code for code, each in checks().items() if check.code in each.explains), "or"),
        exemptions=list(_exemptions(check)),
    )


def is_current(code: str, text: str) -> bool:
    """Whether the stored page has this text, but for the finding's numbers, which differ between CPUs."""

    def without_numbers(text: str) -> str:
        return _QUOTED_FINDING.sub(lambda found: " ".join(_NUMBER.sub("0", found[0]).split()), text)

    path = FOLDER / f"{code}.md"
    return path.exists() and without_numbers(path.read_text(encoding="utf-8")) == without_numbers(text)


def index() -> str:
    """docs/findings.md, with today's codes."""
    lines = ["| Subject | Code | What is wrong |", "|---|---|---|"]
    for check in sorted(
        checks().values(), key=lambda each: (get_args(Subject).index(each.subject), each.code)
    ):
        summary = " ".join(_description(check).partition("\n\n")[0].split())
        lines.append(f"| {check.subject} | [`{check.code}`](findings/{check.code}.md) | {summary} |")
    return _LIST.sub(lambda _: "\n".join([*lines, ""]), INDEX.read_text(encoding="utf-8"))


def _description(check: Check) -> str:
    return inspect.getdoc(sys.modules[check.module]) or ""


def _quoted(finding: Finding) -> str:
    assert finding.location
    place = f"{finding.code}.py:{finding.location.line}    {finding.location.text}"
    lines = [*textwrap.wrap(finding.message, 90), place, *textwrap.wrap(f"Fix: {finding.remedy}", 90)]
    return f"{humanise(finding.severity):9}" + f"\n{'':9}".join(lines)


def _links(codes: Iterable[str], conjunction: str) -> str:
    links = [f"[`{code}`]({code}.md)" for code in sorted(codes)]
    return f" {conjunction} ".join(filter(None, [", ".join(links[:-1]), *links[-1:]]))


def _exemptions(check: Check) -> Iterator[tuple[str, str]]:
    """Each reason for which the judge lowers the severity, and what is left of the finding."""
    messages = [each for each in vars(sys.modules[check.module]).values() if isinstance(each, Message)]
    if_trial_learns = [SEVERITIES[each.harm][_TRIAL_LEARNS] for each in messages]
    for severity in (None, "note"):
        if any(covered := [each == severity for each in if_trial_learns]):
            yield "The fault is not extreme, and the trial learns.", _outcome(severity, covered)
    for exemption in EXEMPTIONS:
        is_of_depth = check.stage >= Stage.DEGREE  # only then is it known whether the weights are to blame
        covered = [bool(exemption.covers & {check, each, is_of_depth and each.harm}) for each in messages]
        if any(covered):
            reason = " ".join((inspect.getdoc(exemption.applies) or "").split())
            yield reason, _outcome(exemption.at_most, covered)


def _outcome(severity: Severity | None, covered: list[bool]) -> str:
    """`covered` says, for each of a check's messages, whether the reason applies to it."""
    return _OUTCOMES[severity] + ("" if all(covered) else ", in some of the cases above")


def main() -> None:
    if missing := checks().keys() - EXAMPLES.keys():
        sys.exit(f"Write examples/findings/{min(missing)}.py first.")
    logging.getLogger("skipscope.watch").addHandler(logging.NullHandler())
    for path in FOLDER.glob("*.md"):
        if path.stem not in checks():
            path.unlink()
    for code in checks():
        finding = next((each for each in EXAMPLES[code]().findings if each.code == code), None)
        if finding is None:
            sys.exit(f"examples/findings/{code}.py does not give that finding.")
        if not is_current(code, text := page(finding)):
            (FOLDER / f"{code}.md").write_text(text, encoding="utf-8")
    INDEX.write_text(index(), encoding="utf-8")


if __name__ == "__main__":
    main()
