"""Classification, segmentation, detection, pose, depth and video."""

from torch import nn

from benchmarks.stock.factories import (
    ENCODER_DECODER,
    Factory,
    call,
    monai,
    smp,
    timm,
    torchvision,
    transformers,
)
from benchmarks.stock.inputs.images import clips, gray, photos, set_prediction

# A quarter of the published widths. "M" is a max pooling.
VGG16 = [16, 16, "M", 32, 32, "M", *[64] * 3, "M", *[128] * 3, "M", *[128] * 3, "M"]
RESNET = {
    "model_type": "resnet",
    "layer_type": "basic",
    "embedding_size": 16,
    "hidden_sizes": [16, 32, 64, 128],
    "depths": [2, 2, 2, 2],
}


def s3d():
    """S3D for smaller clips than the 224 pixels that its last pooling needs."""
    model = torchvision("video.s3d")()
    model.avgpool = nn.AdaptiveAvgPool3d(1)
    return model


CASES = {
    # Classification
    "vgg": (
        call("timm.models.VGG", VGG16, num_classes=10, mlp_ratio=1 / 8, norm_layer=nn.BatchNorm2d),
        photos(32),
    ),
    "se_resnext": (
        timm("seresnext26d_32x4d", channels=(32, 64, 128, 256), cardinality=16, base_width=8, stem_width=16),
        photos(32),
    ),
    "mobilenet_v4": (timm("mobilenetv4_conv_small"), photos()),
    "inception_next": (timm("inception_next_atto"), photos()),
    "repvit": (timm("repvit_m0_9", embed_dim=(24, 48, 96, 192), depth=(2, 2, 6, 2)), photos()),
    "rdnet": (timm("rdnet_tiny", num_init_features=32, growth_rates=[16, 26, 32, 32, 32, 32, 56]), photos()),
    "tiny_vit": (
        timm("tiny_vit_5m_224", embed_dims=(32, 64, 80, 160), window_sizes=(4, 4, 4, 2), num_classes=10),
        photos(),
    ),
    "pit": (timm("pit_ti_224", img_size=64, base_dims=(16, 16, 16)), photos()),
    "nest": (
        call("timm.models.Nest", 64, embed_dims=(24, 48, 96), num_heads=(1, 2, 4), depths=(2, 2, 8)),
        photos(),
    ),
    "volo": (
        call(
            "timm.models.VOLO",
            (2, 2, 4, 2),
            img_size=64,
            embed_dims=(64, 128, 128, 128),
            num_heads=(2, 4, 4, 4),
            stem_hidden_dim=24,
        ),
        photos(),
    ),
    # Segmentation
    "pan": (smp("PAN", encoder_name="tu-mobilenetv3_small_100"), photos(128, 4)),
    "swin_unetr": (
        monai("SwinUNETR", in_channels=1, out_channels=2, feature_size=12, window_size=4, spatial_dims=2),
        gray(count=4),
    ),
    "mask2former": (
        transformers(
            "Mask2FormerForUniversalSegmentation",
            backbone_config=RESNET | {"out_features": ["stage1", "stage2", "stage3", "stage4"]},
            feature_size=64,
            mask_feature_size=64,
            hidden_dim=64,
            encoder_feedforward_dim=256,
            dim_feedforward=512,
            encoder_layers=3,
            decoder_layers=4,
            num_attention_heads=4,
            num_queries=20,
            num_labels=5,
        ),
        photos(),
    ),
    # Detection
    "deformable_detr": (
        transformers(
            "DeformableDetrForObjectDetection",
            ENCODER_DECODER,
            backbone_config=RESNET | {"out_features": ["stage2", "stage3", "stage4"]},
            d_model=64,
            encoder_layers=3,
            decoder_layers=3,
            num_queries=30,
            num_labels=91,
        ),
        set_prediction(),
    ),
    # Pose, depth and video
    "vitpose": (
        transformers(
            "VitPoseForPoseEstimation",
            backbone_config={
                "model_type": "vitpose_backbone",
                "image_size": [64, 64],
                "hidden_size": 128,
                "num_hidden_layers": 8,
                "num_attention_heads": 4,
                "out_indices": [8],
            },
            num_labels=17,
        ),
        photos(),
    ),
    "glpn": (
        transformers("GLPNForDepthEstimation", hidden_sizes=(16, 32, 80, 128), decoder_hidden_size=16),
        photos(),
    ),
    "s3d": (Factory("torchvision", s3d), clips(32, 8, 4)),
}
