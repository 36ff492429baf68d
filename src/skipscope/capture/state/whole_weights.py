"""Makes a sharded or offloaded model a plain one for a while.

The weights are fetched once, at the start. After that no process waits for another, whichever checks its own
batch leads to.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from skipscope._utils import _torch
from skipscope._utils.global_state import fork_rng
from skipscope.capture.state.snapshot import Snapshot
from skipscope.errors import ModelError

_SHARDING_PACKAGES = ("torch.distributed.fsdp", "torch.distributed.tensor")


@contextmanager
def whole_weights(model: object, optimizers: object = None) -> Iterator[None]:
    """In the block, the model and its optimisers hold whole tensors. Every process must enter it."""
    if not isinstance(model, nn.Module) or not (is_sharded(model) or is_offloaded(model)):
        yield
        return
    listed = optimizers if isinstance(optimizers, list | tuple) else [optimizers]
    given = [each for each in listed if isinstance(each, Optimizer)]
    for module in model.modules():
        if _is_instance(module, "torch.distributed.fsdp", "FSDPModule"):
            module.reshard()  # type: ignore[operator]  # after a forward pass it may hold temporary weights
    with fork_rng(), Snapshot([*model.modules(), *given]):
        with torch.inference_mode(False), torch.no_grad():
            replaced = _load_offloaded(model) if is_offloaded(model) else _gather_shards(model)
            for optimizer in given:
                _replace_parameters(optimizer, replaced)
        yield


def require_plain(model: object, action: str) -> None:
    """Refuse a model whose weights cannot be written to in place."""
    if isinstance(model, nn.Module) and (is_sharded(model) or is_offloaded(model)):
        state, verb = ("offloaded", "offload") if is_offloaded(model) else ("sharded", "shard")
        raise ModelError(
            f"Cannot {action} a model whose weights are {state}, so nothing was changed. "
            f"{action.capitalize()} the plain model first, and {verb} it afterwards."
        )


def is_offloaded(model: nn.Module) -> bool:
    """Whether Accelerate keeps some of its weights elsewhere until their module runs."""
    return "accelerate" in sys.modules and any(
        _offloading_hooks(vars(module).get("_hf_hook")) for module in model.modules()
    )


def _is_instance(item: object, package: str, name: str) -> bool:
    """These packages are slow to import, and nothing is an instance of a class that was never imported."""
    return isinstance(item, getattr(sys.modules.get(package), name, ()))


def _is_shard(tensor: object) -> bool:
    return _is_instance(tensor, "torch.distributed.tensor", "DTensor")


def is_sharded(model: nn.Module) -> bool:
    if not any(package in sys.modules for package in _SHARDING_PACKAGES):
        return False
    modules = list(model.modules())
    if any(_is_instance(each, "torch.distributed.fsdp", "FullyShardedDataParallel") for each in modules):
        raise ModelError(
            "FullyShardedDataParallel flattens the weights, so their layers cannot be told apart. "
            "Pass the model before it is wrapped, or shard it with fully_shard."
        )
    return any(_is_instance(each, "torch.distributed.fsdp", "FSDPModule") for each in modules) or any(
        _is_shard(weight) for each in modules for weight in _torch.tensor_tables(each)[0].values()
    )


def _gathered(item: Any) -> Any:
    if not _is_shard(item) or item.is_meta:
        return item
    return item.detach().to(item.device_mesh.device_type).full_tensor().clone()


def _gather_shards(model: nn.Module) -> dict[Tensor, Tensor]:
    replaced: dict[Tensor, Tensor] = {}
    for module in model.modules():
        for table in _torch.tensor_tables(module):
            for name, shard in table.items():
                if _is_shard(shard):
                    if shard not in replaced:
                        replaced[shard] = _in_role_of(shard, _gathered(shard))
                    table[name] = replaced[shard]
        for hooks in _torch.forward_hooks(module):
            for key, hook in list(hooks.items()):
                if (getattr(hook, "__module__", None) or "").startswith(_SHARDING_PACKAGES):
                    del hooks[key]
    return replaced


def _offloading_hooks(hook: Any) -> list[Any]:
    if hasattr(hook, "hooks"):
        return [each for inner in hook.hooks for each in _offloading_hooks(inner)]
    return [hook] if getattr(hook, "offload", False) else []


def _load_offloaded(model: nn.Module) -> dict[Tensor, Tensor]:
    """All of the model goes to the CPU, since it was offloaded for being too large for its accelerator."""
    replaced: dict[Tensor, Tensor] = {}
    tied: dict[tuple[Any, ...], Tensor] = {}

    def load(module: nn.Module, stored: Any, prefix: str) -> None:
        for hook in _offloading_hooks(vars(module).get("_hf_hook")):
            stored, prefix = hook.weights_map, ""
        if "_old_forward" in vars(module):
            module.forward = vars(module)["_old_forward"]
        for table in _torch.tensor_tables(module):
            for name, tensor in table.items():
                if tensor is None or (tensor.is_meta and stored is None):
                    continue
                numbers = stored[prefix + name] if tensor.is_meta else tensor
                place = numbers.data_ptr(), numbers.shape, numbers.stride(), type(tensor)
                if place not in tied:
                    tied[place] = _in_role_of(tensor, numbers.detach().to("cpu", tensor.dtype))
                    replaced[numbers] = tied[place]  # keeps its address from being used again
                table[name] = replaced[tensor] = tied[place]
        for name, child in module.named_children():
            load(child, stored, f"{prefix}{name}.")

    load(model, None, "")
    return replaced


def _in_role_of(original: Tensor, numbers: Tensor) -> Tensor:
    return nn.Parameter(numbers, original.requires_grad) if isinstance(original, nn.Parameter) else numbers


def _replace_parameters(optimizer: Optimizer, replaced: dict[Tensor, Tensor]) -> None:
    for group in optimizer.param_groups:
        for old in group["params"]:
            if old in replaced and old in optimizer.state:
                optimizer.state[replaced[old]] = _torch.tree_map(_gathered, optimizer.state.pop(old))
        group["params"] = [replaced.get(each, each) for each in group["params"]]
