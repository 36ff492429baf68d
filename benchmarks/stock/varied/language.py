"""Causal, masked and sequence-to-sequence models, mixtures of experts, recurrent and convolutional models."""

from benchmarks.stock.factories import DECODER, ENCODER, GPT, TEXT, transformers, x_transformer
from benchmarks.stock.inputs.text import VOCABULARY, text, tokens

CASES = {
    # Causal
    "openai_gpt": (transformers("OpenAIGPTLMHeadModel", GPT), text("causal")),
    "ctrl": (transformers("CTRLLMHeadModel", GPT, dff=384), text("causal", padding="right")),
    "mpt": (
        transformers("MptForCausalLM", vocab_size=VOCABULARY, d_model=128, n_layers=6, n_heads=4),
        text(padding="left"),
    ),
    "reformer": (
        transformers(
            "ReformerModelWithLMHead",
            vocab_size=VOCABULARY,
            hidden_size=128,
            feed_forward_size=256,
            num_attention_heads=4,
            attention_head_size=32,
            axial_pos_shape=(4, 8),
            axial_pos_embds_dim=(32, 96),
            local_attn_chunk_length=8,
            lsh_attn_chunk_length=8,
            num_buckets=4,
            is_decoder=True,
        ),
        text("causal"),
    ),
    "x_decoder_talking_heads": (
        x_transformer(
            "Decoder",
            attn_pre_talking_heads=True,
            attn_post_talking_heads=True,
            attn_num_mem_kv=4,
            use_scalenorm=True,
            ff_relu_squared=True,
        ),
        tokens(),
    ),
    # Masked, and classifiers
    "mobilebert": (
        transformers(
            "MobileBertForMaskedLM", TEXT, intermediate_size=128, embedding_size=32, intra_bottleneck_size=32
        ),
        text("masked", padding="right"),
    ),
    "big_bird": (
        # With 44 tokens or fewer, it would fall back to full attention.
        transformers("BigBirdForMaskedLM", TEXT, block_size=4, num_random_blocks=3),
        text("masked", length=64),
    ),
    "canine": (
        transformers(
            "CanineForSequenceClassification",
            ENCODER,
            num_hash_buckets=1024,
            max_position_embeddings=1024,
            local_transformer_stride=16,
        ),
        text("class", padding="right", length=64),
    ),
    "squeezebert": (transformers("SqueezeBertModel", TEXT, embedding_size=128), text()),
    # Sequence to sequence
    "prophetnet": (
        transformers(
            "ProphetNetForConditionalGeneration",
            vocab_size=VOCABULARY,
            hidden_size=128,
            num_encoder_layers=4,
            num_decoder_layers=4,
            num_encoder_attention_heads=4,
            num_decoder_attention_heads=4,
            encoder_ffn_dim=256,
            decoder_ffn_dim=256,
        ),
        text("seq2seq", padding="right"),
    ),
    # Mixtures of experts
    "llama4": (
        transformers(
            "Llama4ForCausalLM",
            DECODER,
            head_dim=32,
            intermediate_size=128,
            intermediate_size_mlp=384,
            num_local_experts=4,
            interleave_moe_layer_step=2,
        ),
        text("causal"),
    ),
    "jetmoe": (
        transformers(
            "JetMoeForCausalLM",
            vocab_size=VOCABULARY,
            hidden_size=128,
            intermediate_size=128,
            num_hidden_layers=6,
            num_key_value_heads=2,
            kv_channels=32,
        ),
        text(),
    ),
    # Recurrent and convolutional
    "xlstm": (
        transformers(
            "xLSTMForCausalLM",
            vocab_size=VOCABULARY,
            hidden_size=128,
            num_hidden_layers=6,
            num_heads=4,
            chunk_size=16,
            mode="train",
            use_cache=False,
        ),
        text("causal"),
    ),
    "lfm2": (
        transformers("Lfm2ForCausalLM", DECODER, full_attn_idxs=[2, 5]),
        text("causal", padding="left"),
    ),
}
