"""The whole state of a run as one safetensors file, which is replaced in a single step."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import TypeAdapter
from torch import Tensor, nn
from torch.optim import Optimizer

from skipscope.errors import ModelError
from skipscope.results.records import Separation
from skipscope.runs.manifest import FORMAT, Manifest, stored_manifest
from skipscope.runs.tensor_files import read_tensors, write_tensors

STATE = "state"
"""The metadata key for the `TrainingState`."""
HISTORY_COLUMNS = {"epoch", "step", "seconds", "lr", "train_loss"}
STATE_KEYS = ({"step", "exp_avg", "exp_avg_sq"}, {"momentum_buffer"}, {"velocity"})
"""What AdamW, SGD and Muon keep for each parameter."""

OptimizerState = dict[int, dict[str, Tensor]]
"""An optimiser's state, by the parameter's index and then by name."""


@dataclass
class TrainingState:
    """What the loop carries besides tensors. With the seed, `step` fixes every random number."""

    step: int = 0
    sums: dict[str, float] = field(default_factory=dict)
    """The losses, summed over the steps of the unfinished epoch."""
    seconds: float = 0.0
    history: list[dict[str, float]] = field(default_factory=list)
    angles: list[Separation] = field(default_factory=list)
    scaler: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Checkpoint:
    weights: Mapping[str, Tensor]
    slots: Mapping[int, OptimizerState]
    """The state of each optimiser, by its number."""
    state: TrainingState

    @classmethod
    def of(cls, model: nn.Module, optimizers: list[Optimizer], state: TrainingState) -> Self:
        slots = {number: optimizer.state_dict()["state"] for number, optimizer in enumerate(optimizers)}
        return cls(model.state_dict(), slots, state)

    def load_into(self, model: nn.Module, optimizers: list[Optimizer]) -> None:
        """Set the model and the optimisers, or raise ModelError and leave them as they were."""
        own, saved = _shapes(model.state_dict()), _shapes(self.weights)
        mismatches = sorted(name for name in own | saved if own.get(name) != saved.get(name))
        mismatches += [
            "the optimiser's state"
            for number, slots in self.slots.items()
            if not (0 <= number < len(optimizers) and _state_fits(optimizers[number], slots))
        ]
        if mismatches:
            raise ModelError(
                f"Cannot resume: the checkpoint does not fit the model at {mismatches[0]}. "
                "Name the model that the run trained, or train into another folder."
            )
        model.load_state_dict(self.weights)
        for number, slots in self.slots.items():
            _load_state(optimizers[number], slots)


def write_checkpoint(path: Path, checkpoint: Checkpoint, manifest: Manifest) -> None:
    tensors = {f"model/{name}": value for name, value in checkpoint.weights.items()}
    for number, parameters in checkpoint.slots.items():
        for index, slots in parameters.items():
            tensors |= {f"optimizer/{number}/{index}/{slot}": value for slot, value in slots.items()}
    metadata = {STATE: json.dumps(asdict(checkpoint.state)), FORMAT: manifest.model_dump_json()}
    write_tensors(path, tensors, metadata, checksum=True)


def read_checkpoint(path: Path) -> tuple[Checkpoint, Manifest | None]:
    """The checkpoint and its run's manifest. One of release 0.1.0 has neither manifest nor checksum."""
    tensors, metadata = read_tensors(path)
    weights = {}
    slots: dict[int, OptimizerState] = {}
    try:
        state = _parse_state(metadata[STATE])
        for key, tensor in tensors.items():
            if key.startswith("model/"):
                weights[key.removeprefix("model/")] = tensor
            else:
                _, number, index, slot = key.split("/")
                slots.setdefault(int(number), {}).setdefault(int(index), {})[slot] = tensor
    except (KeyError, TypeError, ValueError) as error:
        raise ModelError(f"{path} is damaged, or is not a checkpoint.") from error
    return Checkpoint(weights, slots, state), stored_manifest(metadata, path)


def _parse_state(text: str) -> TrainingState:
    state = TrainingState(**json.loads(text))
    # All of it is validated, but the history is kept as it was read, so that its epochs stay integers.
    state.angles = TypeAdapter(TrainingState).validate_python(asdict(state)).angles
    if not all(row.keys() >= HISTORY_COLUMNS for row in state.history):
        raise ValueError("an epoch lacks a column")
    return state


def _shapes(weights: Mapping[str, Any]) -> dict[str, Any]:
    return {name: getattr(value, "shape", None) for name, value in weights.items()}


def _state_fits(optimizer: Optimizer, saved: OptimizerState) -> bool:
    """PyTorch loads any state unchecked, and a fused step would then run past the end of a short tensor."""
    sizes = dict(enumerate(p.numel() for group in optimizer.param_groups for p in group["params"]))
    return all(
        index in sizes
        and set(slots) in STATE_KEYS
        and all(value.numel() == (1 if name == "step" else sizes[index]) for name, value in slots.items())
        for index, slots in saved.items()
    )


def _load_state(optimizer: Optimizer, saved: OptimizerState) -> None:
    optimizer.load_state_dict(optimizer.state_dict() | {"state": saved})
    # Fused optimisers walk a parameter and its moments through raw memory, so their layouts must agree.
    for parameter, slots in optimizer.state.items():
        for name, value in slots.items():
            if value.shape == parameter.shape:
                slots[name] = torch.empty_like(parameter).copy_(value)
