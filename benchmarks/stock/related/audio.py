"""Speech recognition and synthesis, audio classification and a language model that listens."""

from benchmarks.stock.factories import DECODER, SPEECH, TOWER, transformers
from benchmarks.stock.inputs.audio import spectrograms, waveforms
from benchmarks.stock.inputs.common import BATCH, classes, named, padded
from benchmarks.stock.inputs.text import VOCABULARY, image_prompts, targets, text, tokens

CODEBOOKS = 9


def audio_prompts(frames=64):
    """Clips, and text that starts with a placeholder for every four of their frames."""
    prompts = image_prompts(3, frames // 4)()
    return prompts | {
        "attention_mask": prompts["input_ids"].new_ones(prompts["input_ids"].shape),
        "input_features": spectrograms(frames, time_axis=2)(),
        "feature_attention_mask": prompts["input_ids"].new_ones(BATCH, frames),
    }


def codes(length=24):
    """Words stand in for a codec's codes. The labels have a row for each codebook of each clip."""
    rows = tokens(length + 1, BATCH * CODEBOOKS)()
    frames = rows.unflatten(0, (BATCH, CODEBOOKS)).mT
    return {"decoder_input_ids": frames[:, :-1].contiguous(), "labels": rows[:, 1:].clone()}


CASES = {
    "w2v_bert": (
        transformers(
            "Wav2Vec2BertForCTC", TOWER, intermediate_size=512, vocab_size=32, ctc_loss_reduction="mean"
        ),
        named(padded("input_features", spectrograms(48, 160)), labels=targets(8, padded=True, vocabulary=32)),
    ),
    "sew": (
        transformers(
            "SEWForSequenceClassification",
            SPEECH,
            conv_dim=(8,) + (16,) * 4 + (32,) * 4 + (64,) * 4,
            num_labels=10,
        ),
        named(input_values=waveforms(16_000), labels=classes()),
    ),
    "qwen2_audio": (
        transformers(
            "Qwen2AudioForConditionalGeneration",
            audio_config={
                "model_type": "qwen2_audio_encoder",
                "num_mel_bins": 80,
                "d_model": 64,
                "encoder_layers": 4,
                "encoder_attention_heads": 4,
                "encoder_ffn_dim": 256,
                "max_source_positions": 32,
            },
            text_config=DECODER | {"model_type": "qwen2"},
            audio_token_index=3,
        ),
        audio_prompts,
    ),
    "dia": (
        transformers(
            "DiaForConditionalGeneration",
            encoder_config=TOWER
            | {
                "hidden_size": 64,
                "intermediate_size": 256,
                "num_key_value_heads": 4,
                "head_dim": 32,
                "vocab_size": VOCABULARY,
            },
            decoder_config=TOWER
            | {
                "intermediate_size": 512,
                "num_key_value_heads": 1,
                "head_dim": 32,
                "cross_num_attention_heads": 4,
                "cross_num_key_value_heads": 4,
                "cross_head_dim": 32,
                "cross_hidden_size": 64,
            },
        ),
        named(text(padding="right"), codes),
    ),
}
