"""Factories that import their library only when they are called, and the sizes that models share."""

import copy
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmarks.stock.inputs.text import VOCABULARY

# Sizes, in the spellings of transformers' configurations.
ENCODER = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 6, "num_attention_heads": 4}
TOWER = ENCODER | {"num_hidden_layers": 4}
TEXT = ENCODER | {"vocab_size": VOCABULARY}
DECODER = TEXT | {"num_key_value_heads": 2}
GPT = {"vocab_size": VOCABULARY, "n_embd": 128, "n_layer": 6, "n_head": 4}
ENCODER_DECODER = {
    "d_model": 128,
    "encoder_layers": 4,
    "decoder_layers": 4,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 256,
    "decoder_ffn_dim": 256,
}
SEQ2SEQ = ENCODER_DECODER | {"vocab_size": VOCABULARY}
T5 = {"vocab_size": VOCABULARY, "d_model": 128, "d_kv": 32, "d_ff": 256, "num_layers": 4, "num_heads": 4}
PATCHES = {"image_size": 64, "patch_size": 16}
SPEECH = ENCODER | {"conv_dim": (32,) * 7, "num_conv_pos_embeddings": 32}
# For models whose default special tokens lie outside the small vocabulary.
SPECIAL_TOKENS = {"bos_token_id": 1, "eos_token_id": 2}


@dataclass(frozen=True)
class Factory:
    library: str
    build: Callable[[], Any]

    def __call__(self):
        return self.build()


def _argument(value):
    # Constructors may change the lists and dicts that they are given.
    return value() if isinstance(value, Factory) else copy.deepcopy(value)


def call(path, /, *args, **keywords):
    """Calls the class or function with this dotted name. Arguments that are factories are built first."""

    def build():
        module, _, name = path.rpartition(".")
        constructor = pkgutil.resolve_name(f"{module}:{name}")
        return constructor(*map(_argument, args), **{key: _argument(v) for key, v in keywords.items()})

    return Factory(path.partition(".")[0], build)


def timm(name, /, **keywords):
    return call("timm.create_model", name, **keywords)


def torchvision(name, /, **keywords):
    return call(f"torchvision.models.{name}", **keywords)


def smp(name, /, **keywords):
    return call(f"segmentation_models_pytorch.{name}", encoder_weights=None, classes=5, **keywords)


def monai(name, /, **keywords):
    return call(f"monai.networks.nets.{name}", **keywords)


def diffusers(name, /, **keywords):
    return call(f"diffusers.{name}", **keywords)


def geometric(name, /, *args, **keywords):
    return call(f"torch_geometric.nn.models.{name}", *args, **keywords)


def transformers(name, sizes=None, /, **settings):
    """A model of transformers, from a configuration with these sizes and settings."""

    def build():
        model = pkgutil.resolve_name(f"transformers:{name}")
        return model(model.config_class(**copy.deepcopy((sizes or {}) | settings)))

    return Factory("transformers", build)


def x_transformer(layers, /, **keywords):
    """A language model of x-transformers, with `layers` "Decoder" or "Encoder"."""
    stack = call(f"x_transformers.{layers}", dim=128, depth=6, heads=4, attn_dim_head=32, **keywords)
    return call("x_transformers.TransformerWrapper", num_tokens=VOCABULARY, max_seq_len=64, attn_layers=stack)


def box(*shape, low=-1.0, high=1.0, dtype="float32"):
    return call("gymnasium.spaces.Box", low, high, shape, dtype)


def discrete(count):
    return call("gymnasium.spaces.Discrete", count)


def policy(name, observation_space, action_space, /, *, part=None, **keywords):
    """A policy of Stable-Baselines3, or the network in its attribute `part`."""
    whole = call(f"stable_baselines3.{name}", observation_space, action_space, lambda _: 3e-4, **keywords)
    return Factory(whole.library, lambda: (getattr(whole(), part) if part else whole()).train())


def plain(constructor, /, *args, **keywords):
    """A model that needs only PyTorch."""
    return Factory("torch", lambda: constructor(*args, **keywords))
