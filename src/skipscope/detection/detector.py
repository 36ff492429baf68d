"""A model whose labels are tied to category ids, and its detections as COCO results."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from skipscope._utils.global_state import on_callers_device
from skipscope.data.coco.masks import encode
from skipscope.data.coco.scenes import Scene
from skipscope.detection.metrics import CocoResult
from skipscope.errors import ModelError, import_library
from skipscope.loading.model import ModelSource, as_loaded
from skipscope.models.building import Loaded


@dataclass(frozen=True)
class Detector:
    model: Any
    categories: Mapping[int, tuple[int, str]]
    """The category id and name of each label. Detections with other labels are dropped."""

    @property
    def draws_masks(self) -> bool:
        return self.model.roi_heads.has_mask()

    @torch.no_grad()
    def detect(self, scene: Scene, device: torch.device) -> list[CocoResult]:
        """One image at a time, since the padding of a batch would make results depend on its other images."""
        from torchvision.models.detection.roi_heads import paste_masks_in_image  # of an extra

        with self.model.roi_heads.register_forward_hook(_keep_masks_small):
            pixels = scene.pixels().to(device)
            with on_callers_device(device):
                found = {name: value.cpu() for name, value in self.model([pixels])[0].items()}
        results = []
        for i, label in enumerate(found["labels"].tolist()):
            if label not in self.categories:
                continue
            left, top, right, bottom = found["boxes"][i].tolist()
            result = {
                "image_id": scene.id,
                "category_id": self.categories[label][0],
                "bbox": [round(value, 2) for value in (left, top, right - left, bottom - top)],
                "score": found["scores"][i].item(),
            }
            if "patches" in found:
                size = scene.height, scene.width
                mask = paste_masks_in_image(found["patches"][i, None], found["boxes"][i, None], size)
                result["segmentation"] = encode((mask[0, 0] > 0.5).numpy())
            results.append(result)
        return results


def load_detector(
    model: ModelSource, weights: str | Path | None, options: Mapping[str, Any] | None, seed: int = 0
) -> Loaded:
    detection = import_library("torchvision").models.detection
    loaded = as_loaded(model, weights, options, seed=seed)
    if not isinstance(loaded.model, detection.FasterRCNN):
        raise ModelError(
            f"{loaded.name or type(loaded.model).__name__} is not a Faster R-CNN or Mask R-CNN. "
            "Name one, such as faster-rcnn-resnet50, or the folder of a run of `detect train`."
        )
    return loaded


def _keep_masks_small(module: nn.Module, args: object, output: tuple[list[dict[str, Tensor]], Any]) -> None:
    """Hide the masks from torchvision, which would enlarge all hundred at once: 5 GB for a phone's photo."""
    for found in output[0]:
        if "masks" in found:
            found["patches"] = found.pop("masks")
