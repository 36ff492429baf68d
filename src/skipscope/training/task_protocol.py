"""What the loop needs to know about a task, such as classification or detection."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn

from skipscope.errors import InputError, wrap_user_errors


class Task(Protocol):
    """Batches, losses and metrics. The loop knows nothing else about the data or the model's outputs."""

    def __len__(self) -> int:
        """The number of training examples."""

    def load(self, indices: Tensor, epoch: int) -> Any:
        """Fetch these training examples, on the CPU and perhaps in a worker process.

        Random choices must follow from the seed, the epoch and the index: see `seeding`.
        """

    def losses(self, model: nn.Module, batch: Any, device: torch.device) -> dict[str, Tensor]:
        """Means over a batch from `load`. The loop minimises "loss", and records them all."""

    def infer(self, model: nn.Module, shard: slice, device: torch.device) -> Any:
        """Run the model on one process's shard of the held-out examples. The result is on the CPU."""

    def score(self, shards: list[Any]) -> dict[str, float]:
        """Held-out metrics from every process's `infer`; none if nothing is held out."""


def load_batch(task: Task, indices: Tensor, epoch: int) -> Any:
    failure = "Cannot load a batch of training data"
    with wrap_user_errors(failure, "Check the data set.", raises=InputError, batch_size=len(indices)):
        return task.load(indices, epoch)
