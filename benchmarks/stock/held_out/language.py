"""Causal, masked and sequence-to-sequence models, mixtures of experts and recurrent models."""

from benchmarks.stock.factories import DECODER, SEQ2SEQ, SPECIAL_TOKENS, TEXT, transformers, x_transformer
from benchmarks.stock.inputs.text import VOCABULARY, text, tokens

LATENT_ATTENTION = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
}

CASES = {
    # Causal
    "xglm": (
        transformers(
            "XGLMForCausalLM",
            vocab_size=VOCABULARY,
            d_model=128,
            ffn_dim=512,
            num_layers=6,
            attention_heads=4,
        ),
        text("causal", padding="right", pad=1),
    ),
    "nemotron": (transformers("NemotronForCausalLM", DECODER, intermediate_size=512), text("causal")),
    "exaone4": (
        transformers("Exaone4ForCausalLM", DECODER, num_hidden_layers=8, sliding_window=16),
        text("causal", padding="left"),
    ),
    "doge": (transformers("DogeForCausalLM", DECODER), text("causal")),
    "minicpm3": (
        transformers("MiniCPM3ForCausalLM", TEXT | LATENT_ATTENTION, q_lora_rank=48),
        text(),
    ),
    "x_encoder_realformer": (x_transformer("Encoder", pre_norm=False, residual_attn=True), tokens()),
    # Masked, and classifiers
    "longformer": (
        transformers("LongformerForMaskedLM", TEXT, num_hidden_layers=4, attention_window=16),
        text("masked", padding="right", pad=1),
    ),
    "rembert": (
        transformers("RemBertForMaskedLM", TEXT, input_embedding_size=32, output_embedding_size=192),
        text("masked"),
    ),
    "xmod": (
        transformers("XmodForSequenceClassification", TEXT, default_language="en_XX"),
        text("class", padding="right", pad=1),
    ),
    "megatron_bert": (transformers("MegatronBertModel", TEXT), text()),
    # Sequence to sequence
    "blenderbot": (
        transformers("BlenderbotForConditionalGeneration", SEQ2SEQ, encoder_layers=2, decoder_layers=8),
        text("seq2seq", padding="right"),
    ),
    "m2m_100": (transformers("M2M100ForConditionalGeneration", SEQ2SEQ), text("seq2seq")),
    # Mixtures of experts
    "phimoe": (
        transformers("PhimoeForCausalLM", DECODER, intermediate_size=128, num_local_experts=8),
        text("causal"),
    ),
    "afmoe": (
        transformers(
            "AfmoeForCausalLM",
            DECODER,
            head_dim=32,
            moe_intermediate_size=64,
            num_experts=8,
            num_experts_per_tok=2,
            num_shared_experts=1,
            sliding_window=16,
        ),
        text(),
    ),
    # State-space layers and linear attention
    "falcon_mamba": (
        transformers("FalconMambaForCausalLM", vocab_size=VOCABULARY, hidden_size=64, num_hidden_layers=4),
        text("causal", padding="left", length=16),
    ),
    "kimi_linear": (
        transformers(
            "KimiLinearForCausalLM",
            TEXT | LATENT_ATTENTION | SPECIAL_TOKENS,
            num_hidden_layers=4,
            layer_types=["linear_attention"] * 3 + ["full_attention"],
            linear_head_dim=8,
            linear_num_heads=1,
            moe_intermediate_size=64,
            num_local_experts=8,
            num_experts_per_tok=2,
            pad_token_id=0,
        ),
        text("causal", length=16),
    ),
}
