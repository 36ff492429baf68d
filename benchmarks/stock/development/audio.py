"""Speech recognition and synthesis, audio classification, vocoders and codecs."""

from torch import nn

from benchmarks.stock.factories import (
    ENCODER,
    SEQ2SEQ,
    SPECIAL_TOKENS,
    SPEECH,
    TOWER,
    diffusers,
    plain,
    transformers,
)
from benchmarks.stock.inputs.audio import spectrograms, waveforms
from benchmarks.stock.inputs.common import BATCH, IGNORED, classes, named, noise, padded, padding_mask
from benchmarks.stock.inputs.diffusion import captions
from benchmarks.stock.inputs.text import VOCABULARY, targets, text, tokens

CODEBOOKS = 4


def m5(width=32, classes=35):
    """The classifier of raw waveforms from PyTorch's tutorial on speech commands."""
    layers = []
    shapes = [(1, width, 80, 16), (width, width, 3), (width, 2 * width, 3), (2 * width, 2 * width, 3)]
    for shape in shapes:
        layers += [nn.Conv1d(*shape), nn.BatchNorm1d(shape[1]), nn.ReLU(), nn.MaxPool1d(4)]
    return nn.Sequential(
        *layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(2 * width, classes), nn.LogSoftmax(1)
    )


def aligned_speech(length=16, duration=4):
    """Padded phonemes of equal durations, with their frames, pitches and energies."""
    real = padding_mask(length)()
    silent = real.repeat_interleave(duration, 1)[..., None] == 0
    pitch, energy = real[..., None] * noise(2, BATCH, length, 1)()
    return {
        "input_ids": real * tokens(length, vocabulary=78)(),
        "attention_mask": real,
        "spectrogram_labels": spectrograms(length * duration)().masked_fill(silent, IGNORED),
        "duration_labels": real * duration,
        "pitch_labels": pitch,
        "energy_labels": energy,
    }


CASES = {
    "wav2vec2": (
        transformers("Wav2Vec2ForCTC", SPEECH, feat_extract_norm="layer", do_stable_layer_norm=True),
        named(padded("input_values", waveforms(16_000)), labels=targets(8, padded=True, vocabulary=32)),
    ),
    "hubert": (transformers("HubertModel", SPEECH), waveforms(16_000)),
    "wavlm": (
        transformers("WavLMForSequenceClassification", SPEECH, num_labels=10),
        named(input_values=waveforms(16_000), labels=classes()),
    ),
    "wav2vec2_conformer": (
        transformers("Wav2Vec2ConformerModel", SPEECH, num_hidden_layers=4),
        waveforms(16_000),
    ),
    "whisper": (
        transformers(
            "WhisperForConditionalGeneration",
            SEQ2SEQ | SPECIAL_TOKENS,
            max_source_positions=32,
            pad_token_id=2,
            decoder_start_token_id=1,
        ),
        named(input_features=spectrograms(time_axis=2), labels=targets()),
    ),
    "speech_to_text": (
        transformers("Speech2TextForConditionalGeneration", SEQ2SEQ, conv_channels=128),
        named(padded("input_features", spectrograms()), labels=targets(padded=True)),
    ),
    "spectrogram_transformer": (
        transformers("ASTForAudioClassification", ENCODER, max_length=64, num_mel_bins=80, num_labels=10),
        spectrograms(),
    ),
    "oobleck_codec": (
        diffusers(
            "AutoencoderOobleck",
            encoder_hidden_size=16,
            decoder_channels=16,
            decoder_input_channels=8,
            audio_channels=1,
            downsampling_ratios=[2, 4, 4],
            channel_multiples=[1, 2, 4],
        ),
        waveforms(1024, channel_axis=True, std=0.15),
    ),
    "sew_d": (
        transformers("SEWDForCTC", SPEECH, conv_dim=(32,) * 13, position_buckets=32),
        named(input_values=waveforms(16_000), labels=targets(8, vocabulary=32)),
    ),
    "parakeet": (
        transformers("ParakeetEncoder", TOWER, subsampling_conv_channels=32),
        padded("input_features", spectrograms(128)),
    ),
    "m5": (plain(m5), waveforms(16_000, channel_axis=True, std=0.15)),
    "speecht5": (
        transformers(
            "SpeechT5ForTextToSpeech",
            vocab_size=VOCABULARY,
            hidden_size=128,
            encoder_layers=4,
            decoder_layers=4,
            encoder_attention_heads=4,
            decoder_attention_heads=4,
            encoder_ffn_dim=256,
            decoder_ffn_dim=256,
            speech_decoder_prenet_units=64,
            speech_decoder_postnet_units=64,
            speaker_embedding_dim=32,
        ),
        named(text(padding="right", pad=1), speaker_embeddings=noise(BATCH, 32), labels=spectrograms()),
    ),
    "hifigan": (transformers("SpeechT5HifiGan", upsample_initial_channel=64), spectrograms(8)),
    "musicgen": (
        transformers(
            "MusicgenForCausalLM",
            vocab_size=VOCABULARY,
            hidden_size=128,
            ffn_dim=384,
            num_hidden_layers=6,
            num_attention_heads=4,
            num_codebooks=CODEBOOKS,
            pad_token_id=0,
            bos_token_id=0,
        ),
        # Words stand in for a codec's codes, with a row for each codebook of each clip.
        named(input_ids=tokens(count=BATCH * CODEBOOKS), encoder_hidden_states=captions(128)),
    ),
    "descript_codec": (  # returns only the quantiser's loss, which does not reach the decoder
        transformers(
            "DacModel",
            encoder_hidden_size=8,
            decoder_hidden_size=64,
            downsampling_ratios=(2, 4, 8),
            n_codebooks=CODEBOOKS,
            codebook_size=64,
        ),
        waveforms(2048, channel_axis=True, std=0.15),
    ),
    "fastspeech2": (
        transformers(
            "FastSpeech2ConformerModel",
            hidden_size=64,
            encoder_linear_units=128,
            decoder_linear_units=128,
            speech_decoder_postnet_units=64,
            duration_predictor_channels=64,
            energy_predictor_channels=64,
            pitch_predictor_channels=64,
        ),
        aligned_speech,
    ),
    "univnet": (
        transformers("UnivNetModel", model_hidden_channels=16, num_mel_bins=80),
        named(input_features=spectrograms(8), noise_sequence=noise(BATCH, 8, 64)),
    ),
    "data2vec_xvector": (
        transformers(
            "Data2VecAudioForXVector",
            ENCODER,
            conv_dim=(32,) * 7,
            tdnn_dim=(64, 64, 64, 64, 192),
            xvector_output_dim=64,
            num_labels=10,
        ),
        named(input_values=waveforms(16_000), labels=classes()),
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
}
