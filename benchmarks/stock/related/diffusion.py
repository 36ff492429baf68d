"""Denoisers of latents and video."""

from benchmarks.stock.factories import diffusers
from benchmarks.stock.inputs.common import BATCH, named, padding_mask
from benchmarks.stock.inputs.diffusion import captions, latents, noisy, timesteps
from benchmarks.stock.inputs.images import clips

HEADS = {"num_attention_heads": 4, "attention_head_dim": 32}
PROMPTED = named(encoder_hidden_states=captions(), timestep=timesteps())


def image_rotations(size=4):
    """Hunyuan-DiT's rotary embedding of a square of patches."""
    from diffusers.models.embeddings import get_2d_rotary_pos_embed

    return get_2d_rotary_pos_embed(32, ((0, 0), (size, size)), (size, size), output_type="pt")


CASES = {
    "modelscope_unet": (
        diffusers(
            "UNet3DConditionModel",
            in_channels=3,
            out_channels=3,
            block_out_channels=(32, 64),
            down_block_types=("CrossAttnDownBlock3D", "DownBlock3D"),
            up_block_types=("UpBlock3D", "CrossAttnUpBlock3D"),
            layers_per_block=1,
            norm_num_groups=8,
            attention_head_dim=16,
            cross_attention_dim=64,
        ),
        named(PROMPTED, sample=noisy(clips(4))),
    ),
    "hunyuan_dit": (
        diffusers(
            "HunyuanDiT2DModel",
            **HEADS,
            in_channels=4,
            patch_size=2,
            sample_size=8,
            hidden_size=128,
            num_layers=6,
            cross_attention_dim=64,
            cross_attention_dim_t5=128,
            pooled_projection_dim=64,
            text_len=12,
            text_len_t5=12,
            use_style_cond_and_image_meta_size=False,
        ),
        named(
            PROMPTED,
            hidden_states=noisy(latents(8)),
            timestep=timesteps(1000.0),
            text_embedding_mask=padding_mask(12),
            encoder_hidden_states_t5=captions(128),
            text_embedding_mask_t5=padding_mask(12),
            image_rotary_emb=image_rotations,
        ),
    ),
    "qwen_image": (
        diffusers(
            "QwenImageTransformer2DModel",
            **HEADS,
            in_channels=16,
            out_channels=4,
            num_layers=4,
            joint_attention_dim=64,
            axes_dims_rope=(4, 14, 14),
        ),
        named(
            PROMPTED,
            hidden_states=noisy(latents(8, 16, as_tokens=True)),
            encoder_hidden_states_mask=padding_mask(12),
            timestep=timesteps(1.0),
            img_shapes=lambda: [[(1, 8, 8)] for _ in range(BATCH)],
        ),
    ),
}
