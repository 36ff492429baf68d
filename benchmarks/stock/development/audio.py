"""Speech recognition and audio classification."""

from torch import nn

from benchmarks.stock.factories import SPEECH, TOWER, plain, transformers
from benchmarks.stock.inputs.audio import spectrograms, waveforms
from benchmarks.stock.inputs.common import named, padded
from benchmarks.stock.inputs.text import VOCABULARY, targets


def m5(width=32, classes=35):
    """The classifier of raw waveforms from PyTorch's tutorial on speech commands."""
    layers = []
    shapes = [(1, width, 80, 16), (width, width, 3), (width, 2 * width, 3), (2 * width, 2 * width, 3)]
    for shape in shapes:
        layers += [nn.Conv1d(*shape), nn.BatchNorm1d(shape[1]), nn.ReLU(), nn.MaxPool1d(4)]
    return nn.Sequential(
        *layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(2 * width, classes), nn.LogSoftmax(1)
    )


CASES = {
    "sew_d": (
        transformers("SEWDForCTC", SPEECH, conv_dim=(32,) * 13, position_buckets=32),
        named(input_values=waveforms(16_000), labels=targets(8, vocabulary=32)),
    ),
    "moonshine": (
        transformers(
            "MoonshineForConditionalGeneration",
            vocab_size=VOCABULARY,
            hidden_size=128,
            intermediate_size=256,
            encoder_num_attention_heads=4,
            decoder_num_attention_heads=4,
            pad_token_id=2,
        ),
        named(padded("input_values", waveforms()), labels=targets(padded=True)),
    ),
    "parakeet": (
        transformers("ParakeetEncoder", TOWER, subsampling_conv_channels=32),
        padded("input_features", spectrograms(128)),
    ),
    "m5": (plain(m5), waveforms(16_000, channel_axis=True, std=0.15)),
}
