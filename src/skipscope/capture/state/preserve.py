"""Leaves a model, and the random state, as they were found."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from skipscope._utils.global_state import fork_rng, paused_gc
from skipscope.capture.index_checks import checked_indices
from skipscope.capture.one_process import without_collectives
from skipscope.capture.state.backup import Backup
from skipscope.capture.state.snapshot import GENERATORS, Snapshot
from skipscope.capture.state.variables import UserCode, Variable
from skipscope.capture.state.whole_weights import whole_weights
from skipscope.errors import ModelError


@contextmanager
def preserved(
    model: nn.Module, *others: Any, changing: Iterable[Tensor] = (), updated: Iterable[Tensor] = ()
) -> Iterator[None]:
    """Undo whatever the block does to the model, to `others` and to the random state, also if it raises.

    Only the new numbers of the tensors that are `changing` are kept. Those that are about to be `updated` are
    copied at the start, which is faster than watching for writes. Other threads' calls wait.
    """
    with (
        fork_rng(),
        whole_weights(model),
        SavedState(model, *others, changing=changing, updated=updated).restored(),
    ):
        yield


class SavedState:
    """`preserved`, for several blocks. Between them, nothing else may change the model."""

    def __init__(
        self, model: nn.Module, *others: Any, changing: Iterable[Tensor] = (), updated: Iterable[Tensor] = ()
    ) -> None:
        _require_weights(model)
        with paused_gc():
            modules = list(model.modules())
            self._snapshot = Snapshot([*modules, *others])
            variables = UserCode().variables_of(self._snapshot.seen.values())
            self._snapshot.add(filter(_steers_each_pass, variables))
            self._backup = Backup(self._snapshot.tensors, changing, updated)
            # The passes before a trial have already shown whether the model sets itself up.
            self._variables = Snapshot(() if updated else variables, self._snapshot.seen)
        self._model, self._parallel = model, [each for each in self._snapshot.modules if _local_forward(each)]
        norms = (each for each in modules if getattr(each, "track_running_stats", False))
        self._statistics = {id(buffer) for each in norms for buffer in each.buffers()}
        self._has_eval_rnn = any(isinstance(each, nn.RNNBase) and not each.training for each in modules)

    @contextmanager
    def restored(self) -> Iterator[None]:
        backend = _without_cudnn() if self._has_eval_rnn else nullcontext()
        try:
            with (
                fork_rng(),
                self._snapshot,
                self._backup.guarding(),
                checked_indices(self._model),
                without_collectives(),
                _no_cast_cache(),
                backend,
            ):
                for module in self._parallel:
                    vars(module)["forward"] = _local_forward(module)
                yield
        finally:
            # A model that has changed itself may have noted that outside, and would not do it again.
            if self._snapshot.has_changed or self._backup.changed - self._statistics:
                self._variables.restore()


def _steers_each_pass(variable: Variable) -> bool:
    """As a generator does, or a count of steps that anneals something. A flag may guard a one-off."""
    value = variable.read()
    is_number = type(value) in (int, float) and variable.is_assigned and not variable.is_tally
    return is_number or issubclass(type(value), (*GENERATORS, Iterator))


def _local_forward(module: nn.Module) -> Callable[..., Any] | None:
    """For a module that works with other devices or processes, what it computes without them."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return module.module.__call__
    is_synchronized = (
        isinstance(module, nn.SyncBatchNorm) and type(module).forward is nn.SyncBatchNorm.forward
    )
    return MethodType(nn.BatchNorm1d.forward, module) if is_synchronized else None


def _require_weights(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise ModelError(f"Expected a torch.nn.Module, got {type(model).__name__}. Build the model first.")
    parameters = list(model.parameters())
    if any(nn.parameter.is_lazy(tensor) for tensor in (*parameters, *model.buffers())):
        raise ModelError(
            "The model has lazy modules whose weights do not exist yet. "
            "Call it once on a batch, as in model(inputs), then try again."
        )
    if any(tensor.is_meta for tensor in parameters):
        raise ModelError(
            "The model's weights are on the meta device, and hold no numbers. "
            "Build it on a real device, or pass its factory to skipscope.predict."
        )


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """cuDNN refuses the backward pass of a recurrent layer in eval mode."""
    enabled = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled


@contextmanager
def _no_cast_cache() -> Iterator[None]:
    """Autocast would hand the weights cast here, perhaps without gradients, to the user's next pass."""
    enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(enabled)
