"""A watch's models and findings in groups, so that a report on hundreds of folds or trials stays short."""

from collections import Counter, defaultdict
from typing import NamedTuple

from skipscope.errors import first_few
from skipscope.report.format import plural, shortened
from skipscope.results.records import Finding, Verdict
from skipscope.results.reports import WatchedModel, WatchReport

_ROWS, _NAMED, _CHARTS, _REPEATS = 12, 3, 6, 2
_WORST_FIRST: tuple[Verdict | None, ...] = "failing", "at_risk", None, "healthy"

Labelled = tuple[str, WatchedModel]


class ModelRow(NamedTuple):
    verdict: Verdict | None
    text: str


class ModelFinding(NamedTuple):
    finding: Finding
    model: str
    """Empty if there is only one, or it belongs to none."""
    others: str
    """A sentence on the models whose finding of the same code is not shown."""


def labelled(report: WatchReport) -> list[Labelled]:
    """Models of one name are numbered from 1."""
    counts, seen, found = Counter(each.name for each in report.models), Counter[str](), []
    for each in report.models:
        seen[each.name] += 1
        number = f" #{seen[each.name]}" if counts[each.name] > 1 else ""
        found.append((shortened(each.name, 80) + number, each))
    return found


def rows(report: WatchReport) -> list[ModelRow]:
    """One for each of a few models, or else for each verdict. A single model needs none."""
    models = labelled(report)
    if len(models) <= _ROWS:
        return [ModelRow(each[1].verdict, _described([each])) for each in models if models[1:]]
    groups = {verdict: [each for each in models if each[1].verdict == verdict] for verdict in _WORST_FIRST}
    return [ModelRow(verdict, _described(group)) for verdict, group in groups.items() if group]


def findings(report: WatchReport) -> list[ModelFinding]:
    """In the report's order, and only the first few of each code and severity."""
    owners = defaultdict[Finding, list[str]](list)
    for label, model in labelled(report) if report.models[1:] else ():
        for each in model.findings:
            owners[each].append(label)
    groups = defaultdict[tuple[str, str], list[tuple[Finding, str]]](list)
    for each in report.findings:
        groups[each.code, each.severity].append((each, owners[each].pop(0) if owners[each] else ""))
    found = []
    for group in groups.values():
        shown = group if len(group) <= _REPEATS else group[:1]
        others = [label for _, label in group[len(shown) :] if label]
        found += [
            ModelFinding(*each, f"It was also found in {first_few(others, _NAMED)}." * bool(others))
            for each in shown
        ]
    return found


def charted(report: WatchReport) -> list[Labelled]:
    """Those that a page has room for: the worst, and then the first."""
    models = [each for each in labelled(report) if each[1].losses or each[1].samples]
    worst = sorted(range(len(models)), key=lambda index: _WORST_FIRST.index(models[index][1].verdict))
    return [models[index] for index in worst[:_CHARTS]]


def _described(group: list[Labelled]) -> str:
    fewest, most = min(each.steps for _, each in group), max(each.steps for _, each in group)
    steps = plural(most, "step") if fewest == most else f"{fewest:,} to {most:,} steps"
    return f"{first_few([label for label, _ in group], _NAMED)}, {steps}{' each' if group[1:] else ''}"
