"""Speech recognition, translation and synthesis, and a language model that listens."""

from benchmarks.stock.factories import DECODER, TOWER, transformers
from benchmarks.stock.inputs.audio import spectrograms
from benchmarks.stock.inputs.common import named, noise, padded
from benchmarks.stock.inputs.text import VOCABULARY, image_prompts, targets, tokens


def frames(count=32, codebooks=8):
    """Words stand in for the codes of each frame, and noise for the backbone's state."""
    codes = tokens(codebooks, count)()
    return {"input_ids": codes, "labels": codes.clone(), "backbone_last_hidden_state": noise(count, 256)()}


CASES = {
    "lasr": (
        transformers(
            "LasrForCTC",
            encoder_config=TOWER
            | {"num_mel_bins": 80, "subsampling_conv_channels": 64, "conv_kernel_size": 8},
            vocab_size=32,
        ),
        named(padded("input_features", spectrograms(128)), labels=targets(8, vocabulary=32)),
    ),
    "seamless_m4t": (
        transformers(
            "SeamlessM4TForSpeechToText",
            vocab_size=VOCABULARY,
            hidden_size=128,
            speech_encoder_layers=3,
            speech_encoder_attention_heads=4,
            speech_encoder_intermediate_size=256,
            decoder_layers=3,
            decoder_attention_heads=4,
            decoder_ffn_dim=256,
        ),
        named(padded("input_features", spectrograms(32, 160)), labels=targets(padded=True)),
    ),
    "csm_depth_decoder": (
        transformers(
            "CsmDepthDecoderForCausalLM",
            DECODER,
            num_hidden_layers=4,
            num_codebooks=8,
            backbone_hidden_size=256,
        ),
        frames,
    ),
    "granite_speech": (
        transformers(
            "GraniteSpeechForConditionalGeneration",
            encoder_config={
                "input_dim": 160,
                "hidden_dim": 64,
                "num_layers": 4,
                "num_heads": 4,
                "dim_head": 16,
                "context_size": 15,
                "max_pos_emb": 32,
            },
            projector_config={
                "model_type": "blip_2_qformer",
                "hidden_size": 64,
                "encoder_hidden_size": 64,
                "intermediate_size": 256,
                "num_hidden_layers": 2,
                "num_attention_heads": 4,
                "cross_attention_frequency": 1,
            },
            text_config=DECODER | {"model_type": "granite", "num_hidden_layers": 4},
            audio_token_index=3,
            has_lora_adapter=False,
        ),
        named(image_prompts(3, 6), input_features=spectrograms(30, 160)),
    ),
}
