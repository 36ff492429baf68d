"""Classification, segmentation, detection, matting, depth, registration and video."""

from dataclasses import replace

import torch

from benchmarks.stock.factories import ENCODER, PATCHES, Factory, call, monai, smp, timm, transformers
from benchmarks.stock.inputs.common import BATCH, named, seeded
from benchmarks.stock.inputs.images import clips, gray, photos, pixel_classes, set_prediction, shifted

VIT = PATCHES | {"hidden_size": 128, "num_hidden_layers": 6, "num_attention_heads": 4}


def narrow_byob_net(name, width_factor):
    """One of timm's networks that are built from a table of blocks, with fewer channels."""

    def build():
        from timm.models import byoanet, byobnet

        config = (byobnet.model_cfgs | byoanet.model_cfgs)[name]
        return byobnet.ByobNet(replace(config, width_factor=width_factor), num_classes=10, img_size=64)

    return Factory("timm", build)


def caformer():
    """CAFormer-S18 with fewer channels and blocks, which timm's factory does not let one change."""
    from timm.models.metaformer import Attention, LayerNorm2dNoBias, LayerNormNoBias, MetaFormer, SepConv

    return MetaFormer(
        depths=(2, 2, 6, 2),
        dims=(16, 32, 96, 128),
        token_mixers=[SepConv, SepConv, Attention, Attention],
        norm_layers=[LayerNorm2dNoBias] * 2 + [LayerNormNoBias] * 2,
    )


def resmlp():
    """ResMLP-12 at a third of its width, which timm's factory does not let one change."""
    from timm.models.mlp_mixer import Affine, MlpMixer, ResBlock

    return MlpMixer(
        img_size=64, num_blocks=12, embed_dim=128, mlp_ratio=4, block_layer=ResBlock, norm_layer=Affine
    )


def photos_with_trimaps():
    """A fourth channel marks dark pixels as background, bright ones as foreground and the rest as unknown."""
    return torch.cat([photos()(), pixel_classes(number=3)()[:, None] / 2], 1)


def image_pairs():
    """A moving and a fixed image, as two channels."""
    return torch.cat([shifted(gray())(), gray()()], 1)


def tube_masks(patches=16, hidden=12, steps=2):
    """Hides the same patches of a clip at each step in time."""
    ranks = torch.rand(BATCH, patches, generator=seeded()).argsort(1)
    return (ranks < hidden).repeat(1, steps)


CASES = {
    # Classification
    "mobileone": (narrow_byob_net("mobileone_s1", 0.25), photos()),
    "tresnet": (call("timm.models.TResNet", (2, 2, 4, 2), num_classes=10, width_factor=0.25), photos()),
    "caformer": (Factory("timm", caformer), photos()),
    "lambda_resnet": (narrow_byob_net("lambda_resnet26t", 0.25), photos()),
    "resmlp": (Factory("timm", resmlp), photos()),
    "gcvit": (timm("gcvit_xxtiny", img_size=64, embed_dim=16, window_ratio=(16, 16, 16, 32)), photos()),
    "nextvit": (timm("nextvit_small", depths=(1, 1, 5, 1), num_classes=10), photos(32, 4)),
    "swiftformer": (timm("swiftformer_xs", embed_dims=(24, 32, 56, 112)), photos()),
    "shvit": (timm("shvit_s1", embed_dim=(64, 128, 192), partial_dim=(16, 24, 40)), photos()),
    "visformer": (timm("visformer_tiny", img_size=64, embed_dim=96), photos()),
    # Segmentation
    "deeplabv3_plus": (smp("DeepLabV3Plus", encoder_name="tu-lcnet_050", decoder_channels=64), photos()),
    "eomt": (
        transformers("EomtForUniversalSegmentation", VIT, num_blocks=2, num_queries=10, num_labels=5),
        photos(),
    ),
    # Detection
    "dab_detr": (
        transformers(
            "DabDetrForObjectDetection",
            backbone_config={
                "model_type": "resnet",
                "layer_type": "basic",
                "embedding_size": 16,
                "hidden_sizes": [16, 32, 64, 128],
                "depths": [2, 2, 2, 2],
                "out_features": ["stage4"],
            },
            hidden_size=64,
            encoder_layers=3,
            decoder_layers=3,
            encoder_attention_heads=4,
            decoder_attention_heads=4,
            encoder_ffn_dim=256,
            decoder_ffn_dim=256,
            num_queries=30,
            num_labels=91,
        ),
        set_prediction(),
    ),
    # Matting, depth, registration and video
    "vitmatte": (
        transformers(
            "VitMatteForImageMatting",
            backbone_config=VIT
            | {
                "model_type": "vitdet",
                "num_channels": 4,
                "pretrain_image_size": 64,
                "window_size": 2,
                "window_block_indices": [0, 1, 3, 4],
                "residual_block_indices": [2, 5],
                "use_relative_position_embeddings": True,
                "out_indices": [6],
            },
            hidden_size=128,
            convstream_hidden_sizes=[8, 16, 32],
            fusion_hidden_sizes=[32, 16, 8, 8],
        ),
        photos_with_trimaps,
    ),
    "depth_anything": (
        transformers(
            "DepthAnythingForDepthEstimation",
            backbone_config=VIT
            | {"model_type": "dinov2", "out_indices": [3, 4, 5, 6], "reshape_hidden_states": False},
            patch_size=16,
            reassemble_hidden_size=128,
            neck_hidden_sizes=(16, 32, 64, 128),
            fusion_hidden_size=32,
            head_hidden_size=32,
        ),
        photos(),
    ),
    "localnet": (
        monai(
            "LocalNet",
            spatial_dims=2,
            in_channels=2,
            out_channels=2,
            num_channel_initial=4,
            extract_levels=(0, 1, 2, 3),
        ),
        image_pairs,
    ),
    "videomae": (
        transformers(
            "VideoMAEForPreTraining",
            ENCODER,
            image_size=32,
            patch_size=8,
            num_frames=4,
            decoder_hidden_size=64,
            decoder_intermediate_size=256,
            decoder_num_attention_heads=2,
        ),
        named(pixel_values=clips(time_axis=1), bool_masked_pos=tube_masks),
    ),
}
