"""How the findings on the pairs, the stock models and the survey differ from those in findings.json.

It lists the changes in the development parts, and only counts those in the held-out parts. After an
interruption it goes on where it stopped, unless the code has changed.
"""

import argparse
import json
import logging
import sys
import warnings
from functools import partial
from itertools import groupby, product
from pathlib import Path

import torch

import skipscope
from benchmarks import PARTS, pairs, stock
from benchmarks.cache import remembered
from benchmarks.pairs.__main__ import describe, diagnose, watch
from benchmarks.stock.__main__ import built
from benchmarks.survey.__main__ import diagnosed
from benchmarks.survey.outcomes import outcome, share
from benchmarks.survey.population import population
from skipscope._utils.files import write_text

STORED = Path(__file__).with_name("findings.json")


def of_pair(judge, case, fixed):
    """None for `diagnose` where the case has a loop of its own."""
    setup = case(fixed)
    return None if setup.step and judge is diagnose else describe(*judge(setup))


def of_stock_model(case):
    diagnosis = skipscope.diagnose(*built(case), predict=False)
    return describe(diagnosis.verdict, diagnosis.findings)


def of_recipe(recipe):
    """None for a run that the survey does not score."""
    if (result := outcome(share(recipe))) == "between":
        return None
    torch.set_flush_denormal(True)  # as in the survey, but the pairs run without it
    try:
        tried, untried = (describe(each.verdict, each.findings) for each in diagnosed(recipe))
    finally:
        torch.set_flush_denormal(False)
    return f"{result}: {tried}, and without the optimiser {untried}"


def runs():
    """Each run's key, which starts with its benchmark, part and file, and the function that makes the run."""
    for part in PARTS:
        for name, case in pairs.cases(part).items():
            for judge, form in product((diagnose, watch), ("broken", "fixed")):
                key = f"pairs {part} {case.codes[0]} {name} {judge.__name__} {form}"
                yield key, partial(of_pair, judge, case, form == "fixed")
        for name, case in stock.cases(part).items():
            yield f"stock {part} {case.field} {name}", partial(of_stock_model, case)
    for recipe in sorted(population("tuning"), key=lambda recipe: recipe.family):
        yield f"survey development {recipe.family} {recipe.index}", partial(of_recipe, recipe)


def attempt(key, run):
    """An exception takes the place of the findings. A run whose library is missing is left out."""
    try:
        return remembered(key, run)
    except ModuleNotFoundError as error:
        return print(f"Skipped {key}: {error}", file=sys.stderr)
    except Exception as error:
        return describe(error, ())


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.changes", description=__doc__)
    parser.add_argument(
        "words", nargs="*", help="run what has all these in its key, as in: pairs development stuck watch"
    )
    parser.add_argument("--store", action="store_true", help="store the new findings")
    options, stored = parser.parse_args(), json.loads(STORED.read_bytes())
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.getLogger("skipscope.watch").disabled = True
    every = dict(runs())
    if not (chosen := [key for key in every if set(options.words) <= set(key.split())]):
        parser.error(f"no key of {STORED.name} has all these words")
    for (benchmark, part, file), keys in groupby(chosen, lambda key: key.split()[:3]):
        found = {key: result for key in keys if (result := attempt(key, every[key]))}
        changed = [key for key in found if found[key] != stored.get(key)]
        print(f"{benchmark} {part} {file}: {len(changed)} of {len(found)} changed", flush=True)
        for key in changed if part == "development" else ():
            print(f"  {key.split(maxsplit=3)[3]}: {stored.get(key)} became {found[key]}")
        if options.store:
            stored = {key: value for key, value in (stored | found).items() if key in every}
            write_text(STORED, json.dumps(stored, indent=0, sort_keys=True) + "\n")


if __name__ == "__main__":
    main()
