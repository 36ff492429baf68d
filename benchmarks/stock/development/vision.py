"""Classification, segmentation, detection, depth, restoration and video."""

from torch import nn

from benchmarks.stock.factories import (
    ENCODER,
    ENCODER_DECODER,
    PATCHES,
    Factory,
    call,
    monai,
    smp,
    timm,
    torchvision,
    transformers,
)
from benchmarks.stock.inputs.common import classes, named, positional
from benchmarks.stock.inputs.images import (
    clips,
    detection,
    frame_pairs,
    gray,
    photos,
    pixel_classes,
    pixels,
    set_prediction,
    shifted,
    volumes,
)

DETECTOR = {"weights_backbone": None, "min_size": 64, "max_size": 64}
PYRAMID = torchvision(
    "detection.backbone_utils.resnet_fpn_backbone",
    backbone_name="resnet18",
    weights=None,
    norm_layer=nn.BatchNorm2d,
    trainable_layers=5,
)
# A quarter of the published widths. "M" is a max pooling.
VGG16 = [16, 16, "M", 32, 32, "M", *[64] * 3, "M", *[128] * 3, "M", *[128] * 3, "M"]
RESNET = {
    "model_type": "resnet",
    "layer_type": "basic",
    "embedding_size": 16,
    "hidden_sizes": [16, 32, 64, 128],
    "depths": [2, 2, 2, 2],
}


def ssdlite(size=96):
    """SSDlite for smaller images than the 320 pixels that its builder fixes."""
    model = torchvision("detection.ssdlite320_mobilenet_v3_large", weights_backbone=None)()
    model.transform.fixed_size = size, size
    return model


def s3d():
    """S3D for smaller clips than the 224 pixels that its last pooling needs."""
    model = torchvision("video.s3d")()
    model.avgpool = nn.AdaptiveAvgPool3d(1)
    return model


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
    "xception": (timm("legacy_xception"), photos(count=4)),
    "big_transfer": (timm("resnetv2_50x1_bit", channels=(128, 256, 512, 1024)), photos(32)),
    "rexnet": (timm("rexnet_100"), photos()),
    "hgnetv2": (timm("hgnetv2_b0"), photos()),
    "starnet": (timm("starnet_s1"), photos()),
    "efficientformerv2": (timm("efficientformerv2_s0", img_size=64), photos()),
    "davit": (timm("davit_tiny", embed_dims=(24, 48, 96, 192), window_size=4), photos()),
    "crossvit": (timm("crossvit_tiny_240", img_size=64, img_scale=(1.0, 1.0), patch_size=(8, 16)), photos()),
    "convit": (timm("convit_tiny", img_size=64), photos()),
    "sequencer": (
        timm(
            "sequencer2d_s", layers=(2, 2, 3, 2), embed_dims=(48, 96, 96, 96), hidden_sizes=(12, 24, 24, 24)
        ),
        photos(56),
    ),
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
    "pspnet": (smp("PSPNet", encoder_name="resnet34"), photos()),
    "linknet": (smp("Linknet", encoder_name="resnet18"), photos()),
    "vnet": (monai("VNet", spatial_dims=2), gray(16)),
    "highresnet": (monai("HighResNet", spatial_dims=3), volumes(6)),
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
    "manet": (smp("MAnet", encoder_name="resnet18", decoder_channels=(64, 48, 32, 16, 8)), photos(count=4)),
    "upernet": (smp("UPerNet", encoder_name="resnet18", decoder_channels=32), photos()),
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
    "fcos": (
        torchvision("detection.FCOS", backbone=PYRAMID, num_classes=91, min_size=32, max_size=32),
        detection(32),
    ),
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
    "ssdlite": (Factory("torchvision", ssdlite), detection(96)),
    "rt_detr": (
        transformers(
            "RTDetrForObjectDetection",
            backbone_config={
                "model_type": "rt_detr_resnet",
                "layer_type": "basic",
                "embedding_size": 16,
                "hidden_sizes": [16, 32, 64, 128],
                "depths": [2, 2, 2, 2],
                "out_indices": [2, 3, 4],
            },
            encoder_in_channels=(32, 64, 128),
            encoder_hidden_dim=64,
            encoder_ffn_dim=128,
            d_model=64,
            decoder_in_channels=(64, 64, 64),
            decoder_ffn_dim=128,
            decoder_layers=3,
            num_queries=30,
            num_denoising=20,
            num_labels=91,
        ),
        set_prediction(),
    ),
    # Flow, registration, depth, restoration and video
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
    "voxelmorph": (monai("VoxelMorph", spatial_dims=2), positional(gray(32), shifted(gray(32)))),
    "r2plus1d": (torchvision("video.r2plus1d_18"), clips(16, count=4)),
    "restormer": (
        monai("restormer.Restormer", dim=16, num_blocks=(1, 2, 2), heads=(1, 2, 4), num_refinement_blocks=1),
        pixels(16),
    ),
    "glpn": (
        transformers("GLPNForDepthEstimation", hidden_sizes=(16, 32, 80, 128), decoder_hidden_size=16),
        photos(),
    ),
    "s3d": (Factory("torchvision", s3d), clips(32, 8, 4)),
}
