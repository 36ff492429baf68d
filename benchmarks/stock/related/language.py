"""Causal, masked and sequence-to-sequence models, mixtures of experts and state-space hybrids."""

import torch

from benchmarks.stock.factories import DECODER, SEQ2SEQ, SPECIAL_TOKENS, T5, TEXT, transformers, x_transformer
from benchmarks.stock.inputs.common import BATCH, classes, named
from benchmarks.stock.inputs.text import MASK_TOKEN, VOCABULARY, text, tokens


def mentions(count=4):
    """Entities that each span two of the first words."""
    positions = torch.arange(2 * count).view(count, 2).repeat(BATCH, 1, 1)
    return {"entity_ids": tokens(count, start=32)(), "entity_position_ids": positions}


CASES = {
    # Causal
    "granite": (
        transformers(
            "GraniteForCausalLM",
            DECODER,
            embedding_multiplier=12.0,
            residual_multiplier=0.22,
            attention_multiplier=1 / 32,
            logits_scaling=8.0,
            tie_word_embeddings=True,
        ),
        text("causal"),
    ),
    "glm4": (
        transformers("Glm4ForCausalLM", DECODER, head_dim=32, pad_token_id=0, eos_token_id=2),
        text("causal", padding="left"),
    ),
    "starcoder2": (
        transformers(
            "Starcoder2ForCausalLM", DECODER | SPECIAL_TOKENS, intermediate_size=512, sliding_window=16
        ),
        text("causal", padding="right", pad=2),
    ),
    "bitnet": (transformers("BitNetForCausalLM", DECODER | SPECIAL_TOKENS), text()),
    "persimmon": (transformers("PersimmonForCausalLM", TEXT, intermediate_size=512), text("causal")),
    "x_decoder_normformer": (
        x_transformer("Decoder", attn_head_scale=True, ff_post_act_ln=True, scale_residual=True),
        tokens(),
    ),
    # Masked, and classifiers
    "esm2": (
        transformers(
            "EsmForMaskedLM",
            TEXT,
            intermediate_size=512,
            position_embedding_type="rotary",
            token_dropout=True,
            hidden_dropout_prob=0.0,
            attention_probs_dropout_prob=0.0,
            mask_token_id=MASK_TOKEN,
            pad_token_id=1,
        ),
        text("masked", padding="right", pad=1),
    ),
    "nomic_bert": (transformers("NomicBertModel", TEXT), text(padding="right")),
    "xlm": (
        transformers("XLMWithLMHeadModel", vocab_size=VOCABULARY, emb_dim=128, n_layers=6, n_heads=4),
        text("masked"),
    ),
    "luke": (
        transformers(
            "LukeForEntityClassification",
            TEXT,
            entity_vocab_size=VOCABULARY,
            entity_emb_size=32,
            num_labels=10,
        ),
        named(text(), mentions, labels=classes()),
    ),
    # Sequence to sequence
    "marian": (
        transformers(
            "MarianMTModel",
            SEQ2SEQ,
            activation_function="swish",
            scale_embedding=True,
            pad_token_id=1,
            decoder_start_token_id=1,
        ),
        text("seq2seq", padding="right", pad=1),
    ),
    "umt5": (transformers("UMT5ForConditionalGeneration", T5), text("seq2seq")),
    # Mixtures of experts
    "dbrx": (
        transformers(
            "DbrxForCausalLM",
            vocab_size=VOCABULARY,
            d_model=128,
            n_heads=4,
            n_layers=6,
            attn_config={"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 500_000.0},
            ffn_config={"hidden_size": 128, "ffn_hidden_size": 224, "moe_num_experts": 8, "moe_top_k": 2},
        ),
        text(),
    ),
    "olmoe": (
        transformers(
            "OlmoeForCausalLM",
            TEXT,
            intermediate_size=64,
            num_experts=16,
            num_experts_per_tok=2,
            eos_token_id=2,
        ),
        text("causal"),
    ),
    # State-space layers with attention
    "nemotron_h": (
        transformers(
            "NemotronHForCausalLM",
            vocab_size=VOCABULARY,
            hidden_size=128,
            intermediate_size=512,
            layers_block_type=["mamba", "mlp", "mamba", "attention", "mlp", "mamba", "mlp"],
            num_attention_heads=4,
            num_key_value_heads=2,
            head_dim=32,
            mamba_num_heads=8,
            mamba_head_dim=32,
            n_groups=2,
            ssm_state_size=16,
            chunk_size=16,
        ),
        text("causal", padding="left"),
    ),
    "bamba": (
        transformers(
            "BambaForCausalLM",
            DECODER,
            num_hidden_layers=4,
            attn_layer_indices=[2],
            mamba_n_heads=8,
            mamba_d_state=16,
            mamba_chunk_size=16,
        ),
        text(),
    ),
}
