"""Checkpoints: read without running anything in them, and checked in full before a model changes."""

import copy
import hashlib
import pickle
import re
import sys
import warnings
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from skipscope._utils.global_state import fork_rng
from skipscope.errors import ModelError, first_few, wrap_user_errors
from skipscope.graph.trained import is_initial_variance
from skipscope.models.hub import quiet_transformers
from skipscope.models.legacy import read_legacy
from skipscope.models.repository import WeightsSource, weight_files

StateDict = dict[str, Tensor]

MAX_COMPRESSION = 4  # torch.save does not compress, and weights barely can be
SMALL_ARCHIVE_BYTES = 2**28  # up to this size, an archive may be compressed by any ratio
CONTAINERS = ("state_dict", "model_state_dict", "model", "model_state", "net", "weights")
WRAPPERS = ("module.", "_orig_mod.", "model.", "net.")


def read_weights(source: WeightsSource) -> StateDict:
    """The tensors of a safetensors file, a `torch.save` file, an index of shards, or "hf:REPO"."""
    return {name: value for path in weight_files(source) for name, value in _read_file(path).items()}


def _read_file(path: Path) -> StateDict:
    try:
        with path.open("rb") as file:
            start = file.read(9)
        if start.endswith(b"{") or path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        if start.startswith(b"PK"):
            _check_archive(path)
            with warnings.catch_warnings(action="ignore"):
                content = torch.load(path, map_location="cpu", weights_only=True)
        else:
            content = read_legacy(path)
    except Exception as error:  # a damaged pickle can raise anything
        refused = isinstance(error, pickle.UnpicklingError)
        if refused and (call := re.search(r"GLOBAL (\S+)", str(error))):
            raise ModelError(
                f"Refusing {path}: it asks to run {call[1]}, and only tensors are loaded. Nothing in it was "
                "run. If you trust it, save the model's state_dict() alone, or as safetensors."
            ) from error
        cause = "" if refused or not str(error) else f" ({str(error).splitlines()[0][:100]})"
        raise ModelError(
            f"{path} is damaged, or is no safetensors or PyTorch checkpoint{cause}. Fetch or save it again."
        ) from error

    while isinstance(content, Mapping):
        inner = [content[key] for key in CONTAINERS if isinstance(content.get(key), Mapping)]
        if not inner:
            if state := {str(name): value for name, value in content.items() if isinstance(value, Tensor)}:
                return state
            break
        content = inner[0]
    raise ModelError(
        f"{path} holds no named tensors. Save the weights with torch.save(model.state_dict(), …)."
    )


def require_fit(model: nn.Module, state: StateDict, source: object) -> StateDict:
    """The weights under the model's names, if they have the names and shapes of its tensors."""
    own = {
        name: value for name, value in model.state_dict(keep_vars=True).items() if isinstance(value, Tensor)
    }
    state = remap_keys(model, state)
    # Tied weights are stored once, and old checkpoints do not count BatchNorm's batches.
    given = {id(own[name]) for name in state if name in own}
    missing = [
        n for n, value in own.items() if id(value) not in given and not n.endswith("num_batches_tracked")
    ]
    unknown = [name for name in state if name not in own]
    misshapen = [
        f"{name} is {tuple(value.shape)} there and {tuple(own[name].shape)} in the model"
        for name, value in state.items()
        if name in own and not nn.parameter.is_lazy(own[name]) and value.shape != own[name].shape
    ]
    mismatches = [
        f"{label}: {first_few(names, 1)}"
        for label, names in (("Wrong shape", misshapen), ("Missing", missing), ("Not in the model", unknown))
        if names
    ]
    if mismatches:
        raise ModelError(
            f"The weights in {source} do not fit the model. {'. '.join(mismatches)}. "
            "Name the architecture, and options such as num_classes or width, that they were saved from."
        )
    return state


def assign(model: nn.Module, state: StateDict, source: object, *, has_checksum: bool = False) -> None:
    """Set every weight, or raise ModelError and leave the model as it was.

    NaN in a buffer is taken for damage, unless the file has a checksum or the model starts with it.
    """
    state = require_fit(model, state, source)
    buffers = (
        pair for pair in model.named_buffers(remove_duplicate=False) if not nn.parameter.is_lazy(pair[1])
    )
    check_values(
        model,
        state,
        source,
        {name for name, value in buffers if has_checksum or (name in state and value.isnan().any())},
    )
    model.load_state_dict(state, strict=False)


def check_values(
    model: nn.Module, state: StateDict, source: object, nan_buffers: Collection[str] = ()
) -> None:
    """Refuse tensors that have the model's names and shapes, but cannot be its weights."""
    own = model.state_dict(keep_vars=True)
    for name, value in state.items():
        usable = value.layout == torch.strided and not (
            value.is_meta or value.is_quantized or value.is_nested
        )
        if not usable or value.is_complex() != own[name].is_complex():
            raise ModelError(
                f"{name} in {source} is not a plain tensor of the model's kind. Save dense weights."
            )
        # A buffer may be a mask of −inf.
        values = value.to(own[name].dtype)
        invalid = ~values.isfinite() if isinstance(own[name], nn.Parameter) else values.isnan()
        if name not in nan_buffers and invalid.any():
            raise ModelError(
                f"{name} in {source} holds NaN or infinity: the file is damaged, or its run diverged. "
                "Use an earlier checkpoint."
            )


def published_checksum(url: str) -> str:
    """The name of a file that torchvision publishes ends in the start of its SHA-256."""
    return Path(url).stem.rpartition("-")[2]


def has_checksum_of(path: Path, url: str) -> bool:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().startswith(published_checksum(url))


def has_fresh_statistics(state: StateDict) -> bool:
    """Whether there are running statistics, and all are as initialised, as they are after a repair."""
    variances = [value for name, value in state.items() if name.endswith("running_var")]
    return bool(variances) and all(map(is_initial_variance, variances))


def remap_keys(model: nn.Module, state: StateDict) -> StateDict:
    """The checkpoint under the names that the model has for its tensors."""
    state = _unwrapped(model, state)
    transformers = sys.modules.get("transformers.modeling_utils")
    if transformers and isinstance(model, transformers.PreTrainedModel) and state.keys() - model.state_dict():
        return _converted(model, state)
    return state


def _converted(model: Any, state: StateDict) -> StateDict:
    """transformers saves some models under other names, or with other tensors, than they have in memory."""
    with quiet_transformers(), fork_rng(0), wrap_user_errors("transformers cannot read these weights"):
        reloaded, report = type(model).from_pretrained(
            None,
            config=copy.deepcopy(model.config),
            state_dict=dict(state),
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    converted = {
        name: value for name, value in reloaded.state_dict().items() if name not in report["missing_keys"]
    }
    # What does not fit is passed on, so that it is reported, or a head is resized for it.
    misshapen = {
        name: state.get(name, torch.empty(shape, device="meta"))
        for name, shape, _ in report["mismatched_keys"]
    }
    return converted | misshapen | {name: torch.empty(0) for name in sorted(report["unexpected_keys"])}


def _unwrapped(model: nn.Module, state: StateDict) -> StateDict:
    """Undo the prefixes that wrappers add, and the names that transformers gives a ResNet."""
    own = model.state_dict().keys()
    while not own & state.keys():
        prefix = next((p for p in WRAPPERS if all(name.startswith(p) for name in state)), None)
        if prefix is None or not state:
            renamed = {_torchvision_name(name): value for name, value in state.items()}
            return renamed if own & renamed.keys() else state
        state = {name.removeprefix(prefix): value for name, value in state.items()}
    return state


def _torchvision_name(name: str) -> str:
    name = re.sub(r"^(resnet\.)?embedder\.embedder", "layer.0", name)
    name = re.sub(r"^(?:resnet\.)?encoder\.stages\.(\d)\.layers", lambda m: f"layer{int(m[1]) + 1}", name)
    name = re.sub(r"layer\.(\d)\.convolution", lambda m: f"conv{int(m[1]) + 1}", name)
    name = re.sub(r"layer\.(\d)\.normalization", lambda m: f"bn{int(m[1]) + 1}", name)
    name = name.replace("shortcut.convolution", "downsample.0").replace(
        "shortcut.normalization", "downsample.1"
    )
    return name.replace("classifier.1", "fc")


def _check_archive(path: Path) -> None:
    """torch checks neither the checksums of its own archives nor how far they unpack."""
    with zipfile.ZipFile(path) as archive:
        entries = archive.infolist()
        if sum(e.file_size for e in entries) > max(
            SMALL_ARCHIVE_BYTES, MAX_COMPRESSION * path.stat().st_size
        ):
            raise zipfile.BadZipFile("it unpacks to far more than weights do")
        if all(entry.CRC or not entry.file_size for entry in entries) and (bad := archive.testzip()):
            raise zipfile.BadZipFile(f"the checksum of {bad} is wrong")
