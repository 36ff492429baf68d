"""The summary for a terminal: verdict first, on one screen however deep the network."""

from collections.abc import Callable, Sequence
from io import StringIO

import numpy as np
from rich.console import Console
from rich.text import Text

from skipscope.report import phrases, watched_models
from skipscope.report.curves import ANGLE, QUANTITIES, Network, networks, tried
from skipscope.report.format import (
    degrees,
    humanise,
    in_sentence,
    number,
    plural,
    printable,
    share,
    shortened,
    verdict_name,
)
from skipscope.report.sparkline import angle_bars, column, decade_bars, loss_bars, sparkline
from skipscope.results.records import Finding, Location, Trial
from skipscope.results.reports import (
    Comparison,
    Diagnosis,
    LearningRate,
    Profile,
    Repair,
    Result,
    WatchReport,
)

SCREEN = 23
"""Lines in a summary: a screen of 24, less one for the prompt."""
NARROWEST, WIDEST = 40, 110
INDENT = 9
COLOURS = {
    "healthy": "green",
    "at_risk": "yellow",
    "failing": "red",
    "note": "cyan",
    "changed": "green",
    "unclear": "cyan",
}

Lines = list[Text]
BLANK = [Text()]
_MEASURER = Console(file=StringIO())


def summary(result: Result, *, width: int, full: bool = False) -> Text:
    writer = Writer(min(max(width, NARROWEST), WIDEST), full)
    match result:
        case Diagnosis():
            lines = writer.diagnosis(result)
        case Profile():
            lines = writer.profile(result)
        case Comparison():
            lines = writer.comparison(result)
        case Repair():
            lines = writer.repair(result)
        case LearningRate():
            lines = writer.learning_rate(result)
        case WatchReport():
            lines = writer.watch(result)
    for line in lines:
        line.rstrip()
    return Text("\n").join(lines)


def _verdict(verdict: str | None) -> Text:
    name = verdict_name(verdict)
    return Text(humanise(name).upper(), f"bold {COLOURS[name]}")


def _curve(name: str, first: str, bars: str, last: str, beside: str = "") -> Text:
    return Text.assemble(f"{name:{INDENT}}{first:>8} ", (bars, "blue"), f" {last:>9}{beside:>11}")


def _paragraphs(*parts: Lines) -> Lines:
    return [line for part in parts if part for line in (*BLANK, *part)][1:]


class Writer:
    """Lays results out at one width. Narrower than 80 columns, it takes more lines."""

    def __init__(self, width: int, full: bool) -> None:
        self.width, self.full = width, full
        self.height = np.inf if full else SCREEN * max(1, 80 / width)

    def diagnosis(self, diagnosis: Diagnosis) -> Lines:
        network = Network.of(diagnosis)
        verdict = _verdict(diagnosis.verdict) + (" (predicted)" if network.profile.predicted else "")
        head = self.heading(verdict, network.label, phrases.profile_summary(network.profile))
        if not network.faults:
            head += self.entry("", phrases.outlook(diagnosis))
        elif self.full and diagnosis.checked:
            head += self.entry("checked", phrases.sentence(phrases.listed(diagnosis.checked)))
        if diagnosis.seed_risk:
            head += self.entry("seeds", str(diagnosis.seed_risk))
        sparklines = self.sparklines(network)
        unchecked = diagnosis.unchecked if self.full or not network.faults else ()
        entries = {
            "finding": [self.finding(finding) for finding in diagnosis.findings],
            "skipped check": [self.entry("skipped", sentence) for sentence in unchecked],
            "note": self.notes(phrases.all_notes(diagnosis)),
        }

        def layout(losses: Lines) -> Lines:
            findings, notes = self.fit_to_screen(len(head) + len(sparklines) + len(losses) + 3, **entries)
            return _paragraphs(head, findings, sparklines + losses, notes)

        return self.with_losses(layout, {"trial": network})

    def profile(self, profile: Profile) -> Lines:
        network = Network.of(profile)
        kind = Text("PREDICTED" if profile.predicted else "MEASURED", "bold")
        head = self.heading(kind, profile.model, phrases.profile_summary(profile))
        sparklines = self.sparklines(network)
        used = len(head) + len(sparklines) + 4
        (notes,) = self.fit_to_screen(
            used + min(len(profile), 6), note=self.notes(phrases.all_notes(profile))
        )
        return _paragraphs(head, sparklines, self.rows(network, self.height - used - len(notes)), notes)

    def comparison(self, comparison: Comparison) -> Lines:
        compared = networks(comparison)
        table = self.side_by_side(compared)
        findings = [
            self.finding(finding, f"{each.label}: ", remedy=self.full)
            for each in compared
            for finding in (each.findings if self.full else each.faults[:1])
        ]
        shared = phrases.shared_notes(comparison)
        pairs = list(zip(compared, comparison.diagnoses, strict=True))
        own = [
            f"{network.label}: {note}"
            for network, each in pairs
            for note in phrases.all_notes(each)
            if note not in shared
        ]
        risks = [f"{network.label}: {each.seed_risk}" for network, each in pairs if each.seed_risk]
        seeds, notes = [self.entry("seeds", risk) for risk in risks], self.notes(shared + own)
        found, noted = self.fit_to_screen(len(table) + 2, finding=findings, risk=seeds, note=notes)
        return _paragraphs(table, found, noted)

    def repair(self, repair: Repair) -> Lines:
        verdicts = Text(" → ").join([_verdict(repair.before.verdict), _verdict(repair.after.verdict)])
        head = self.heading(verdicts, repair.before.measured.model, phrases.repair_summary(repair))
        table = self.side_by_side(networks(repair))
        done = "changed" if repair.applied else "planned"
        entries = {
            "change": [
                self.changes(done, *group) for group in phrases.changes_by_reason(repair.changes).items()
            ],
            "suggestion": [self.entry("advice", advice) for advice in phrases.own_advice(repair)],
            "finding": [self.finding(finding) for finding in Network.of(repair.after).faults],
            "note": self.notes(phrases.all_notes(repair.before)),
        }

        def layout(losses: Lines) -> Lines:
            changes, rest = self.fit_to_screen(len(head) + len(table) + len(losses) + 3, **entries)
            return _paragraphs(head, changes, table + losses, rest)

        compared = tried(repair)
        names = ["before", "after"] if len(compared) > 1 else ["trial"]
        return self.with_losses(layout, dict(zip(names, compared.values(), strict=False)))

    def learning_rate(self, result: LearningRate) -> Lines:
        lead = Text("LEARNING RATE", "bold" if result.lr else "bold red")
        head = self.heading(lead, result.model, phrases.rates(result.group_lrs) or "none advised")
        if result.lr:
            head += self.entry("range", f"{phrases.rate_range(result)} should work.")
            warmup = f"{result.warmup:,} of {plural(result.steps, 'step')}"
            head += self.entry("warm-up", f"{warmup}, and then a linear fall to zero.")
        head += self.entry("why", result.reason)
        trials = [("best" if each is phrases.best_trial(result) else "tried", each) for each in result.trials]
        losses = self.losses(trials) if trials else []
        findings, notes = self.fit_to_screen(
            len(head) + len(losses) + 3,
            finding=[self.finding(each) for each in (result.diagnosis.findings if result.diagnosis else ())],
            note=self.notes(result.notes),
        )
        return _paragraphs(head, findings, losses, notes)

    def watch(self, report: WatchReport) -> Lines:
        head = self.heading(_verdict(report.verdict), "", phrases.watch_summary(report))
        if report.verdict == "healthy" or (report.checked and not report.verdict):
            head += self.entry("", phrases.outlook(report))
        models = [self.entry(verdict_name(each.verdict), each.text) for each in watched_models.rows(report)]
        findings = [
            self.finding(each, f"{model}{': ' if model else ''}{phrases.finding_heading(each)}. ")
            + (self.entry("", others) if others else [])
            for each, model, others in watched_models.findings(report)
        ]
        skipped = [self.entry("skipped", sentence) for sentence in report.unchecked]
        return _paragraphs(head, [line for each in models for line in each], *findings, *skipped)

    def with_losses(self, layout: Callable[[Lines], Lines], named: dict[str, Network]) -> Lines:
        """The layout with as many of the networks' trials as fit. The remedies' are the first to go."""
        own = [(name, each.trials[0]) for name, each in named.items() if each.trials]
        if not own:
            return layout([])
        remedies = [("tried", each) for each in list(named.values())[-1].trials[1:]]
        for losses in (BLANK + self.losses(own + remedies), self.losses(own + remedies), self.losses(own)):
            if len(lines := layout(losses)) <= self.height:
                return lines
        return layout([])

    def fit_to_screen(self, used: int, **kinds: list[Lines]) -> list[Lines]:
        """As many entries as the screen has room for, and a line that counts the others.

        The first of each kind always shows. Returns the last kind's lines apart from the others'.
        """
        room = self.height - used
        if sum(len(entry) for entries in kinds.values() for entry in entries) > room:
            room -= 1
        room -= sum(len(entries[0]) for entries in kinds.values() if entries)
        shown, hidden = [], []
        for noun, entries in kinds.items():
            count = min(len(entries), 1)
            while count < len(entries) and len(entries[count]) <= room:
                room -= len(entries[count])
                count += 1
            shown.append([line for entry in entries[:count] for line in entry])
            if count < len(entries):
                hidden.append(plural(len(entries) - count, noun))
        *others, last = shown
        if hidden:
            last += self.entry("more", f"{', '.join(hidden)}: see --full, or .summary(full=True).", "dim")
        return [[line for lines in others for line in lines], last] if others else [last]

    def heading(self, lead: Text, model: str, facts: str) -> Lines:
        name = Text(f"{shortened(model, 60)}: " if model else "", "bold")
        return list(Text.assemble(lead, "  ", name, printable(facts)).wrap(_MEASURER, self.width))

    def entry(self, label: str, message: str, style: str = "") -> Lines:
        """A message with a hanging label."""
        lines = Text(printable(message), style).wrap(_MEASURER, self.width - INDENT)
        margin = Text(humanise(label).ljust(INDENT), COLOURS.get(label, "dim"))
        return [Text.assemble(" " * INDENT if i else margin, line) for i, line in enumerate(lines)]

    def finding(self, finding: Finding, lead: str = "", *, remedy: bool = True) -> Lines:
        lines = self.entry(finding.severity, lead + finding.message)
        if finding.location and remedy:
            lines += self.quoted(finding.location)
        return lines + (self.entry("", f"Fix: {finding.remedy}") if remedy and finding.remedy else [])

    def quoted(self, location: Location) -> Lines:
        """The file's name is never broken, so that a terminal can make a link of it."""
        place, code = Text(printable(phrases.file_and_line(location)), "bold"), shortened(location.text, 200)
        whole = Text.assemble(" " * INDENT, place, "    ", (code, "cyan"))
        return (
            [whole]
            if len(whole) <= self.width
            else [Text(" " * INDENT) + place, *self.entry("", code, "cyan")]
        )

    def changes(self, label: str, reason: str, actions: dict[str, list[str]]) -> Lines:
        done = [f"{phrases.parameter_range(parameters)}: {action}" for action, parameters in actions.items()]
        if len(done) > 3 and not self.full:
            done[2:] = [f"and {len(done) - 2:,} more"]
        return self.entry(label, "\n- ".join([phrases.sentence(reason), *done]))

    def notes(self, notes: Sequence[str]) -> list[Lines]:
        return [self.entry("note", note, "dim") for note in notes]

    def sparklines(self, network: Network) -> Lines:
        """Each quantity from the first stage to the output, with a pointer to the leading fault."""
        rows, with_prediction = network.profile, not network.profile.predicted and self.width >= 60
        predictions = [
            network.predicted_text(quantity, -1) if with_prediction else "" for quantity in QUANTITIES
        ]
        extra = "  predicted" if any(predictions) else ""
        width = self.width - INDENT - 19 - len(extra)
        titles = f"{'first':>{INDENT + 8}} {'':{width}} {'output':>9}"
        lines = [Text(titles + extra, "dim")]
        for quantity, prediction in zip(QUANTITIES, predictions, strict=True):
            first, last = (network.text(quantity, at) for at in (network.ends[0], len(rows) - 1))
            lines.append(_curve(quantity.name, first, sparkline(network, quantity, width), last, prediction))
        if ends := network.trial_ends:
            after = network.trial_angles[ends, 1]
            bars = angle_bars(np.degrees(after), width)
            lines.insert(2, _curve("  after", degrees(after[0]), bars, degrees(after[-1])))
        if sizes := list(network.updates.values()):
            with np.errstate(divide="ignore"):
                bars = decade_bars(np.log10(sizes), width)
            lines.append(_curve("update", share(sizes[0]), bars, share(sizes[-1])))
        if network.first_fault is not None:
            at = INDENT + 9 + column(network, network.first_fault, width)
            name = shortened(in_sentence(rows[network.first_fault].name), max(at - 1, self.width - at - 2))
            fits = at + 2 + len(name) <= self.width
            pointer = " " * at + f"^ {name}" if fits else f"{name} ^".rjust(at + 1)
            lines.append(Text(pointer, COLOURS[network.located_faults[0].severity]))
        return lines

    def losses(self, trials: Sequence[tuple[str, Trial]]) -> Lines:
        """A line for each named trial. All share one axis of steps, so a shorter trial has fewer bars."""
        wide = self.width >= 60
        labels = [shortened(phrases.trial_label(trial), 24 if wide else 11) for _, trial in trials]
        guess = "   constant" if wide and any(trial.constant_losses for _, trial in trials) else ""
        margin, steps = (INDENT if wide else 0) + max(map(len, labels)), max(len(t.losses) for _, t in trials)
        width = self.width - margin - 20 - len(guess)
        title = f"loss in {plural(steps, 'step')}" if width >= 16 else "loss"
        lines = [Text(f"{'first':>{margin + 9}} {title:{width}.{width}} {'last':>9}{guess}", "dim")]
        for (name, trial), label in zip(trials, labels, strict=True):
            bars = loss_bars(trial, max(round(width * len(trial.losses) / steps), 1)).ljust(width)
            lead = f"{name:{INDENT}}{label}" if wide else label
            first, last = number(trial.losses[0]), number(phrases.final(trial.losses))
            constant = number(phrases.final(trial.constant_losses)) if guess and trial.constant_losses else ""
            lines.append(_curve(lead.ljust(margin + 1), first, bars, last, constant))
        return lines

    def rows(self, network: Network, room: float) -> Lines:
        """Every row if there is room, and otherwise stages at even steps."""
        count, positions = len(network.profile), list(range(len(network.profile)))
        if count > room:
            steps = np.linspace(len(network.ends) - 1, 0, max(int(room), 2)).round().astype(int)
            positions = sorted({network.ends[step] for step in steps})
        width = self.width - 30
        title = "row" if len(positions) == count else f"row ({len(positions)} of {count:,})"
        lines = [Text(f"{title:{width}.{width}}" + "".join(f"{each.name:>10}" for each in QUANTITIES), "dim")]
        for i in positions:
            cells = "".join(f"{network.text(quantity, i):>10}" for quantity in QUANTITIES)
            lines.append(Text(f"{shortened(network.profile[i].name, width):{width}}{cells}"))
        return lines

    def side_by_side(self, compared: list[Network]) -> Lines:
        """A line for each network. A narrow terminal loses the columns on the right."""
        names = min(max(len(each.label) for each in compared), self.width // 3) + 2
        figures = min(max((self.width - names - INDENT - 12) // 10, 1), 3)
        width = max(self.width - names - INDENT - 10 * figures, 1)
        titles = [title.lower().split() for title, _, _ in compared[0].headline[:figures]]
        margins = " " * (names + INDENT + width), f"{'':{names + INDENT}}{'angle over depth':{width}.{width}}"
        lines = [
            Text(margin + "".join(f"{word:>10}" for word in row), "dim")
            for margin, row in zip(margins, zip(*titles, strict=True), strict=True)
        ]
        for each in compared:
            assert each.verdict
            lines.append(
                Text.assemble(
                    _verdict(each.verdict) + " " * (INDENT - len(each.verdict)),
                    (f"{shortened(each.label, names - 2):{names}}", "bold"),
                    (sparkline(each, ANGLE, width), "blue"),
                    *(f"{each.text(quantity, at):>10}" for _, quantity, at in each.headline[:figures]),
                )
            )
        return lines
