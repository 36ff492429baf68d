"""How often the cause of a broken set-up is named, and how often its fixed form raises a false alarm."""

import argparse
import logging
import sys
import warnings
from collections import Counter
from unittest import mock

import torch
from torch.utils.data import DataLoader

import skipscope
from benchmarks import PARTS
from benchmarks.output import fraction
from benchmarks.pairs import cases
from benchmarks.pairs.registry import Setup, trains

LEADING = 2  # a cause further down the list than this is easily overlooked


def verify(chosen, say):
    """Trains both forms of each case, and returns the number of pairs that do not behave as they claim."""
    wrong = 0
    for name, case in chosen.items():
        broken, fixed = trains(case(False)), trains(case(True))
        if broken:
            say(f"Wrong: {name}: the broken form learns")
        if not fixed:
            say(f"Wrong: {name}: the fixed form fails")
        wrong += broken or not fixed
    print(f"The broken form fails and the fixed one learns in {fraction(len(chosen) - wrong, len(chosen))}.")
    return wrong


def diagnose(setup):
    """The verdict and the findings. An exception takes the verdict's place."""
    loader = DataLoader(setup.batches, batch_size=None)
    try:
        diagnosis = skipscope.diagnose(
            setup.model, loader, loss=setup.loss, optimizer=setup.optimizer, steps=setup.steps, predict=False
        )
    except Exception as error:
        return error, ()
    return diagnosis.verdict, diagnosis.findings


def watch(setup):
    """The same, from the training alone."""
    with skipscope.watch() as run:
        trains(setup)
    return run.verdict, run.findings


def describe(verdict, findings):
    if isinstance(verdict, Exception):
        return f"raised {type(verdict).__name__}: {verdict}"
    return f"{verdict} [{', '.join(f'{finding.code} ({finding.severity})' for finding in findings)}]"


def score(chosen, say, judge):
    named = alarms = notes = errors = warned = 0
    told = []
    logging.getLogger("skipscope.watch").filters = [told.append]  # which also silences it
    for name, case in chosen.items():
        verdict, findings = judge(case(False))
        errors += isinstance(verdict, Exception)
        if verdict != "healthy" and any(finding.code in case.codes for finding in findings[:LEADING]):
            named += 1
        else:
            say(f"Miss: {name}: wanted {' or '.join(case.codes)}, got {describe(verdict, findings)}")
        told.clear()
        verdict, findings = judge(case(True))
        warned += any(each.levelno >= logging.WARNING for each in told)
        errors += isinstance(verdict, Exception)
        if (
            verdict is None
            or isinstance(verdict, Exception)
            or any(finding.severity != "note" for finding in findings)
        ):
            alarms += 1
            say(f"False alarm: {name}: {describe(verdict, findings)}")
        elif findings:
            notes += 1
            say(f"Note: {name}: {describe(verdict, findings)}")
    print(
        f"`{judge.__name__}` names the cause in {fraction(named, len(chosen))}, and raises a false alarm in "
        f"{fraction(alarms, len(chosen))}."
    )
    if judge is watch:
        print(f"With the warnings that it later withdraws, that is {fraction(warned, len(chosen))}.")
    say(f"Fixed forms with only notes: {notes}. Exceptions, counted as misses and false alarms: {errors}.")


def list_lines(chosen, judge):
    """Each case is judged as its function ends, as it would be at the end of a script."""
    build = Setup.__init__

    def judge_at_once(setup, *args, **kwargs):
        build(setup, *args, **kwargs)
        for each in judge(setup)[1]:
            print(f"{name:44}{each.code:22}{each.location and each.location.text}", flush=True)

    with mock.patch.object(Setup, "__init__", judge_at_once):
        for name in chosen:
            chosen[name](False)


def score_peer(chosen, say):
    from benchmarks.pairs import peer  # torchtest2 is needed only here

    counts = {"failures": Counter(), "failures and warnings": Counter()}
    for name, case in chosen.items():
        broken, fixed = peer.complaints(case(False)), peer.complaints(case(True))
        for count, of_broken, of_fixed in zip(counts.values(), broken, fixed, strict=True):
            count["told apart"] += bool(of_broken and not of_fixed)
            count["named"] += peer.names_cause(of_broken, case.codes)
            count["alarms"] += bool(of_fixed)
        if fixed[1] or not peer.names_cause(broken[1], case.codes):
            say(f"{name}: wanted {' or '.join(case.codes)}, got {broken[1]}, and {fixed[1]} when fixed")
    for level, count in counts.items():
        print(
            f"By its {level}, torchtest2 names the cause in {fraction(count['named'], len(chosen))}, and "
            f"raises a false alarm in {fraction(count['alarms'], len(chosen))}."
        )
        say(f"Pairs told apart: {count['told apart']}")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pairs", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="run only these cases, or those of these codes"
    )
    parser.add_argument("--part", choices=PARTS, default="development")
    parser.add_argument("--quiet", action="store_true", help="print only the totals")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--verify", action="store_true", help="check that broken forms fail and fixed ones learn"
    )
    mode.add_argument("--peer", action="store_true", help="score torchtest2 in place of skipscope")
    mode.add_argument("--watch", action="store_true", help="train each form under skipscope.watch")
    parser.add_argument("--lines", action="store_true", help="list the line that each finding quotes")
    options = parser.parse_args()
    chosen, names = cases(options.part), set(options.names)
    if unknown := names.difference(chosen, (case.codes[0] for case in chosen.values())):
        parser.error(f"there is no case or code named {', '.join(sorted(unknown))}")
    chosen = {name: case for name, case in chosen.items() if not names or names & {name, case.codes[0]}}
    if not (options.verify or options.watch):  # neither tool is shown a case's own loop
        chosen = {name: case for name, case in chosen.items() if case(False).step is None}

    def say(line):
        if not options.quiet:
            print(f"  {line}", flush=True)

    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Using a target size")  # some broken forms broadcast on purpose
    if options.lines:
        return list_lines(chosen, watch if options.watch else diagnose)
    if options.verify:
        return int(verify(chosen, say) > 0)
    return (
        score_peer(chosen, say) if options.peer else score(chosen, say, watch if options.watch else diagnose)
    )


if __name__ == "__main__":
    sys.exit(main())
