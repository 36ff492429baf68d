"""Runs the rules, gives each fault its severity, and leaves out the effects of another."""

from collections.abc import Collection, Container, Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple, Protocol, TypeVar, get_args

from skipscope.diagnosis.check import Check, Fault, Harm, Rule, Stage
from skipscope.diagnosis.collectors.loop import Recovery
from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.risk import Risk
from skipscope.diagnosis.collectors.suspicion import Blame
from skipscope.diagnosis.exemptions import EXEMPTIONS, OVERRULED_BY_LEARNING
from skipscope.diagnosis.facts import Facts, needs
from skipscope.diagnosis.rules import checks
from skipscope.results.records import Finding, Severity, Verdict
from skipscope.trials.result import TrialResult

_TRIAL_VERDICTS = None, "healthy", "at_risk", "failing"
SEVERITIES: dict[Harm, tuple[Severity | None, ...]] = {
    Harm.FATAL: ("failing", "failing", "failing", "failing"),
    Harm.DEFINITE: ("at_risk", "at_risk", "at_risk", "failing"),
    Harm.DEGREE: ("at_risk", "at_risk", "at_risk", "failing"),
    Harm.MILD: ("at_risk", "at_risk", "at_risk", "at_risk"),
    Harm.SUSPECT: ("at_risk", "note", "at_risk", "failing"),
    Harm.LATENT: ("at_risk", "note", "at_risk", "at_risk"),
    Harm.UNUSUAL: (None, None, "at_risk", "failing"),
    Harm.SLIGHT: ("note", "note", "note", "note"),
}
"""For each verdict of the trial. Unless that has failed, a failing risk score raises a matter of degree."""
_FAILED_RISE, _RECOVERY = 0.5, 20
"""A run has failed once it has given back so much of its fall, and recovered after so many calm steps."""

_rank = get_args(Severity).index


class Judged(NamedTuple):
    check: Check
    fault: Fault
    severity: Severity

    @property
    def code(self) -> str:
        return self.check.code


class _HasSeverity(Protocol):
    @property
    def code(self) -> str: ...
    @property
    def severity(self) -> Severity: ...


Found = TypeVar("Found", bound=_HasSeverity)


class Judge:
    """An ignored fault is still looked for, so that it hides its own effects. It hides nothing else."""

    def __init__(self, facts: Facts, ignored: Collection[str] = ()) -> None:
        self.facts, self.ignored = facts, ignored
        self.found: list[Judged] = []
        self.reached: set[str] = set()
        """The codes of the checks that have run, or whose fault another explains."""

    def run(self, stage: Stage) -> None:
        for check in (each for each in checks().values() if each.stage == stage):
            if self.has_ended:
                return
            self.reached.add(check.code)
            if (hidden := self._hidden_up_to(check)) != "failing":
                judged = first_fault(check, self.facts)
                is_new = judged and (hidden is None or _rank(judged.severity) > _rank(hidden))
                self.found += [judged] if judged and is_new else []

    def _hidden_up_to(self, check: Check) -> Severity | None:
        """A note hides only notes. A last resort gives way to any cause that is as severe."""
        causes = [each.severity for each in self.found if check.code in each.check.explains]
        if set(causes) - {"note"}:
            return "failing"
        causes += [
            each.severity for each in self.found if check.stage == Stage.LAST_RESORT and stops_learning(each)
        ]
        return max(causes, key=_rank, default=None)

    @property
    def has_ended(self) -> bool:
        """Whether a failure explains all that later checks could find, or leaves them no finite numbers."""
        fatal = {each.code for each in self.found if each.check.explains_all and each.severity == "failing"}
        return bool(fatal) and not (fatal <= set(self.ignored) and self.facts[Network].is_finite)

    @property
    def explains_failure(self) -> bool:
        return any(map(stops_learning, self.reported))

    @property
    def reported(self) -> tuple[Judged, ...]:
        return by_severity(each for each in self.found if each.code not in self.ignored)


def first_fault(check: Check, facts: Facts, rules: Iterable[Rule] | None = None) -> Judged | None:
    for rule in rules or check.rules:
        if (fault := facts.call(rule)) and (severity := _severity(check, fault, facts)):
            return Judged(check, fault, severity)
    return None


def faults_in(fact: object, *context: object) -> Iterator[Judged]:
    """Those that the rules for one new fact of a running loop find in it."""
    facts = Facts(fact, *context)
    kind: type = type(fact)
    return filter(None, (first_fault(check, facts, rules) for check, rules in _rules_for(kind)))


@cache
def _rules_for(kind: type) -> list[tuple[Check, list[Rule]]]:
    found = (
        (check, [rule for rule in check.rules if needs(rule)[0].kind is kind]) for check in checks().values()
    )
    return [(check, rules) for check, rules in found if rules]


def _severity(check: Check, fault: Fault, facts: Facts) -> Severity | None:
    trial = facts.get(TrialResult)
    severity = SEVERITIES[fault.harm][_TRIAL_VERDICTS.index(trial and trial.verdict)]
    if fault.harm == Harm.DEGREE and not (trial and trial.fails):
        severity = "failing" if (facts.get(Blame) or facts[Risk]).verdict == "failing" else severity
    for each in EXEMPTIONS:
        is_milder = severity and (each.at_most is None or _rank(each.at_most) < _rank(severity))
        if is_milder and each.covers & {check, fault.message, fault.harm} and facts.call(each.applies, fault):
            severity = each.at_most
    return severity


def regraded(judged: Judged, recovery: Recovery) -> Judged:
    """A warning of divergence as it stands now. As a note, it is over."""
    is_over = recovery.calm_steps > _RECOVERY and not recovery.layers_have_failed
    severity: Severity = "failing" if recovery.rise > _FAILED_RISE else "note" if is_over else "at_risk"
    if severity == judged.severity:
        return judged
    fault = judged.fault.with_values(is_over=severity == "note")
    return Judged(judged.check, fault, severity)


def in_a_run(
    loop: Collection[Finding],
    start: Iterable[Finding],
    later: Collection[Finding],
    overruled: Container[Severity],
) -> tuple[Finding, ...]:
    """Each code once. What was only forecast from the run's start is left out if a mistake in the loop
    explains it, or if the run has `overruled` forecasts of its severity."""
    is_explained = any(map(stops_learning, loop))
    unique = {
        each.code: each
        for each in start
        if is_mistake(each) or not (is_explained or each.severity in overruled)
    }
    if any(map(stops_learning, later)):
        unique = {code: each for code, each in unique.items() if not is_mild_last_resort(each)}
    for each in later:  # it knows its step, but says less if it is about the network and names no layer
        says_less = each.code in unique and each.subject == "network" and not each.layer
        unique[each.code] = replace(unique[each.code], step=each.step) if says_less else each
    hidden = {each.code for each in loop}.union(
        *(checks()[each.code].explains for each in later if is_mistake(each) and each.severity != "note")
    )
    return by_severity([*loop, *(each for each in unique.values() if each.code not in hidden)])


def is_mild_last_resort(found: Finding) -> bool:
    return checks()[found.code].stage == Stage.LAST_RESORT and found.severity != "failing"


def stops_learning(found: _HasSeverity) -> bool:
    return found.severity != "note" and checks()[found.code].stops_learning


def is_mistake(found: _HasSeverity) -> bool:
    return checks()[found.code].stage <= Stage.MISTAKE


def is_final(judged: Judged) -> bool:
    """Whether it is a mistake that would stand even if the run went on to learn well."""
    stands = SEVERITIES[judged.fault.harm][_TRIAL_VERDICTS.index("healthy")] not in (None, "note")
    is_forecast = judged.fault.message in OVERRULED_BY_LEARNING
    return is_mistake(judged) and judged.severity != "note" and stands and not is_forecast


def by_severity(found: Iterable[Found]) -> tuple[Found, ...]:
    """The worst first. Equals keep their order, which runs from causes to effects."""
    return tuple(sorted(found, key=lambda each: -_rank(each.severity)))


def verdict_of(found: Iterable[_HasSeverity], *, can_tell: bool) -> Verdict | None:
    """None where no fault was found, but the checks cannot tell that there is none."""
    severities = {each.severity for each in found}
    if "failing" in severities:
        return "failing"
    return "at_risk" if "at_risk" in severities else "healthy" if can_tell else None
