"""How often a network starts out broken when its weights are initialised with other seeds."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import scipy
import torch
from torch import nn

from skipscope._utils.global_state import fork_rng
from skipscope._utils.progress import Progress, silent
from skipscope.capture import Loss
from skipscope.capture.one_process import in_one_process
from skipscope.diagnosis.collectors.measured_pass import measure
from skipscope.diagnosis.examine import examine
from skipscope.errors import InputError, ModelError, SkipscopeError
from skipscope.results import SeedRisk
from skipscope.trials.training_setup import TrainingSetup

MOST_SEEDS = 10_000


def seed_risk(
    factory: Callable[[], nn.Module],
    inputs: Any,
    *,
    seeds: int = 20,
    labels: Any = None,
    loss: Loss | None = None,
    batch_axis: int | None = None,
    progress: Progress = silent,
) -> SeedRisk:
    """Build a network under each of the seeds 0, 1, 2 and so on, and count the failing verdicts.

    `torch.manual_seed(i); factory()` builds the network of `verdicts[i]` again. The random state is left as
    it was.

    Args:
        factory: A function or class that builds the model, and takes no argument.
        inputs: As for `diagnose`, like `labels`, `loss` and `batch_axis`.
        seeds: How many networks to build.
        progress: Called after each one.
    """
    if isinstance(factory, nn.Module) or not callable(factory):
        raise ModelError(
            f"Expected a function that builds the model, got a {type(factory).__name__}. "
            "Pass one that initialises new weights at each call, such as lambda: Net(depth=20)."
        )
    if isinstance(seeds, bool) or not isinstance(seeds, int) or not 1 <= seeds <= MOST_SEEDS:
        raise InputError(
            f"The number of seeds must be a whole number from 1 to {MOST_SEEDS:,}, not {seeds!r}."
        )
    verdicts, causes = [], Counter[str]()
    for seed in range(seeds):
        progress("Trying seeds", seed, seeds)
        with in_one_process(model := _built(factory, seed)):
            setup = TrainingSetup.of(model, inputs, labels=labels, loss=loss, batch_axis=batch_axis)
            examined = examine(measure(setup))
        verdicts.append(examined.verdict)
        causes.update(each.code for each in examined.faults if each.severity == "failing")
        del model, setup, examined  # before the next is built
    progress("Trying seeds", seeds, seeds)
    failing = verdicts.count("failing")
    low, high = scipy.stats.binomtest(failing, seeds).proportion_ci(method="wilson")
    return SeedRisk(
        verdicts=tuple(verdicts),
        failing=failing / seeds,
        interval=(float(low), float(high)),
        causes=dict(causes.most_common()),
    )


def _built(factory: Callable[[], nn.Module], seed: int) -> nn.Module:
    with fork_rng(seed), torch.inference_mode(False):
        try:
            return factory()
        except SkipscopeError:
            raise
        except Exception as error:
            raise ModelError(
                f"The factory failed at seed {seed}: {type(error).__name__}: {error}. "
                "Check that it builds the model when called with no argument."
            ) from error
