"""`skipscope train`, and the flags that it shares with `skipscope detect train`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import skipscope
from skipscope.cli import options as opt
from skipscope.cli.console import is_main_process, note, progress_bar, say, say_json


@dataclass
class RunFlags:
    out: Annotated[Path, typer.Option(metavar="RUN", help="The run folder to write.")]
    epochs: Annotated[
        int | None, typer.Option(metavar="N", help="Passes over the data; 10 by default, 12 for a detector.")
    ] = None
    batch_size: Annotated[
        int | None, typer.Option(metavar="N", help="Examples a step, over all processes.")
    ] = None
    lr: Annotated[
        str | None, typer.Option(metavar="RATE", help="The peak learning rate, or auto to search for it.")
    ] = None
    seed: Annotated[int | None, typer.Option(metavar="N", help="Seeds the weights and the batches.")] = None
    device: Annotated[str | None, opt.DEVICE] = None
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="Settings in TOML.")] = None
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=VALUE", help="Any setting of the recipe: --set optimizer=sgd. Repeatable."
        ),
    ] = None
    option: opt.ModelOptions = None
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from RUN's checkpoint, or start if there is no run yet.")
    ] = False
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the run in RUN.")] = False

    def run(self, trainer: Callable[..., "skipscope.Run"], **flags: Any) -> "skipscope.Run":
        """Call `trainer` with the settings of `--set`, under those that have a flag and were given."""
        from skipscope.runs.recipe import make_recipe

        flags |= {"epochs": self.epochs, "batch_size": self.batch_size, "lr": self.lr, "seed": self.seed}
        flags["device"] = self.device
        settings = opt.parse_options(self.settings) | {k: v for k, v in flags.items() if v is not None}
        make_recipe(settings)  # so that a key such as `out` is refused as a setting
        with progress_bar() as progress:
            return trainer(
                out=self.out,
                options=opt.parse_options(self.option),
                config=self.config,
                resume=self.resume,
                overwrite=self.overwrite,
                progress=progress,
                notify=note,
                **settings,
            )

    def show(self, run: "skipscope.Run", lines: list[str], *, json: bool, **fields: Any) -> None:
        """Print the summary's lines, or else the last metrics and `fields` as JSON."""
        if not is_main_process():
            return
        if json:
            say_json({"run": self.out, **run.metrics, **fields, "notes": run.notes})
        else:
            say("\n".join([*lines, f"Report: {self.out / 'report.html'}"]))


@opt.with_flag_groups
def train(
    model: opt.Model,
    data: opt.Data,
    flags: RunFlags,
    preset: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="cifar-fast, mnist-fast, cifar-paper, imagenet-paper or finetune."),
    ] = None,
    weights: opt.Weights = None,
    label: opt.Label = None,
    labels_per_class: Annotated[
        int | None, typer.Option(metavar="K", help="Train on K examples a class.")
    ] = None,
    repair: Annotated[bool, typer.Option("--repair", help="Repair the initial weights first.")] = False,
    json: opt.Json = False,
) -> None:
    """Train or fine-tune a classifier.

    The run folder is then itself a MODEL.

    Try: skipscope train highway-20 --data digits --out runs/digits
    """
    trainer = partial(skipscope.train, model, data, weights=weights, preset=preset)
    run = flags.run(trainer, label=label, labels_per_class=labels_per_class, repair=repair or None)
    last = run.metrics
    lines = [f"Epoch {last['epoch']}: training loss {last['train_loss']:.3f}, top-1 {last['train_top1']:.2%}"]
    if "top1" in last:
        lines.append(f"Held out: loss {last['loss']:.3f}, top-1 {last['top1']:.2%}")
    flags.show(run, lines, json=json, verdict=run.manifest.verdict)
