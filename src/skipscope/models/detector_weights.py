"""What a detector can start from: a detector's weights, a classifier's, or torchvision's for COCO."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from skipscope.data.preprocessing import Preprocessing
from skipscope.errors import ModelError, import_library
from skipscope.models.hub import read_weights_metadata
from skipscope.models.repository import weight_files
from skipscope.models.weights import (
    WRAPPERS,
    StateDict,
    assign,
    has_checksum_of,
    has_fresh_statistics,
    published_checksum,
    read_weights,
    remap_keys,
)

PUBLISHED = {"faster-rcnn-resnet50": "fasterrcnn_resnet50_fpn", "mask-rcnn-resnet50": "maskrcnn_resnet50_fpn"}
COCO_LABELS = 91
SCORES = "roi_heads.box_predictor.cls_score.weight"


@dataclass(frozen=True, kw_only=True)
class InitialWeights:
    """Weights, and the options of the detector that they fit."""

    state: StateDict
    source: str
    options: dict[str, Any]

    @property
    def whole(self) -> bool:
        """Whether the weights are a detector's, and not only a backbone's."""
        return SCORES in self.state

    def load_into(self, model: Any) -> None:
        target: nn.Module = model if self.whole else model.backbone.body
        own, state = target.state_dict(), remap_keys(target, self.state)
        spare = r".*num_batches_tracked" if self.whole else r".*num_batches_tracked|(fc|norm)\..*"
        kept = {name: value for name, value in state.items() if name in own or not re.fullmatch(spare, name)}
        assign(target, kept, self.source)


def read_initial_weights(spec: str, weights: str | os.PathLike[str]) -> InitialWeights:
    """Read "coco", a file or "hf:REPO". Norms are frozen where torchvision would freeze them."""
    spec, source = spec.strip().lower(), os.fspath(weights)
    by_name = source.lower() == "coco" and not Path(source).is_file()
    path = _download(spec) if by_name else source
    state = {_current_name(name): value for name, value in read_weights(path).items()}
    whole = SCORES in state
    options = {"norm": _norm(state, whole)}
    if options["norm"] == "frozen":
        options |= {"trainable_backbone_layers": 3}
    if not whole:
        metadata = read_weights_metadata(source)
        return InitialWeights(
            state=state, source=source, options=options | pixel_options(metadata.preprocessing)
        )
    if state[SCORES].ndim == 2:
        options |= {"num_classes": len(state[SCORES]), "width": state[SCORES].shape[1] // 4}
    if by_name or _is_published(spec, weight_files(path)[0]):
        options |= {"frozen_eps": 0.0}  # as they were trained, and as torchvision loads them
    return InitialWeights(state=state, source=source, options=options)


def pixel_options(preprocessing: Preprocessing | None) -> dict[str, Any]:
    """The options with which a detector standardises its images as a classifier did."""
    if preprocessing is None or len(preprocessing.mean) != 3:
        return {}
    return {"image_mean": preprocessing.mean, "image_std": preprocessing.std}


def coco_classes() -> tuple[str, ...]:
    """The names of labels 1 to 90, which are also COCO's category ids. Ten of them are unused."""
    return tuple(_published("faster-rcnn-resnet50").meta["categories"][1:])


def _norm(state: StateDict, whole: bool) -> Any:
    if not any(name.endswith("running_var") for name in state):
        return "group" if any(name.endswith("bn1.weight") for name in state) else "none"
    if whole:
        return "batch" if any(name.endswith("num_batches_tracked") for name in state) else "frozen"
    return "batch" if has_fresh_statistics(state) else "frozen"


def _current_name(name: str) -> str:
    """Undo a wrapper's prefix, and the names that the published files have from older torchvisions."""
    name = re.sub(rf"^({'|'.join(map(re.escape, WRAPPERS))})+(?=(backbone|rpn|roi_heads)\.)", "", name)
    name = re.sub(r"(fpn\.(?:inner|layer)_blocks\.\d)\.(weight|bias)", r"\1.0.\2", name)
    name = re.sub(r"(rpn\.head\.conv)\.(weight|bias)", r"\1.0.0.\2", name)
    return re.sub(r"mask_head\.mask_fcn(\d)", lambda match: f"mask_head.{int(match[1]) - 1}.0", name)


def _published(spec: str) -> Any:
    return import_library("torchvision").models.get_model_weights(PUBLISHED[spec])["COCO_V1"]


def _is_published(spec: str, path: Path) -> bool:
    return spec in PUBLISHED and has_checksum_of(path, _published(spec).url)


def _download(spec: str) -> Path:
    """The file in torch's own cache, which torchvision shares."""
    if spec not in PUBLISHED:
        raise ModelError(
            f"COCO weights are published for {' and '.join(PUBLISHED)}, and not for {spec}. "
            "Start it from a classifier's weights instead, such as hf:timm/resnet18.a1_in1k for resnet18."
        )
    url = _published(spec).url
    path = Path(torch.hub.get_dir(), "checkpoints", Path(url).name)
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, str(path), published_checksum(url), progress=False)
    except (OSError, RuntimeError) as error:
        raise ModelError(
            f"Cannot download {url}: {error}. Fetch it by hand, and pass it as --weights or put it at {path}."
        ) from error
    return path
