"""Speech recognition, audio classification and a codec."""

from benchmarks.stock.factories import ENCODER, SEQ2SEQ, SPECIAL_TOKENS, SPEECH, diffusers, transformers
from benchmarks.stock.inputs.audio import spectrograms, waveforms
from benchmarks.stock.inputs.common import classes, named, padded
from benchmarks.stock.inputs.text import targets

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
}
