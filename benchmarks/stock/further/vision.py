"""Classification, segmentation, detection, restoration and video."""

from benchmarks.stock.factories import Factory, monai, smp, timm, torchvision, transformers
from benchmarks.stock.inputs.images import clips, detection, gray, photos, pixels, set_prediction


def ssdlite(size=96):
    """SSDlite for smaller images than the 320 pixels that its builder fixes."""
    model = torchvision("detection.ssdlite320_mobilenet_v3_large", weights_backbone=None)()
    model.transform.fixed_size = size, size
    return model


def multiscale_blocks(width=32):
    """MViTv2's first three stages. Each later one starts by doubling the width and pooling the queries."""
    from torchvision.models.video.mvit import MSBlockConfig

    blocks, before = [], width
    for stage, depth in enumerate((1, 2, 5)):
        heads, stride = 2**stage, 4 // 2**stage
        for _ in range(depth):
            after = heads * width
            strides = [1, after // before, after // before], [1, stride, stride]
            blocks.append(MSBlockConfig(heads, before, after, [3, 3, 3], [3, 3, 3], *strides))
            before = after
    return blocks


CASES = {
    # Classification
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
    # Segmentation
    "manet": (smp("MAnet", encoder_name="resnet18", decoder_channels=(64, 48, 32, 16, 8)), photos(count=4)),
    "upernet": (smp("UPerNet", encoder_name="resnet18", decoder_channels=32), photos()),
    "nnunet": (
        monai(
            "DynUNet",
            spatial_dims=2,
            in_channels=1,
            out_channels=2,
            kernel_size=(3,) * 5,
            strides=(1, 2, 2, 2, 2),
            upsample_kernel_size=(2,) * 4,
            filters=(8, 16, 32, 64, 128),
        ),
        gray(),
    ),
    # Detection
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
    # Restoration and video
    "restormer": (
        monai("restormer.Restormer", dim=16, num_blocks=(1, 2, 2), heads=(1, 2, 4), num_refinement_blocks=1),
        pixels(16),
    ),
    "mvit": (
        torchvision(
            "video.MViT",
            spatial_size=(32, 32),
            temporal_size=4,
            block_setting=Factory("torchvision", multiscale_blocks),
            residual_pool=True,
            residual_with_cls_embed=False,
            rel_pos_embed=True,
            proj_after_attn=True,
        ),
        clips(),
    ),
}
