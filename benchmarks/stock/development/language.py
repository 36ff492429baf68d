"""Causal, masked and sequence-to-sequence models, mixtures of experts, state-space and recurrent models."""

import torch
from torch import nn

from benchmarks.stock.factories import (
    DECODER,
    GPT,
    SEQ2SEQ,
    SPECIAL_TOKENS,
    T5,
    TEXT,
    plain,
    transformers,
    x_transformer,
)
from benchmarks.stock.inputs.common import named, positional
from benchmarks.stock.inputs.text import VOCABULARY, targets, text, tokens


class GruTranslator(nn.Module):
    """An encoder and a decoder of GRUs, with dot-product attention after the decoder."""

    def __init__(self, width=128):
        super().__init__()
        self.source_embedding = nn.Embedding(VOCABULARY, width)
        self.target_embedding = nn.Embedding(VOCABULARY, width)
        self.encoder = nn.GRU(width, width, 2, batch_first=True)
        self.decoder = nn.GRU(width, width, 2, batch_first=True)
        self.head = nn.Sequential(nn.Linear(2 * width, width), nn.Tanh(), nn.Linear(width, VOCABULARY))

    def forward(self, source, target):
        memory, state = self.encoder(self.source_embedding(source))
        queries, _ = self.decoder(self.target_embedding(target), state)
        context = (queries @ memory.mT).softmax(-1) @ memory
        return self.head(torch.cat([queries, context], -1))


CASES = {
    # Causal
    "gptj": (transformers("GPTJForCausalLM", GPT | SPECIAL_TOKENS, rotary_dim=16), text("causal")),
    "falcon": (
        transformers(
            "FalconForCausalLM",
            vocab_size=VOCABULARY,
            hidden_size=128,
            num_hidden_layers=8,
            num_attention_heads=4,
        ),
        text(padding="left", pad=2),
    ),
    "cohere": (transformers("CohereForCausalLM", DECODER | SPECIAL_TOKENS), text("causal", padding="left")),
    "diffllama": (transformers("DiffLlamaForCausalLM", DECODER), text()),
    "x_decoder_sandwich": (
        x_transformer("Decoder", sandwich_norm=True, alibi_pos_bias=True, attn_gate_values=True, ff_glu=True),
        tokens(),
    ),
    # Masked, and classifiers
    "convbert": (
        transformers("ConvBertForMaskedLM", TEXT, embedding_size=128),
        text("masked", padding="right", pad=1),
    ),
    "funnel": (
        transformers(
            "FunnelForSequenceClassification",
            vocab_size=VOCABULARY,
            d_model=128,
            n_head=4,
            d_head=32,
            d_inner=256,
        ),
        text("class"),
    ),
    "xlnet": (
        transformers(
            "XLNetModel", vocab_size=VOCABULARY, d_model=128, n_layer=6, n_head=4, d_inner=384, pad_token_id=0
        ),
        text(padding="left"),
    ),
    # Sequence to sequence
    "longt5": (
        transformers(
            "LongT5ForConditionalGeneration",
            T5,
            encoder_attention_type="transient-global",
            local_radius=7,
            global_block_size=4,
            decoder_start_token_id=0,
        ),
        text("seq2seq", padding="right"),
    ),
    "led": (
        transformers(
            "LEDForConditionalGeneration", SEQ2SEQ, attention_window=8, max_encoder_position_embeddings=64
        ),
        named(text(), decoder_input_ids=targets()),
    ),
    # Mixtures of experts
    "deepseek_v3": (
        transformers(
            "DeepseekV3ForCausalLM",
            TEXT,
            num_key_value_heads=4,
            moe_intermediate_size=64,
            n_routed_experts=8,
            num_experts_per_tok=2,
            n_group=2,
            topk_group=1,
            first_k_dense_replace=1,
            q_lora_rank=64,
            kv_lora_rank=32,
            qk_rope_head_dim=16,
            qk_nope_head_dim=32,
            v_head_dim=32,
        ),
        text("causal"),
    ),
    "gpt_oss": (
        transformers(
            "GptOssForCausalLM",
            DECODER,
            intermediate_size=128,
            head_dim=32,
            num_local_experts=8,
            num_experts_per_tok=2,
            sliding_window=16,
        ),
        text(),
    ),
    # State-space and recurrent
    "mamba2": (
        transformers(
            "Mamba2ForCausalLM",
            vocab_size=VOCABULARY,
            hidden_size=64,
            num_hidden_layers=6,
            num_heads=4,
            head_dim=32,
            n_groups=1,
            state_size=16,
            chunk_size=16,
        ),
        text("causal"),
    ),
    "qwen3_next": (
        transformers(
            "Qwen3NextForCausalLM",
            DECODER,
            num_hidden_layers=4,
            head_dim=32,
            linear_key_head_dim=32,
            linear_value_head_dim=32,
            linear_num_key_heads=2,
            linear_num_value_heads=4,
            num_experts=4,
            num_experts_per_tok=2,
            moe_intermediate_size=64,
            shared_expert_intermediate_size=64,
        ),
        text(),
    ),
    "gru_translator": (plain(GruTranslator), positional(tokens(count=16), tokens(16, 16, start=32))),
}
