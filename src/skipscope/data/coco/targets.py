"""An annotated image as the tensors that torchvision's detectors train on."""

import torch
import torch.nn.functional as F
from torch import Tensor

from skipscope.data.coco import masks
from skipscope.data.coco.scenes import Scene

Target = dict[str, Tensor]


def to_example(
    scene: Scene, labels: dict[int, int], sides: tuple[int, int], *, with_masks: bool
) -> tuple[Tensor, Target]:
    """An image and its objects, without crowds, and no larger than a model with these `sides` takes it.

    The model would shrink them too, but only after making every mask a float32 image of the full size.
    """
    image = scene.pixels()
    scale = min(1, sides[0] / min(scene.height, scene.width), sides[1] / max(scene.height, scene.width))
    height, width = max(1, int(scene.height * scale)), max(1, int(scene.width * scale))
    kept = [
        each
        for each in scene.instances
        if not each.crowd and scene.corners(each) and (each.mask or not with_masks)
    ]
    stretch = torch.tensor([width / scene.width, height / scene.height] * 2)
    target = {
        "boxes": torch.tensor([scene.corners(each) for each in kept]).view(-1, 4) * stretch,
        "labels": torch.tensor([labels[each.category] for each in kept], dtype=torch.long),
    }
    if with_masks:
        target["masks"] = torch.empty(len(kept), height, width, dtype=torch.uint8)
        for i, each in enumerate(kept):
            full = torch.from_numpy(masks.decode(masks.to_rle(each.mask, scene.height, scene.width)))
            target["masks"][i] = F.interpolate(full[None, None], (height, width), mode="nearest-exact")[0, 0]
    return F.interpolate(image[None], (height, width), mode="bilinear")[0], target


def mirrored(image: Tensor, target: Target) -> tuple[Tensor, Target]:
    left, top, right, bottom = target["boxes"].unbind(1)
    flipped = {"boxes": torch.stack([image.shape[-1] - right, top, image.shape[-1] - left, bottom], 1)}
    if "masks" in target:
        flipped["masks"] = target["masks"].flip(-1)
    return image.flip(-1), target | flipped
