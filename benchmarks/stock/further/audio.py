"""Speech synthesis, a vocoder, speaker verification and audio embeddings."""

from benchmarks.stock.factories import ENCODER, transformers
from benchmarks.stock.inputs.audio import spectrograms, waveforms
from benchmarks.stock.inputs.common import BATCH, IGNORED, classes, named, noise, padding_mask
from benchmarks.stock.inputs.text import tokens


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
    "clap_audio": (
        transformers(
            "ClapAudioModelWithProjection",
            spec_size=64,
            num_mel_bins=32,
            window_size=2,
            patch_embeds_hidden_size=24,
            hidden_size=192,
            num_attention_heads=(1, 2, 4, 8),
            projection_dim=64,
        ),
        lambda: spectrograms(128, 32)()[:, None],
    ),
}
