"""From a model and a batch to a verdict."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from skipscope._utils.global_state import synchronized
from skipscope._utils.progress import Progress, silent
from skipscope.capture import Batch, Loss
from skipscope.capture.one_process import in_one_process
from skipscope.codes import known_codes
from skipscope.diagnosis.collectors.measured_pass import measure
from skipscope.diagnosis.examine import examine
from skipscope.diagnosis.prediction import predicted_diagnosis, with_prediction
from skipscope.errors import InputError
from skipscope.results import Diagnosis
from skipscope.theory.prediction import MEMORY
from skipscope.trials.training_setup import TrainingSetup


@synchronized
def diagnose(
    model: nn.Module | Callable[[], nn.Module],
    inputs: Any,
    *,
    labels: Any = None,
    loss: Loss | None = None,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    scheduler: Any = None,
    steps: int | None = None,
    clip: float | None = None,
    batch_axis: int | None = None,
    ignore: Iterable[str] = (),
    predict: bool = True,
    memory: int = MEMORY,
    progress: Progress = silent,
) -> Diagnosis:
    """Tell whether a network will train, and where and why not.

    Each check runs if what it needs is given. The model, the inputs, the optimiser, the scheduler and the
    random state are left exactly as they were. The verdict is None if no fault was found, but the checks
    cannot tell that there is none.

    Args:
        model: Any module, in the mode in which it will be trained. Or a function that builds one, whose
            weights are then not allocated, and whose verdict is predicted by theory alone.
        inputs: A tensor, a tuple of positional arguments, a mapping of keyword arguments or a DataLoader.
            Best is the DataLoader of the training data, or else 32 to 64 real inputs.
        labels: The inputs' targets, unless a DataLoader gives them.
        loss: A function `loss(output, labels)`. Without it, the loss is the one that the model returns, or
            else cross-entropy or the squared error, as the labels imply.
        optimizer: As built for training, or a list of several. It is tried for at most 60 steps.
        scheduler: One that is stepped after each batch, or a list of several. It needs `steps`.
        steps: The length of the planned run. Without it, 1,000 steps are assumed.
        clip: The largest norm of the gradient, if training clips it.
        batch_axis: The axis of the first input that runs over the batch, where it is not found unaided.
        ignore: The codes of findings that are neither reported nor counted in the verdict.
        predict: Whether to add the theory's profile. A built model's verdict rests on measurement alone.
        memory: The theory's budget in bytes.
        progress: Called at each step of the trial, and as the theory works through the layers.
    """
    ignored = known_codes(ignore)
    if callable(model) and not isinstance(model, nn.Module):
        if not predict or any(each is not None for each in (loss, optimizer, scheduler, clip)):
            raise InputError(
                "A function that builds a model is judged by theory alone, which takes no loss, optimiser or "
                "predict=False. Call the function, and pass the model that it returns."
            )
        return predicted_diagnosis(model, Batch.of(inputs, labels, batch_axis), ignored, memory, progress)
    with in_one_process(model, optimizer):
        setup = TrainingSetup.of(
            model,
            inputs,
            labels=labels,
            loss=loss,
            batch_axis=batch_axis,
            optimizer=optimizer,
            scheduler=scheduler,
            steps=steps,
            clip=clip,
        )
        examined = examine(measure(setup), ignored=ignored, progress=progress)
    diagnosis, graph = examined.diagnosis(), examined.measured.graph
    if not predict:
        return diagnosis
    return with_prediction(diagnosis, graph, labels=setup.batch.labels, memory=memory, progress=progress)
