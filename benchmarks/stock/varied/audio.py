"""Speech synthesis, a vocoder, music generation and a codec."""

from benchmarks.stock.factories import transformers
from benchmarks.stock.inputs.audio import spectrograms, waveforms
from benchmarks.stock.inputs.common import BATCH, named, noise
from benchmarks.stock.inputs.diffusion import captions
from benchmarks.stock.inputs.text import VOCABULARY, text, tokens

CODEBOOKS = 4

CASES = {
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
}
