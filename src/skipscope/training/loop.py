"""The training loop."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from skipscope._utils.global_state import fork_rng, reseed
from skipscope._utils.progress import Progress, silent
from skipscope.capture import preserved
from skipscope.errors import (
    DivergedError,
    InputError,
    ModelError,
    SkipscopeError,
    error_text,
    wrap_user_errors,
)
from skipscope.runs.checkpoint import Checkpoint, TrainingState, read_checkpoint
from skipscope.runs.recipe import Recipe
from skipscope.training.devices import on_device, training_mode
from skipscope.training.distributed import Processes
from skipscope.training.optimizers import build_optimizers, lr_factor
from skipscope.training.precision_and_layout import autocast
from skipscope.training.seeding import FORWARD, batch_indices, derive_seed
from skipscope.training.task_protocol import Task, load_batch

ONE_CPU = Processes(torch.device("cpu"))


def fit(
    model: nn.Module,
    task: Task,
    recipe: Recipe,
    *,
    processes: Processes = ONE_CPU,
    resume_from: Path | None = None,
    on_step: Callable[[TrainingState, int], None] = lambda state, steps: None,
    on_checkpoint: Callable[[Checkpoint], None] = lambda checkpoint: None,
    progress: Progress = silent,
) -> TrainingState:
    """Train `model` in place, from the checkpoint `resume_from` if that is given.

    The main process calls `on_step` before the first step and after each, with the steps in all, and
    `on_checkpoint` at the start and whenever the run is due to be saved.
    """
    with on_device(model, processes.device, recipe.layout), fork_rng(), torch.enable_grad():
        loop = _Loop(training_mode(model, recipe), task, recipe, processes, resume_from)
        try:
            loop.run(on_step, on_checkpoint, progress)
        finally:
            model.zero_grad()
    return loop.state


class _Loop:
    def __init__(
        self, model: nn.Module, task: Task, recipe: Recipe, processes: Processes, resume_from: Path | None
    ) -> None:
        self.model, self.task, self.recipe, self.processes = model, task, recipe, processes
        self.batches = BatchSchedule(task, recipe, processes)
        self.optimizers = build_optimizers(model, recipe)
        self.scaler = torch.amp.GradScaler(processes.device.type, enabled=recipe.precision == "float16")
        self.state, self.resumed = TrainingState(), resume_from is not None
        if resume_from:
            self.restore(read_checkpoint(resume_from)[0])
        self.loss_module = processes.parallel(_LossModule(model, task, recipe, processes.device))
        model.zero_grad()

    def restore(self, checkpoint: Checkpoint) -> None:
        state = self.state = checkpoint.state
        epochs, steps = divmod(state.step, self.batches.per_epoch)
        if (epochs, steps > 0) != (len(state.history), bool(state.sums)) or state.step > len(self.batches):
            raise ModelError(
                f"Cannot resume: the checkpoint's step {state.step:,} does not fit its epochs or the data. "
                "Restore the run's own files, or train into another folder."
            )
        checkpoint.load_into(self.model, self.optimizers)
        if state.scaler:  # only a run in float16 has one
            self.scaler.load_state_dict(state.scaler)

    def run(
        self,
        on_step: Callable[[TrainingState, int], None],
        on_checkpoint: Callable[[Checkpoint], None],
        progress: Progress,
    ) -> None:
        state, steps, per_epoch = self.state, len(self.batches), self.batches.per_epoch
        if not self.resumed:
            reseed(derive_seed(self.recipe.seed, FORWARD))
            if self.processes.is_main:
                on_step(state, steps)
        self.save(on_checkpoint)
        saved = last_tick = time.monotonic()
        for batch in self.batches.read(range(state.step, steps)):
            epoch = state.step // per_epoch + 1
            with self.model_errors(f"take training step {state.step + 1:,}"):
                losses = self.step(batch)
            state.step += 1
            state.sums = {name: state.sums.get(name, 0.0) + value for name, value in losses.items()}
            now = time.monotonic()
            state.seconds, last_tick = state.seconds + now - last_tick, now
            if state.step % per_epoch == 0:
                self.finish_epoch(epoch)
            if self.processes.is_main:
                on_step(state, steps)
            if state.step % per_epoch == 0 or now - saved >= self.recipe.checkpoint_seconds:
                self.save(on_checkpoint)
                saved = time.monotonic()
            progress(f"Epoch {epoch}/{self.recipe.epochs}, loss {losses['loss']:.3f}", state.step, steps)

    def step(self, batch: Any) -> dict[str, float]:
        """One update. Returns the losses' means over the batches of all processes."""
        reseed(derive_seed(self.recipe.seed, FORWARD, self.state.step, self.processes.rank))
        losses = self.loss_module(batch)
        self.scaler.scale(losses["loss"] * self.batches.weight).backward()
        weighted = torch.stack([value.detach().float() for value in losses.values()]) * self.batches.weight
        means = dict(zip(losses, self.processes.mean(weighted).tolist(), strict=True))
        if not math.isfinite(means["loss"]):
            raise self.diverged(f"The loss became {means['loss']} at step {self.state.step + 1:,}")

        if self.recipe.clip:
            for optimizer in self.optimizers:
                self.scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), self.recipe.clip)
        factor = lr_factor(self.recipe, self.state.step, len(self.batches))
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = factor * group["peak_lr"]
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()
        return means

    def finish_epoch(self, epoch: int) -> None:
        state, processes = self.state, self.processes
        row = {"epoch": epoch, "step": state.step, "seconds": state.seconds}
        row["lr"] = self.recipe.lr * lr_factor(self.recipe, state.step - 1, len(self.batches))
        row |= {f"train_{name}": total / self.batches.per_epoch for name, total in state.sums.items()}
        if epoch % self.recipe.validate_every == 0 or epoch == self.recipe.epochs:
            processes.broadcast(self.model.buffers())  # each process has its own running statistics
            with (
                processes.barrier(),
                self.model_errors(f"be validated after epoch {epoch}"),
                torch.no_grad(),
            ):
                examples = slice(processes.rank, None, processes.count)
                shard = self.task.infer(self.model.eval(), examples, processes.device)
            training_mode(self.model, self.recipe)
            row |= self.task.score(processes.gather(shard))
        state.history.append(row)
        state.sums = {}

    def save(self, on_checkpoint: Callable[[Checkpoint], None]) -> None:
        with self.model_errors(f"run after step {self.state.step:,}"):
            finite = not self.state.step or self.loss_is_finite()
        if not finite:
            raise self.diverged(f"The weights, or the loss they give, overflowed at step {self.state.step:,}")
        if self.processes.is_main:
            self.state.scaler = self.scaler.state_dict()
            on_checkpoint(Checkpoint.of(self.model, self.optimizers, self.state))

    def loss_is_finite(self) -> bool:
        """Whether the weights are worth keeping. Finite ones can still be so large that the loss is not."""
        with preserved(self.model), torch.no_grad():
            batch = load_batch(self.task, torch.arange(min(4, len(self.task))), 0)
            loss = self.task.losses(self.model, batch, self.processes.device)["loss"]
            tensors = (loss, *self.model.parameters())  # a sum is far cheaper, but may itself overflow
            return all(each.sum().isfinite() or each.isfinite().all() for each in tensors)

    def model_errors(self, task: str) -> AbstractContextManager[None]:
        return wrap_user_errors(f"The model cannot {task}", batch_size=self.batches.local_size)

    def diverged(self, what: str) -> DivergedError:
        message = f"{what} of {len(self.batches):,}, so training has stopped."
        if self.state.step == 0:
            message += " No update had been made yet: look at the data, and run `skipscope diagnose`."
        else:
            others = " or with clip = 1" if self.recipe.repair else ", with clip = 1, or with --repair"
            message += f" Start again with an lr below {self.recipe.lr:g}{others}."
        error = DivergedError(message)
        error.history = tuple(self.state.history)
        return error


class BatchSchedule(Dataset):
    """This process's shard of each step's batch."""

    def __init__(self, task: Task, recipe: Recipe, processes: Processes) -> None:
        self.task, self.recipe, self.shard = task, recipe, slice(processes.rank, None, processes.count)
        self.size = min(recipe.batch_size, len(task))
        self.local_size = len(range(self.size)[self.shard])
        self.per_epoch = len(task) // self.size
        self.weight = self.local_size * processes.count / self.size

    def __len__(self) -> int:
        return self.per_epoch * self.recipe.epochs

    def __getitem__(self, step: int) -> Any:
        indices = batch_indices(len(self.task), self.size, self.recipe.seed, step)[self.shard]
        try:
            return load_batch(self.task, indices, step // self.per_epoch)
        except SkipscopeError as error:
            return error  # raised in a worker, it would come back wrapped in a traceback

    def read(self, steps: range) -> Iterator[Any]:
        workers = self.recipe.workers
        try:
            for batch in DataLoader(self, None, sampler=steps, num_workers=workers, collate_fn=_same):
                if isinstance(batch, SkipscopeError):
                    raise batch
                yield batch
        except RuntimeError as error:
            raise InputError(
                f"A worker that loads the data failed, perhaps for lack of memory: {error_text(error)}. "
                "Set workers = 0."
            ) from error


class _LossModule(nn.Module):
    """From a batch to its losses. DistributedDataParallel wraps this module, and not the user's."""

    def __init__(self, model: nn.Module, task: Task, recipe: Recipe, device: torch.device) -> None:
        super().__init__()
        self.model, self.task, self.precision, self.device = model, task, recipe.precision, device

    def forward(self, batch: Any) -> dict[str, Tensor]:
        with autocast(self.device, self.precision):
            return self.task.losses(self.model, batch, self.device)


def _same(batch: Any) -> Any:
    return batch
