"""Classification, segmentation, detection, optical flow and video."""

from benchmarks.stock.factories import ENCODER, PATCHES, call, monai, smp, timm, torchvision, transformers
from benchmarks.stock.inputs.common import classes, named
from benchmarks.stock.inputs.images import (
    clips,
    detection,
    frame_pairs,
    gray,
    photos,
    pixel_classes,
    pixels,
    set_prediction,
    volumes,
)

DETECTOR = {"weights_backbone": None, "min_size": 64, "max_size": 64}

CASES = {
    # Classification
    "resnet50": (torchvision("resnet50"), photos(32)),
    "densenet121": (torchvision("densenet121"), photos()),
    "mobilenet_v2": (torchvision("mobilenet_v2"), photos()),
    "mobilenet_v3_small": (torchvision("mobilenet_v3_small"), photos(count=16)),
    "shufflenet_v2": (torchvision("shufflenet_v2_x0_5"), photos(count=16)),
    "squeezenet": (torchvision("squeezenet1_1"), photos(count=16)),
    "inception_v3_torchvision": (
        torchvision("inception_v3", aux_logits=False, init_weights=True),  # that head needs 299 pixels
        photos(96),
    ),
    "vit_torchvision": (
        torchvision("VisionTransformer", **PATCHES, num_layers=12, num_heads=4, hidden_dim=128, mlp_dim=512),
        photos(),
    ),
    "inception_v3_timm": (timm("inception_v3"), photos(96)),
    "cait_xxs24_224": (timm("cait_xxs24_224", img_size=64), photos()),
    "efficientnet_b0": (timm("efficientnet_b0"), photos()),
    "repvgg_a0": (timm("repvgg_a0"), photos()),
    "dla46_c": (timm("dla46_c"), photos()),
    "nf_regnet_b0": (timm("nf_regnet_b0"), photos()),
    "xcit": (timm("xcit_nano_12_p16_224", img_size=64), photos()),
    "edgenext": (timm("edgenext_xx_small"), photos()),
    "convnextv2": (timm("convnextv2_atto"), photos()),
    "regnety": (timm("regnety_002"), photos()),
    "ghostnet": (timm("ghostnet_050"), photos()),
    "mobilevit": (timm("mobilevit_xxs"), photos()),
    "swin": (timm("swin_tiny_patch4_window7_224", img_size=64, window_size=4, embed_dim=24), photos()),
    "mlp_mixer": (call("timm.models.MlpMixer", img_size=64, patch_size=8, embed_dim=128), photos()),
    "poolformer": (timm("poolformer_s12"), photos()),
    "levit": (timm("levit_128s", img_size=64), photos()),
    "pvt_v2": (timm("pvt_v2_b0"), photos()),
    "beit": (
        transformers("BeitForImageClassification", ENCODER | PATCHES, num_labels=10),
        named(pixel_values=photos(), labels=classes()),
    ),
    "dinov2": (transformers("Dinov2Model", PATCHES, hidden_size=128, num_attention_heads=4), photos()),
    "masked_autoencoder": (
        transformers(
            "ViTMAEForPreTraining",
            ENCODER,
            image_size=64,
            patch_size=8,
            decoder_hidden_size=64,
            decoder_intermediate_size=256,
            decoder_num_hidden_layers=4,
            decoder_num_attention_heads=4,
        ),
        photos(),
    ),
    # Segmentation
    "deeplabv3": (torchvision("segmentation.deeplabv3_mobilenet_v3_large", weights_backbone=None), photos()),
    "unet": (smp("Unet", encoder_name="resnet18", decoder_channels=(64, 48, 32, 16, 8)), photos()),
    "fpn": (
        smp("FPN", encoder_name="resnet18", decoder_pyramid_channels=64, decoder_segmentation_channels=32),
        photos(),
    ),
    "segformer": (
        transformers("SegformerForSemanticSegmentation", num_labels=5),
        named(pixel_values=photos(), labels=pixel_classes()),
    ),
    "unet_3d": (
        monai(
            "UNet",
            spatial_dims=3,
            in_channels=1,
            out_channels=2,
            channels=(8, 16, 32, 64),
            strides=(2, 2, 2),
            num_res_units=2,
        ),
        volumes(),
    ),
    "segresnet": (monai("SegResNet", spatial_dims=2), gray()),
    "unetr": (
        monai(
            "UNETR",
            spatial_dims=2,
            in_channels=1,
            out_channels=2,
            img_size=64,
            feature_size=8,
            hidden_size=96,
            mlp_dim=192,
            num_heads=4,
        ),
        gray(),
    ),
    # Detection
    "faster_rcnn": (
        torchvision("detection.fasterrcnn_mobilenet_v3_large_fpn", **DETECTOR, box_batch_size_per_image=16),
        detection(),
    ),
    "retinanet": (
        torchvision("detection.retinanet_resnet50_fpn", weights_backbone=None, min_size=32, max_size=32),
        detection(32),
    ),
    "yolos": (
        transformers(
            "YolosForObjectDetection", ENCODER, image_size=(64, 64), num_detection_tokens=30, num_labels=91
        ),
        set_prediction(),
    ),
    # Optical flow, super-resolution and video
    "raft_small": (torchvision("optical_flow.raft_small"), named(frame_pairs(128, 4), num_flow_updates=2)),
    "swin2sr": (
        transformers(
            "Swin2SRForImageSuperResolution",
            image_size=16,
            embed_dim=32,
            depths=(2, 2, 2),
            num_heads=(2, 2, 2),
            window_size=4,
        ),
        pixels(16),
    ),
    "r3d_18": (torchvision("video.r3d_18"), clips(16)),
    "timesformer": (
        transformers(
            "TimesformerForVideoClassification",
            ENCODER,
            image_size=32,
            patch_size=8,
            num_frames=4,
            num_labels=10,
        ),
        named(pixel_values=clips(time_axis=1), labels=classes()),
    ),
}
