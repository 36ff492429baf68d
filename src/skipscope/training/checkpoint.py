"""The whole state of a run as one safetensors file, which is replaced in a single step."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter
from torch import Tensor, nn
from torch.optim import Optimizer

from skipscope.errors import ModelError
from skipscope.training.manifest import FORMAT, Manifest, stored_manifest
from skipscope.training.monitor import Separation
from skipscope.training.optimizers import Slots, load_slots, slots_fit
from skipscope.training.tensor_files import read_tensors, write_tensors

HISTORY_COLUMNS = {"epoch", "step", "seconds", "lr", "train_loss"}


@dataclass
class State:
    """What the loop carries besides tensors. With the seed, `step` fixes every random draw."""

    step: int = 0
    sums: dict[str, float] = field(default_factory=dict)
    """The losses, summed over the steps of the unfinished epoch."""
    seconds: float = 0.0
    history: list[dict[str, float]] = field(default_factory=list)
    angles: list[dict[str, Any]] = field(default_factory=list)
    scaler: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Checkpoint:
    weights: Mapping[str, Tensor]
    slots: Mapping[int, Slots]
    """The state of each optimiser, by its number."""
    state: State

    @classmethod
    def of(cls, model: nn.Module, optimizers: list[Optimizer], state: State) -> Self:
        slots = {number: optimizer.state_dict()["state"] for number, optimizer in enumerate(optimizers)}
        return cls(model.state_dict(), slots, state)

    def load_into(self, model: nn.Module, optimizers: list[Optimizer]) -> None:
        """Set the model and the optimisers, or raise ModelError and leave them as they were."""
        own, saved = _shapes(model.state_dict()), _shapes(self.weights)
        misfits = sorted(name for name in own | saved if own.get(name) != saved.get(name))
        misfits += [
            "the optimiser's state"
            for number, slots in self.slots.items()
            if not (0 <= number < len(optimizers) and slots_fit(optimizers[number], slots))
        ]
        if misfits:
            raise ModelError(
                f"Cannot resume: the checkpoint does not fit the model at {misfits[0]}. "
                "Name the model that the run trained, or train into another folder."
            )
        model.load_state_dict(self.weights)
        for number, slots in self.slots.items():
            load_slots(optimizers[number], slots)


def write_checkpoint(path: Path, checkpoint: Checkpoint, manifest: Manifest) -> None:
    tensors = {f"model/{name}": value for name, value in checkpoint.weights.items()}
    for number, parameters in checkpoint.slots.items():
        for index, slots in parameters.items():
            tensors |= {f"optimizer/{number}/{index}/{slot}": value for slot, value in slots.items()}
    metadata = {"state": json.dumps(asdict(checkpoint.state)), FORMAT: manifest.model_dump_json()}
    write_tensors(path, tensors, metadata, checksum=True)


def read_checkpoint(path: Path) -> tuple[Checkpoint, Manifest | None]:
    """The checkpoint and its run's manifest. One of release 0.1.0 has neither manifest nor checksum."""
    tensors, metadata = read_tensors(path)
    weights = {}
    slots: dict[int, Slots] = {}
    try:
        state = _parse_state(metadata["state"])
        for key, tensor in tensors.items():
            if key.startswith("model/"):
                weights[key.removeprefix("model/")] = tensor
            else:
                _, number, index, slot = key.split("/")
                slots.setdefault(int(number), {}).setdefault(int(index), {})[slot] = tensor
    except (KeyError, TypeError, ValueError) as error:
        raise ModelError(f"{path} is damaged, or is not a checkpoint.") from error
    return Checkpoint(weights, slots, state), stored_manifest(metadata, path)


def _parse_state(text: str) -> State:
    state = State(**json.loads(text))
    TypeAdapter(State).validate_python(asdict(state))
    TypeAdapter(list[Separation]).validate_python(state.angles)
    if not all(row.keys() >= HISTORY_COLUMNS for row in state.history):
        raise ValueError("an epoch lacks a column")
    return state


def _shapes(weights: Mapping[str, Any]) -> dict[str, Any]:
    return {name: getattr(value, "shape", None) for name, value in weights.items()}
