"""Denoisers of images, latents, video and sequences."""

import torch

from benchmarks.stock.factories import diffusers
from benchmarks.stock.inputs.common import classes, named, noise, padding_mask, positional
from benchmarks.stock.inputs.diffusion import captions, grid_positions, latents, noisy, timesteps
from benchmarks.stock.inputs.images import clips, pixels
from benchmarks.stock.inputs.series import series

HEADS = {"num_attention_heads": 4, "attention_head_dim": 32}
IMAGE = named(hidden_states=noisy(latents()), encoder_hidden_states=captions(), timestep=timesteps())


def pooled_token():
    return captions(pooled=True)()[:, None]


CASES = {
    "ddpm_unet": (
        diffusers(
            "UNet2DModel",
            block_out_channels=(32, 32, 64),
            norm_num_groups=8,
            down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
        ),
        positional(noisy(pixels(16, low=-1.0)), timesteps()),
    ),
    "stable_diffusion_unet": (
        diffusers(
            "UNet2DConditionModel",
            block_out_channels=(32, 32, 64, 64),
            layers_per_block=1,
            norm_num_groups=8,
            attention_head_dim=2,
            cross_attention_dim=64,
        ),
        positional(noisy(latents()), timesteps(), captions()),
    ),
    "dit": (
        diffusers("DiTTransformer2DModel", **HEADS, num_layers=6, sample_size=16),
        named(hidden_states=noisy(latents()), timestep=timesteps(), class_labels=classes(1000)),
    ),
    "pixart": (
        diffusers(
            "PixArtTransformer2DModel",
            **HEADS,
            num_layers=6,
            sample_size=16,
            cross_attention_dim=128,
            caption_channels=64,
            use_additional_conditions=False,
        ),
        named(
            hidden_states=noisy(latents()),
            encoder_hidden_states=captions(),
            timestep=timesteps(),
            encoder_attention_mask=padding_mask(12),
        ),
    ),
    "flux": (
        diffusers(
            "FluxTransformer2DModel",
            **HEADS,
            in_channels=16,
            num_layers=2,
            num_single_layers=4,
            joint_attention_dim=64,
            pooled_projection_dim=64,
            axes_dims_rope=(8, 12, 12),
        ),
        named(
            hidden_states=noisy(latents(8, 16, as_tokens=True)),
            encoder_hidden_states=captions(),
            pooled_projections=captions(pooled=True),
            timestep=timesteps(1.0),
            img_ids=grid_positions(8),
            txt_ids=lambda: torch.zeros(12, 3),
        ),
    ),
    "trajectory_unet": (
        diffusers(
            "UNet1DModel",
            in_channels=14,
            out_channels=14,
            block_out_channels=(32, 64, 128, 256),
            down_block_types=("DownResnetBlock1D",) * 4,
            up_block_types=("UpResnetBlock1D",) * 3,
            mid_block_type="MidResTemporalBlock1D",
            out_block_type="OutConv1DBlock",
            time_embedding_type="positional",
            use_timestep_embedding=True,
            flip_sin_to_cos=False,
            freq_shift=1.0,
            act_fn="mish",
        ),
        positional(noisy(series(32, 14, count=8, time_axis=2)), timesteps()),
    ),
    "wan": (
        diffusers(
            "WanTransformer3DModel",
            **HEADS,
            in_channels=3,
            out_channels=3,
            text_dim=64,
            ffn_dim=256,
            num_layers=6,
        ),
        named(IMAGE, hidden_states=noisy(clips(8))),
    ),
    "unclip_prior": (
        diffusers("PriorTransformer", **HEADS, num_layers=6, embedding_dim=64, num_embeddings=12),
        named(
            hidden_states=noise(8, 64),
            timestep=timesteps(),
            proj_embedding=captions(pooled=True),
            encoder_hidden_states=captions(),
        ),
    ),
    "stable_cascade": (
        diffusers(
            "StableCascadeUNet",
            in_channels=4,
            out_channels=4,
            conditioning_dim=64,
            block_out_channels=(64, 64),
            num_attention_heads=(2, 2),
            down_num_layers_per_block=(1, 3),
            up_num_layers_per_block=(3, 1),
            clip_text_pooled_in_channels=64,
            switch_level=(False,),
        ),
        named(sample=noisy(latents(8)), timestep_ratio=timesteps(1.0), clip_text_pooled=pooled_token),
    ),
}
