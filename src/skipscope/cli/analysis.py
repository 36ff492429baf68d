"""The flags that diagnose, compare, predict, repair and find-lr share."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from skipscope.cli import options as opt
from skipscope.cli.outputs import check_writable, output_check, print_and_save
from skipscope.errors import InputError
from skipscope.results.reports import SUFFIXES, Result

if TYPE_CHECKING:
    from skipscope.loading.model_and_batch import ModelAndBatch
    from skipscope.runs.recipe import Recipe


@dataclass
class LoadFlags:
    option: opt.ModelOptions = None
    training: Annotated[
        bool | None,
        typer.Option(
            "--train/--eval",
            help="The mode of BatchNorm and dropout. By default train, or eval for loaded weights that "
            "get no trial.",
            show_default=False,
        ),
    ] = None
    data: opt.OptionalData = None
    input_shape: opt.InputShape = None
    batch_size: opt.BatchSize = 32
    seed: opt.Seed = 0
    device: opt.Device = "auto"

    def __post_init__(self) -> None:
        self.options, self.shape = opt.parse_options(self.option), opt.parse_shape(self.input_shape)

    def load(self, model: str, **keywords: Any) -> "ModelAndBatch":
        from skipscope._utils.global_state import reseed
        from skipscope.loading.batch_for_model import load_with_batch

        reseed(self.seed)
        keywords.setdefault("data", self.data)
        return load_with_batch(
            model,
            options=self.options,
            batch_size=self.batch_size,
            input_shape=self.shape,
            seed=self.seed,
            training=self.training,
            device=self.device,
            **keywords,
        )


@dataclass
class TrialFlags:
    optimizer: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Try adamw, adam, sgd or muon for a few steps on --data. With only --lr or --steps, adamw.",
        ),
    ] = None
    lr: Annotated[
        float | None, typer.Option(metavar="RATE", help="The learning rate to try. By default that of train.")
    ] = None
    steps: opt.PlannedSteps = None

    def __post_init__(self) -> None:
        given = {"optimizer": self.optimizer, "lr": self.lr}
        self.settings = {name: value for name, value in given.items() if value is not None}
        self.wanted = bool(self.settings or self.steps)
        if self.wanted:
            from skipscope.runs.recipe import make_recipe

            make_recipe(self.settings)

    def prepare(self, pair: "ModelAndBatch") -> tuple["ModelAndBatch", dict[str, Any]]:
        """The pair with a note on the defaults that were taken, and the keywords for its trial."""
        if not self.wanted:
            return pair, {}
        recipe, keywords = trial_keywords(pair, self.settings, self.steps)
        default = "" if self.lr else ", the default of train"
        note = f"The trial uses {recipe.optimizer} at a constant rate of {recipe.lr:g}{default}."
        return replace(pair, notes=(note, *pair.notes)), keywords


def trial_keywords(
    pair: "ModelAndBatch", settings: dict[str, Any], steps: int | None
) -> tuple["Recipe", dict[str, Any]]:
    """The recipe that train would use with these settings, and the keywords for a trial of it."""
    from skipscope.models.shape_inference import is_detector
    from skipscope.runs.recipe import make_recipe
    from skipscope.training.optimizers import build_optimizers, require_trainable
    from skipscope.training.preparation import classifier_defaults

    model = pair.loaded.model
    require_trainable(model)
    if is_detector(model):
        from skipscope.detection.trainer import detector_recipe

        recipe = detector_recipe(settings)
    else:
        recipe = make_recipe(classifier_defaults(pair.loaded, make_recipe(settings), examples=0) | settings)
    return recipe, {"optimizer": build_optimizers(model, recipe), "steps": steps, "clip": recipe.clip}


def refuse_without_weights(flags: dict[str, object]) -> None:
    """Refuse the first of these flags that was given together with --no-weights."""
    if given := next((flag for flag, value in flags.items() if value not in (None, False)), None):
        raise InputError(f"{given} needs weights, and --no-weights does without them. Give one of the two.")


@dataclass
class ReportFlags:
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the full report as one offline page.")
    ] = None
    save: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            help="Write a .html, .json, .txt, .png, .svg or .pdf file. Repeatable.",
            callback=output_check(*SUFFIXES),
        ),
    ] = None
    json: opt.Json = False
    full: Annotated[
        bool, typer.Option("--full", help="Print every finding and note, however many lines it takes.")
    ] = False

    def __post_init__(self) -> None:
        check_writable(self.html)

    def show(self, result: Result) -> None:
        print_and_save(result, json=self.json, full=self.full, html=self.html, save=self.save)
