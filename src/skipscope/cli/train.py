"""`skipscope train`."""

from typing import Annotated

import typer

from skipscope.cli import options as opt
from skipscope.cli.console import is_main_process, note, progress_bar, say, say_json

Preset = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="cifar-fast, mnist-fast, cifar-paper, imagenet-paper or finetune."),
]


def train(
    model: opt.Model,
    data: opt.Data,
    out: opt.Out,
    epochs: Annotated[
        int | None, typer.Option(metavar="N", help="Passes over the data; 10 by default.")
    ] = None,
    batch_size: Annotated[
        int | None, typer.Option(metavar="N", help="Examples a step, over all processes.")
    ] = None,
    lr: opt.LearningRate = None,
    seed: opt.RunSeed = None,
    preset: Preset = None,
    config: opt.Config = None,
    settings: opt.Settings = None,
    weights: opt.Weights = None,
    option: opt.ModelOptions = None,
    label: opt.Label = None,
    labels_per_class: Annotated[
        int | None, typer.Option(metavar="K", help="Train on K examples a class.")
    ] = None,
    repair: Annotated[bool, typer.Option("--repair", help="Repair the initial weights first.")] = False,
    resume: opt.Resume = False,
    overwrite: opt.Overwrite = False,
    json: opt.Json = False,
) -> None:
    """Train or fine-tune a classifier.

    The run folder is then itself a MODEL.

    Try: skipscope train highway-20 --data digits --out runs/digits
    """
    from skipscope.training import trainer

    chosen = opt.parse_settings(
        settings,
        epochs=epochs,
        batch_size=batch_size,
        lr=lr,
        seed=seed,
        label=label,
        labels_per_class=labels_per_class,
        repair=repair or None,
    )
    with progress_bar() as progress:
        run = trainer.train(
            model,
            data,
            out=out,
            weights=weights,
            options=opt.parse_options(option),
            preset=preset,
            config=config,
            resume=resume,
            overwrite=overwrite,
            progress=progress,
            notify=note,
            **chosen,
        )
    if not is_main_process():
        return
    last = run.metrics
    if json:
        say_json({"run": out, **last, "verdict": run.manifest.verdict, "notes": run.notes})
        return
    say(f"Epoch {last['epoch']}: training loss {last['train_loss']:.3f}, top-1 {last['train_top1']:.2%}")
    if "top1" in last:
        say(f"Held out: loss {last['loss']:.3f}, top-1 {last['top1']:.2%}")
    say(f"Report: {out / 'report.html'}")
