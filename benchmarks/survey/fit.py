"""Fit the weights of the trial's forecast and of uneven attention, and write them into the package.

The forecast is a logistic regression on the survey's tuning half, without the runs that end between failing
and training. It also sees the pairs that are tagged `fitted`, for their many kinds of loss.

The risk score's weights are set by hand. Fitted to the survey, they are no more often right there, and they
warn of many stock models, which are larger than the survey's networks.
"""

import json
import sys
import warnings

import numpy as np
from scipy.optimize import minimize
from torch.utils.data import DataLoader

from benchmarks.pairs import cases
from benchmarks.survey.outcomes import outcome, share, use_one_thread
from benchmarks.survey.population import population
from skipscope._utils.files import write_text
from skipscope.diagnosis.collectors.measured_pass import measure
from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.predicted_pass import predict_facts
from skipscope.diagnosis.collectors.predicted_response import variance_from_width
from skipscope.diagnosis.collectors.response import Response
from skipscope.diagnosis.collectors.scores import FILE, WEIGHTS
from skipscope.diagnosis.collectors.trial import FIRST_TRIAL, STAGE, run_trial
from skipscope.trials.training_setup import TrainingSetup

PRIOR_STD = 2.0
SEEN_IN_TRIAL = {"lr_too_high", "lr_too_low", "not_learning"}


def fitted(examples):
    """The likeliest weights under a normal prior. An example is its features, and whether it failed."""
    names = ["intercept", *examples[0][0]]
    inputs = np.array([[(features | {"intercept": 1})[name] for name in names] for features, _ in examples])
    signs = np.array([1 if failed else -1 for _, failed in examples])

    def cost(weights):
        return np.logaddexp(0, -signs * (inputs @ weights)).sum() + ((weights / PRIOR_STD) ** 2).sum() / 2

    weights = minimize(cost, np.zeros(len(names))).x
    print(f"{len(examples)} examples, {np.mean(signs * (inputs @ weights) > 0):.1%} right", file=sys.stderr)
    return dict(zip(names, weights.round(2).tolist(), strict=True))


def scored_recipes():
    outcomes = ((recipe, outcome(share(recipe))) for recipe in population("tuning"))
    return [(recipe, result == "fails") for recipe, result in outcomes if result != "between"]


def attention_weight():
    """The median excess of the measured variance over that due to width, for each unit of ln(nlc)."""
    ratios = []
    for recipe, _ in scored_recipes():
        if recipe.family == "transformer":
            setup = TrainingSetup.of(recipe.model(), recipe.task.loader())
            facts, *_ = predict_facts(recipe.model, setup.batch)
            measured, predicted = measure(setup).get(Response), facts.get(Response)
            if measured and predicted and (predicted.nlc or 0) > 1.5:
                excess = measured.log_grad_norm_std**2 - variance_from_width(facts[Network])
                ratios.append(excess / np.log(predicted.nlc))
    return {"log_nlc": round(float(np.nanmedian(ratios)), 2)}


def setups():
    for recipe, failed in scored_recipes():
        model = recipe.model()
        yield TrainingSetup.of(model, **recipe.arguments(model)), failed
    for case in (each for each in cases().values() if each.fitted):
        for fixed in (True, False) if SEEN_IN_TRIAL.intersection(case.codes) else (True,):
            if (pair := case(fixed)).step is None:
                loader = DataLoader(pair.batches, batch_size=None)
                yield (
                    TrainingSetup.of(
                        pair.model, loader, loss=pair.loss, optimizer=pair.optimizer, steps=pair.steps
                    ),
                    not fixed,
                )


def forecast_examples():
    """One for each length at which a trial may end."""
    for index, (setup, failed) in enumerate(setups()):
        print(f"Set-up {index}", end="\r", file=sys.stderr)
        facts = measure(setup)
        for steps in range(STAGE, FIRST_TRIAL + 1, STAGE):
            if features := run_trial(facts, steps, adaptive=False).features:
                yield features, failed


if __name__ == "__main__":
    use_one_thread()
    warnings.simplefilter("ignore")
    WEIGHTS["attention"] = attention_weight()
    WEIGHTS["forecast"] = fitted(list(forecast_examples()))
    write_text(FILE, json.dumps(WEIGHTS, indent=1) + "\n")
