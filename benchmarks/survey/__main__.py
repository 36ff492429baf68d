"""How often the verdict foretells a whole run, and how often a repair cures one that fails.

A verdict is right if it is "healthy" and the run trains, or a warning and the run fails. An unclear one is
never right. Runs that end between the two are counted but not scored.
"""

import argparse
import sys
import warnings
from collections import Counter
from dataclasses import replace

import skipscope
from benchmarks.cache import remembered
from benchmarks.output import fraction, print_table
from benchmarks.repair import PEERS
from benchmarks.survey.outcomes import outcome, share, train, use_one_thread
from benchmarks.survey.population import HALVES, population


def is_right(verdict, result):
    return verdict is not None and (verdict == "healthy") == (result == "trains")


def diagnosed(recipe):
    """With the optimiser, and without it."""
    model = recipe.model()
    arguments = recipe.arguments(model)
    return (
        skipscope.diagnose(model, **arguments, predict=False),
        skipscope.diagnose(model, arguments["inputs"], loss=arguments["loss"], predict=False),
    )


def verdicts(half):
    outcomes = {str(recipe): outcome(share(recipe)) for recipe in population(half)}
    right, counts, steps = {}, Counter(), []
    for recipe in population(half):
        result, (tried, untried) = outcomes[str(recipe)], diagnosed(recipe)
        counts[tried.verdict, result] += 1
        steps.append(sum(len(each.losses) for each in (tried.trial, *tried.remedy_trials) if each))
        if result == "between":
            continue
        marks = [is_right(each.verdict, result) for each in (tried, untried)]
        rate = "Customary rates" if recipe.has_customary_rate else "Other rates"
        for group in ("All", rate):
            right.setdefault(group, []).append(marks)
        if not marks[0]:
            codes = [finding.code for finding in tried.findings]
            print(
                f"Wrong: {recipe}: {tried.verdict} {codes}, {share(recipe):.0%}", file=sys.stderr, flush=True
            )
    print_table(
        ["Right verdicts", "With the optimiser", "Without it"],
        [
            [group, *(fraction(sum(column), len(column)) for column in zip(*marks, strict=True))]
            for group, marks in sorted(right.items())
        ],
    )
    results = ("trains", "between", "fails")
    print_table(
        ["Verdict with the optimiser", *map(str.capitalize, results)],
        [
            [verdict or "unclear", *(str(counts[verdict, each]) for each in results)]
            for verdict in ("healthy", None, "at_risk", "failing")
        ],
    )
    print(f"A diagnosis takes {sum(steps) / len(steps):.0f} steps on average, and {max(steps)} at most.")


def without_weights(half):
    """How often the verdict from theory alone agrees with the measured one, both without the optimiser."""
    counts, right = Counter(), 0
    for recipe in population(half):
        if (result := outcome(share(recipe))) != "between":
            inputs = recipe.task.batches[0][0]
            predicted = skipscope.diagnose(recipe.model, inputs).verdict
            counts[skipscope.diagnose(recipe.model(), inputs, predict=False).verdict, predicted] += 1
            right += is_right(predicted, result)
    total = counts.total()
    same = sum(count for (measured, predicted), count in counts.items() if measured == predicted)
    print(
        f"Without weights, the verdict equals the measured one for {fraction(same, total)}, and is right "
        f"about the run for {fraction(right, total)}."
    )


def repaired(recipe):
    """The losses with the new weights at the old rate, and at the rate that the repair advises."""
    model = recipe.model()
    arguments = recipe.arguments(model)
    result = skipscope.repair(model, **arguments)
    weights = {name: each.clone() for name, each in model.state_dict().items()}
    losses = train(recipe, model) if result.applied else None
    if result.lr is None:
        return losses, losses
    model.load_state_dict(weights)
    return losses, train(replace(recipe, lr=result.lr[0]), model)


def initialised(recipe, initialise):
    """None where the peer raises."""
    model = recipe.model()
    try:
        initialise(model, recipe.task.batches[0][0], recipe.index)
    except Exception as error:
        print(f"{initialise.__name__} raised on {recipe}: {error!r}", file=sys.stderr)
        return None
    return train(recipe, model)


def cures(half, own, peers):
    outcomes = {}
    for recipe in population(half):
        if outcome(share(recipe)) != "fails":
            continue
        runs = {}
        if own:
            old, advised = remembered(f"survey/{recipe}", lambda recipe=recipe: repaired(recipe))
            runs = {"Repair, at the old rate": old, "Repair, at the rate that it advises": advised}
        for name, peer in PEERS.items() if peers else ():
            runs[name] = remembered(
                f"survey/{name}/{recipe}", lambda recipe=recipe, peer=peer: initialised(recipe, peer)
            )
        for name, losses in runs.items():
            outcomes.setdefault(name, []).append(outcome(share(recipe, losses)))
        print(
            *(f"{share(recipe, losses):6.0%}" for losses in runs.values()),
            recipe,
            file=sys.stderr,
            flush=True,
        )

    def row(results):
        counts = Counter(results)
        return [
            fraction(len(results) - counts["fails"], len(results)),
            fraction(counts["trains"], len(results)),
        ]

    print_table(
        ["Method", "No longer fail", "Train"], [[name, *row(each)] for name, each in outcomes.items()]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.survey", description=__doc__)
    parser.add_argument("--half", choices=HALVES, default="unseen")
    parser.add_argument("--cure", action="store_true", help="repair the runs that fail, and train them again")
    methods = parser.add_mutually_exclusive_group()
    methods.add_argument("--no-peers", action="store_true", help="leave out He, LSUV and AnyInit")
    methods.add_argument("--only-peers", action="store_true", help="leave out the repair")
    parser.add_argument("--no-weights", action="store_true", help="judge the verdict from theory alone")
    options = parser.parse_args()
    use_one_thread()
    warnings.simplefilter("ignore")
    if options.cure:
        cures(options.half, not options.only_peers, not options.no_peers)
    else:
        (without_weights if options.no_weights else verdicts)(options.half)
