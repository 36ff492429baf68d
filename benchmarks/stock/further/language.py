"""Causal, masked and sequence-to-sequence models, mixtures of experts and state-space hybrids."""

from benchmarks.stock.factories import (
    DECODER,
    GPT,
    SEQ2SEQ,
    SPECIAL_TOKENS,
    TEXT,
    transformers,
    x_transformer,
)
from benchmarks.stock.inputs.text import VOCABULARY, text, tokens

GEMMA = DECODER | {"num_hidden_layers": 4, "head_dim": 32, "query_pre_attn_scalar": 32}

CASES = {
    # Causal
    "gpt_neo": (
        transformers(
            "GPTNeoForCausalLM",
            SPECIAL_TOKENS,
            vocab_size=VOCABULARY,
            hidden_size=128,
            num_layers=6,
            num_heads=4,
            attention_types=[[["global", "local"], 3]],
            window_size=16,
        ),
        text("causal", padding="right", pad=2),
    ),
    "gpt_bigcode": (transformers("GPTBigCodeForCausalLM", GPT | SPECIAL_TOKENS), text()),
    "apertus": (transformers("ApertusForCausalLM", DECODER), text("causal", padding="left", pad=3)),
    "nanochat": (transformers("NanoChatForCausalLM", TEXT), text("causal")),
    "gemma3n": (
        transformers(
            "Gemma3nForCausalLM",
            DECODER,
            head_dim=32,
            sliding_window=16,
            layer_types=["sliding_attention", "full_attention"] * 3,
            num_kv_shared_layers=2,
            vocab_size_per_layer_input=VOCABULARY,
            hidden_size_per_layer_input=16,
            laurel_rank=8,
            activation_sparsity_pattern=[0.95] * 2 + [0.0] * 4,
        ),
        text("causal"),
    ),
    "x_decoder_hyper_connections": (
        x_transformer("Decoder", num_residual_streams=4, add_value_residual=True),
        tokens(),
    ),
    # Masked, and classifiers
    "mpnet": (transformers("MPNetModel", TEXT), text(padding="right", pad=1)),
    "roformer": (transformers("RoFormerForSequenceClassification", TEXT), text("class")),
    "nystromformer": (
        # With as many landmarks as tokens, it would fall back to full attention.
        transformers(
            "NystromformerForMaskedLM", TEXT, segment_means_seq_len=32, num_landmarks=8, conv_kernel_size=9
        ),
        text("masked"),
    ),
    "perceiver": (
        transformers(
            "PerceiverForMaskedLM",
            vocab_size=VOCABULARY,
            d_model=128,
            d_latents=128,
            num_latents=16,
            num_self_attends_per_block=8,
            max_position_embeddings=32,
        ),
        text("masked", padding="right"),
    ),
    # Sequence to sequence
    "pegasus_x": (
        transformers("PegasusXForConditionalGeneration", SEQ2SEQ, block_size=8, num_global_tokens=4),
        text("seq2seq"),
    ),
    "t5gemma": (
        transformers("T5GemmaForConditionalGeneration", encoder=GEMMA, decoder=GEMMA, vocab_size=VOCABULARY),
        text("seq2seq", padding="right"),
    ),
    # Mixtures of experts
    "longcat_flash": (
        transformers(
            "LongcatFlashForCausalLM",
            vocab_size=VOCABULARY,
            hidden_size=128,
            num_layers=3,
            num_hidden_layers=6,
            num_attention_heads=4,
            ffn_hidden_size=256,
            expert_ffn_hidden_size=64,
            n_routed_experts=8,
            zero_expert_num=4,
            moe_topk=2,
            q_lora_rank=64,
            kv_lora_rank=32,
            qk_rope_head_dim=16,
            qk_nope_head_dim=32,
            head_dim=16,
            v_head_dim=32,
        ),
        text(),
    ),
    "minimax": (
        transformers(
            "MiniMaxForCausalLM", DECODER, intermediate_size=128, num_local_experts=4, block_size=16
        ),
        text("causal"),
    ),
    # State-space layers with attention
    "falcon_h1": (
        transformers(
            "FalconH1ForCausalLM",
            DECODER,
            num_hidden_layers=4,
            mamba_d_ssm=128,
            mamba_n_heads=4,
            mamba_d_state=16,
            mamba_chunk_size=16,
        ),
        text("causal", padding="left"),
    ),
    "zamba2": (
        transformers(
            "Zamba2ForCausalLM",
            vocab_size=VOCABULARY,
            hidden_size=64,
            num_hidden_layers=6,
            num_attention_heads=4,
            layers_block_type=["mamba", "mamba", "hybrid"] * 2,
            n_mamba_heads=4,
            mamba_d_state=16,
            chunk_size=16,
            adapter_rank=8,
        ),
        text(),
    ),
}
