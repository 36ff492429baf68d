"""Denoisers of latents, video and audio."""

from benchmarks.stock.factories import diffusers
from benchmarks.stock.inputs.audio import spectrograms
from benchmarks.stock.inputs.common import named, padding_mask
from benchmarks.stock.inputs.diffusion import captions, latents, noisy, timesteps
from benchmarks.stock.inputs.images import clips

HEADS = {"num_attention_heads": 4, "attention_head_dim": 32}


def pooled_token():
    return captions(pooled=True)()[:, None]


def audio_rotations():
    """Stable Audio's rotary embedding: half of each head, for 32 frames and the global token."""
    from diffusers.models.embeddings import get_1d_rotary_pos_embed

    return get_1d_rotary_pos_embed(16, 33, use_real=True, repeat_interleave_real=False)


CASES = {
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
    "lumina2": (
        diffusers(
            "Lumina2Transformer2DModel",
            sample_size=16,
            in_channels=4,
            hidden_size=96,
            num_layers=4,
            num_refiner_layers=1,
            num_attention_heads=4,
            num_kv_heads=2,
            multiple_of=32,
            axes_dim_rope=(8, 8, 8),
            cap_feat_dim=64,
        ),
        named(
            hidden_states=noisy(latents()),
            timestep=timesteps(1.0),
            encoder_hidden_states=captions(),
            encoder_attention_mask=lambda: padding_mask(12)().bool(),
        ),
    ),
    "cogvideox": (
        diffusers(
            "CogVideoXTransformer3DModel",
            **HEADS,
            in_channels=3,
            out_channels=3,
            num_layers=6,
            time_embed_dim=64,
            text_embed_dim=64,
            sample_width=8,
            sample_height=8,
            sample_frames=13,  # 4 frames after compression
            max_text_seq_length=12,
        ),
        named(
            hidden_states=noisy(clips(8, time_axis=1)), encoder_hidden_states=captions(), timestep=timesteps()
        ),
    ),
    "stable_audio": (
        diffusers(
            "StableAudioDiTModel",
            **HEADS,
            sample_size=32,
            in_channels=16,
            out_channels=16,
            num_layers=6,
            num_key_value_attention_heads=2,
            cross_attention_dim=64,
            cross_attention_input_dim=64,
            global_states_input_dim=64,
        ),
        named(
            hidden_states=noisy(spectrograms(32, 16, time_axis=2)),
            timestep=timesteps(1.0),
            encoder_hidden_states=captions(),
            global_hidden_states=pooled_token,
            rotary_embedding=audio_rotations,
        ),
    ),
}
