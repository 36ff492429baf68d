"""Classification, segmentation, detection, depth and video."""

from benchmarks.stock.factories import (
    ENCODER,
    ENCODER_DECODER,
    call,
    monai,
    smp,
    timm,
    torchvision,
    transformers,
)
from benchmarks.stock.inputs.common import classes, named
from benchmarks.stock.inputs.images import clips, gray, photos, set_prediction

CASES = {
    # Classification
    "alexnet": (torchvision("alexnet", num_classes=10), photos()),
    "selective_kernel": (timm("skresnet18"), photos(32)),
    "res2net": (timm("res2net50_26w_4s", layers=(2, 2, 2, 1)), photos(32)),
    "convmixer": (call("timm.models.ConvMixer", 128, 8, kernel_size=5, patch_size=4), photos(32)),
    "efficientvit": (timm("efficientvit_b0"), photos()),
    "mambaout": (timm("mambaout_femto"), photos()),
    "twins": (timm("twins_pcpvt_small", img_size=64, embed_dims=(32, 64, 160, 256)), photos()),
    "transformer_in_transformer": (
        timm("tnt_s_patch16_224", img_size=64, embed_dim=96, depth=8),
        photos(),
    ),
    "hiera": (
        transformers("HieraForImageClassification", image_size=(64, 64), embed_dim=24, num_labels=10),
        named(pixel_values=photos(), labels=classes()),
    ),
    # Segmentation
    "unet_plus_plus": (
        smp("UnetPlusPlus", encoder_name="resnet18", decoder_channels=(64, 48, 32, 16, 8)),
        photos(32),
    ),
    "attention_unet": (
        monai(
            "AttentionUnet",
            spatial_dims=2,
            in_channels=1,
            out_channels=2,
            channels=(8, 16, 32, 64),
            strides=(2, 2, 2),
        ),
        gray(),
    ),
    "mednext": (monai("MedNeXt", spatial_dims=2, init_filters=8, use_residual_connection=True), gray()),
    # Detection
    "detr": (
        transformers(
            "DetrForObjectDetection",
            ENCODER_DECODER,
            backbone_config={
                "model_type": "resnet",
                "layer_type": "basic",
                "embedding_size": 16,
                "hidden_sizes": [16, 32, 64, 128],
                "depths": [2, 2, 2, 2],
                "out_features": ["stage4"],
            },
            num_queries=30,
            num_labels=91,
        ),
        set_prediction(128),
    ),
    # Depth and video
    "dpt": (
        transformers(
            "DPTForDepthEstimation",
            ENCODER,
            image_size=64,
            num_hidden_layers=8,
            backbone_out_indices=(1, 3, 5, 7),
            neck_hidden_sizes=(16, 32, 64, 128),
            fusion_hidden_size=32,
        ),
        photos(),
    ),
    "r2plus1d": (torchvision("video.r2plus1d_18"), clips(16, count=4)),
}
