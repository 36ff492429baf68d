"""Classification, segmentation, detection, registration and video."""

from torch import nn

from benchmarks.stock.factories import ENCODER, monai, smp, timm, torchvision, transformers
from benchmarks.stock.inputs.common import classes, named, positional
from benchmarks.stock.inputs.images import clips, detection, gray, photos, shifted, volumes

PYRAMID = torchvision(
    "detection.backbone_utils.resnet_fpn_backbone",
    backbone_name="resnet18",
    weights=None,
    norm_layer=nn.BatchNorm2d,
    trainable_layers=5,
)

CASES = {
    # Classification
    "mnasnet": (torchvision("mnasnet0_5"), photos()),
    "googlenet": (torchvision("googlenet", init_weights=True), photos()),
    "resnest": (timm("resnest14d"), photos()),
    "dpn": (timm("dpn48b"), photos()),
    "hrnet": (timm("hrnet_w18_small"), photos()),
    "vovnet": (timm("ese_vovnet19b_dw"), photos()),
    "darknet": (timm("cs3darknet_focus_s"), photos()),
    "fasternet": (timm("fasternet_t0"), photos()),
    "fastvit": (timm("fastvit_t8"), photos()),
    "maxvit": (timm("maxvit_rmlp_pico_rw_256", img_size=64), photos()),
    "coat": (timm("coat_lite_tiny", img_size=64), photos()),
    "gmlp": (timm("gmlp_ti16_224", img_size=64), photos()),
    "eva02": (timm("eva02_tiny_patch14_224", img_size=56), photos(56)),
    "focalnet": (
        transformers(
            "FocalNetForImageClassification",
            image_size=64,
            embed_dim=24,
            hidden_sizes=(48, 96, 192, 192),
            num_labels=10,
        ),
        named(pixel_values=photos(), labels=classes()),
    ),
    "cvt": (
        transformers(
            "CvtForImageClassification", embed_dim=(32, 64, 128), num_heads=(1, 2, 4), num_labels=10
        ),
        named(pixel_values=photos(), labels=classes()),
    ),
    # Segmentation
    "pspnet": (smp("PSPNet", encoder_name="resnet34"), photos()),
    "linknet": (smp("Linknet", encoder_name="resnet18"), photos()),
    "vnet": (monai("VNet", spatial_dims=2), gray(16)),
    "highresnet": (monai("HighResNet", spatial_dims=3), volumes(6)),
    # Detection
    "fcos": (
        torchvision("detection.FCOS", backbone=PYRAMID, num_classes=91, min_size=32, max_size=32),
        detection(32),
    ),
    # Registration and video
    "voxelmorph": (monai("VoxelMorph", spatial_dims=2), positional(gray(32), shifted(gray(32)))),
    "video_swin": (
        torchvision(
            "video.SwinTransformer3d",
            patch_size=[2, 4, 4],
            embed_dim=24,
            depths=[2, 2, 6, 2],
            num_heads=[1, 2, 4, 8],
            window_size=[2, 4, 4],
        ),
        clips(),
    ),
    "vivit": (
        transformers(
            "VivitForVideoClassification", ENCODER, image_size=32, num_frames=4, tubelet_size=(2, 8, 8)
        ),
        clips(time_axis=1),
    ),
}
