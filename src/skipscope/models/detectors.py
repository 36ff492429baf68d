"""Faster R-CNN and Mask R-CNN: torchvision's pyramid and heads, over the built-in backbones."""

import re
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field, FiniteFloat, PositiveFloat
from torch import nn

from skipscope.errors import ModelError, import_library
from skipscope.models.registry import create_model, register

DETECTOR = r"(faster|mask)-rcnn-([a-z-]+)(\d*)"
BACKBONE = r"(resnet|plain|highway)(18|34|50|101|152)|(cifar-(resnet|plain|highway)|preact-resnet)\d+"

Count = Annotated[int, Field(ge=1, le=100_000)]
Side = Annotated[int, Field(ge=32, le=8192)]


def names_detector(spec: str | None) -> bool:
    return bool(re.fullmatch(DETECTOR, (spec or "").strip().lower()))


@register(
    DETECTOR,
    listed=[f"{kind}-rcnn-resnet{depth}" for kind in ("faster", "mask") for depth in (18, 50)],
    summary="Detector over any residual, plain or highway backbone",
)
def rcnn(
    kind: str,
    family: str,
    depth: str,
    *,
    num_classes: Annotated[int, Field(ge=2, le=100_000)] = 91,
    min_size: Side = 800,
    max_size: Side | None = None,
    width: Annotated[int, Field(ge=1, le=2048)] = 256,
    anchor_size: Count = 32,
    proposals: Count = 1000,
    norm: Literal["batch", "frozen", "group", "none"] = "batch",
    frozen_eps: Annotated[float, Field(ge=0, le=1)] = 1e-5,
    trainable_backbone_layers: Annotated[int, Field(ge=0, le=5)] = 5,
    box_batch_size_per_image: Annotated[int, Field(ge=4, le=100_000)] = 512,
    box_score_thresh: Annotated[float, Field(ge=0, le=1)] = 0.05,
    box_detections_per_img: Count = 100,
    image_mean: tuple[FiniteFloat, FiniteFloat, FiniteFloat] | None = None,
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None,
) -> nn.Module:
    """Ren et al. (2015) and He et al. (2017), with a feature pyramid. The defaults are torchvision's."""
    import_library("torchvision")
    from torchvision.models.detection import anchor_utils, faster_rcnn, mask_rcnn
    from torchvision.ops import FrozenBatchNorm2d, MultiScaleRoIAlign

    from skipscope.models.rcnn import FasterRCNN, MaskRCNN

    layer = partial(FrozenBatchNorm2d, eps=frozen_eps) if norm == "frozen" else norm
    backbone = _pyramid(_classifier(family, depth, layer), width, trainable_backbone_layers)
    levels = list(backbone.body.return_layers.values())
    sizes = [(anchor_size * 2**level,) for level in range(len(levels) + 1)]  # the pyramid adds a pooled level
    parts = {
        "min_size": min_size,
        "max_size": max_size or min_size * 5 // 3,
        "image_mean": image_mean and list(image_mean),
        "image_std": image_std and list(image_std),
        "rpn_anchor_generator": anchor_utils.AnchorGenerator(tuple(sizes), ((0.5, 1.0, 2.0),) * len(sizes)),
        "rpn_pre_nms_top_n_train": 2 * proposals,
        "rpn_post_nms_top_n_train": 2 * proposals,
        "rpn_pre_nms_top_n_test": proposals,
        "rpn_post_nms_top_n_test": proposals,
        "box_roi_pool": MultiScaleRoIAlign(levels, 7, 2),
        "box_head": faster_rcnn.TwoMLPHead(width * 7**2, 4 * width),
        "box_predictor": faster_rcnn.FastRCNNPredictor(4 * width, num_classes),
        "box_batch_size_per_image": box_batch_size_per_image,
        "box_score_thresh": box_score_thresh,
        "box_detections_per_img": box_detections_per_img,
    }
    if kind == "faster":
        return FasterRCNN(backbone, **parts)
    return MaskRCNN(
        backbone,
        mask_roi_pool=MultiScaleRoIAlign(levels, 14, 2),
        mask_head=mask_rcnn.MaskRCNNHeads(width, (width,) * 4, 1),
        mask_predictor=mask_rcnn.MaskRCNNPredictor(width, width, num_classes),
        **parts,
    )


def replace_predictors(model: Any, num_classes: int) -> None:
    """Give an R-CNN fresh last layers for `num_classes` labels, of which the first is the background."""
    from torchvision.models.detection import faster_rcnn, mask_rcnn  # slow to import

    heads = model.roi_heads
    features = heads.box_predictor.cls_score.in_features
    heads.box_predictor = faster_rcnn.FastRCNNPredictor(features, num_classes)
    if heads.has_mask():
        old = heads.mask_predictor.conv5_mask
        heads.mask_predictor = mask_rcnn.MaskRCNNPredictor(old.in_channels, old.out_channels, num_classes)


def _classifier(family: str, depth: str, norm: Any) -> nn.Module:
    if not re.fullmatch(BACKBONE, family + depth):
        raise ModelError(
            f"{family}{depth} is not a backbone. Choose resnet, plain or highway with depth 18, 34, 50, 101 "
            "or 152, as in faster-rcnn-resnet50, or a CIFAR network, as in mask-rcnn-cifar-highway19."
        )
    if family == "highway":
        return create_model(f"resnet{depth}", norm=norm, shortcut="highway")
    return create_model(family + depth, norm=norm)


def _pyramid(classifier: nn.Module, width: int, trainable: int) -> Any:
    """A pyramid level on each stage. Only the last `trainable` of the stem and the stages learn."""
    from torchvision.models.detection.backbone_utils import BackboneWithFPN  # slow to import

    stages = {name: stage for name, stage in classifier.named_children() if name.startswith("layer")}
    if trainable <= len(stages):
        classifier.requires_grad_(False)
        for stage in list(stages.values())[len(stages) - trainable :]:
            stage.requires_grad_(True)
    channels = [
        [layer.out_channels for layer in stage.modules() if isinstance(layer, nn.Conv2d)][-1]
        for stage in stages.values()
    ]
    levels = {name: str(level) for level, name in enumerate(stages)}
    return BackboneWithFPN(classifier, levels, channels, width)
