"""Detection, as the training loop sees it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor, nn

from skipscope._utils._torch import tree_map_only
from skipscope._utils.global_state import on_callers_device
from skipscope.data.coco.annotations import Coco
from skipscope.data.coco.targets import Target, mirrored, to_example
from skipscope.detection.detector import Detector
from skipscope.detection.metrics import CocoResult, score_detections
from skipscope.runs.recipe import Recipe
from skipscope.training.seeding import uniform_per_example

DetectionBatch = tuple[list[Tensor], list[Target]]


class DetectionTask:
    def __init__(
        self, detector: Detector, train: Coco, held_out: tuple[Detector, Coco] | None, recipe: Recipe
    ) -> None:
        """`held_out` has the same model, under the category ids of its own file."""
        self.train, self.held_out, self.recipe = train, held_out, recipe
        self.labels = {id: label for label, (id, _) in detector.categories.items()}
        self.masks = detector.draws_masks
        self.sides = max(detector.model.transform.min_size), detector.model.transform.max_size

    def __len__(self) -> int:
        return len(self.train.scenes)

    def load(self, indices: Tensor, epoch: int) -> DetectionBatch:
        uniform = uniform_per_example(len(self), self.recipe.seed, epoch)[:, 0]
        images, targets = [], []
        for index in indices.tolist():
            image, target = to_example(
                self.train.scenes[index], self.labels, self.sides, with_masks=self.masks
            )
            if self.recipe.flip and uniform[index] < 0.5:
                image, target = mirrored(image, target)
            images.append(image)
            targets.append(target)
        return images, targets

    def losses(self, model: nn.Module, batch: DetectionBatch, device: torch.device) -> dict[str, Tensor]:
        with _exact_boxes(model), on_callers_device(device):
            parts = model(*tree_map_only(Tensor, lambda tensor: tensor.to(device), batch))
        return {"loss": sum(parts.values()), **parts}

    def infer(self, model: nn.Module, shard: slice, device: torch.device) -> list[CocoResult]:
        if not self.held_out:
            return []
        detector, val = replace(self.held_out[0], model=model), self.held_out[1]
        return [result for scene in val.scenes[shard] for result in detector.detect(scene, device)]

    def score(self, shards: list[list[CocoResult]]) -> dict[str, float]:
        if not self.held_out:
            return {}
        _, val = self.held_out
        results = [result for shard in shards for result in shard]
        scores = asdict(score_detections(val, results, masks=self.masks and val.has_masks))
        return {name: value for name, value in scores.items() if isinstance(value, float)}


@contextmanager
def _exact_boxes(model: Any) -> Iterator[None]:
    """Under mixed precision, keep coordinates in float32.

    torchvision gives anchors and proposals the type of the features, and bfloat16 would round a
    coordinate past 512 to a multiple of 4.
    """

    def widen(module: nn.Module, args: object, output: Any) -> Any:
        return tree_map_only(Tensor, Tensor.float, output)

    with ExitStack() as stack:
        for module in (model.backbone, model.rpn.head, model.roi_heads.box_predictor):
            stack.enter_context(module.register_forward_hook(widen))
        yield
