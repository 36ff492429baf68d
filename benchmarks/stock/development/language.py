"""Causal, masked and sequence-to-sequence models, mixtures of experts, state-space and recurrent models."""

import torch
from torch import nn

from benchmarks.stock.factories import (
    DECODER,
    ENCODER,
    GPT,
    SEQ2SEQ,
    SPECIAL_TOKENS,
    T5,
    TEXT,
    plain,
    transformers,
    x_transformer,
)
from benchmarks.stock.inputs.common import named, padded, positional
from benchmarks.stock.inputs.text import MASK_TOKEN, VOCABULARY, targets, text, tokens


class WordLanguageModel(nn.Module):
    """The LSTM of PyTorch's word-language-model example, with its initialisation. Time is on axis 0."""

    def __init__(self, width=200, dropout=0.2):
        super().__init__()
        self.drop = nn.Dropout(dropout)
        self.encoder = nn.Embedding(VOCABULARY, width)
        self.rnn = nn.LSTM(width, width, 2, dropout=dropout)
        self.decoder = nn.Linear(width, VOCABULARY)
        nn.init.uniform_(self.encoder.weight, -0.1, 0.1)
        nn.init.uniform_(self.decoder.weight, -0.1, 0.1)
        nn.init.zeros_(self.decoder.bias)

    def forward(self, ids):
        states, _ = self.rnn(self.drop(self.encoder(ids)))
        return self.decoder(self.drop(states)).view(-1, VOCABULARY).log_softmax(1)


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
    "llama_left_padded": (
        transformers("LlamaForCausalLM", DECODER, pad_token_id=0),
        text("causal", padding="left"),
    ),
    "gpt2": (
        transformers("GPT2LMHeadModel", GPT | SPECIAL_TOKENS, n_layer=12),
        text("causal", padding="right", pad=2),
    ),
    "gpt_neox": (transformers("GPTNeoXForCausalLM", TEXT), text()),
    "bloom": (
        transformers("BloomForCausalLM", vocab_size=VOCABULARY, hidden_size=128, n_layer=6, n_head=4),
        text(padding="left", pad=3),
    ),
    "qwen3": (transformers("Qwen3ForCausalLM", DECODER, head_dim=32), text("causal")),
    "gemma2": (transformers("Gemma2ForCausalLM", DECODER, head_dim=32, query_pre_attn_scalar=32), text()),
    "phi": (transformers("PhiForCausalLM", TEXT), text("causal")),
    "olmo2": (transformers("Olmo2ForCausalLM", DECODER, eos_token_id=2), text()),
    "x_decoder_rotary": (x_transformer("Decoder", rotary_pos_emb=True, rotary_emb_dim=32), tokens()),
    "gptj": (transformers("GPTJForCausalLM", GPT | SPECIAL_TOKENS, rotary_dim=16), text("causal")),
    "cohere": (transformers("CohereForCausalLM", DECODER | SPECIAL_TOKENS), text("causal", padding="left")),
    "diffllama": (transformers("DiffLlamaForCausalLM", DECODER), text()),
    "x_decoder_sandwich": (
        x_transformer("Decoder", sandwich_norm=True, alibi_pos_bias=True, attn_gate_values=True, ff_glu=True),
        tokens(),
    ),
    "openai_gpt": (transformers("OpenAIGPTLMHeadModel", GPT), text("causal")),
    "ctrl": (transformers("CTRLLMHeadModel", GPT, dff=384), text("causal", padding="right")),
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
    "bitnet": (transformers("BitNetForCausalLM", DECODER | SPECIAL_TOKENS), text()),
    "persimmon": (transformers("PersimmonForCausalLM", TEXT, intermediate_size=512), text("causal")),
    "x_decoder_normformer": (
        x_transformer("Decoder", attn_head_scale=True, ff_post_act_ln=True, scale_residual=True),
        tokens(),
    ),
    # Masked, and classifiers
    "bert": (transformers("BertForMaskedLM", TEXT, num_hidden_layers=12), text("masked", padding="right")),
    "roberta": (
        transformers("RobertaForSequenceClassification", TEXT),
        text("class", padding="right", pad=1),
    ),
    "deberta": (
        transformers(
            "DebertaV2ForMaskedLM",
            TEXT,
            relative_attention=True,
            position_buckets=32,
            pos_att_type=["p2c", "c2p"],
            position_biased_input=False,
        ),
        text("masked"),
    ),
    "albert": (transformers("AlbertModel", TEXT, embedding_size=32, num_hidden_layers=12), text()),
    "modernbert": (
        transformers(
            "ModernBertForMaskedLM", TEXT | SPECIAL_TOKENS, pad_token_id=0, cls_token_id=1, sep_token_id=2
        ),
        text(),
    ),
    "fnet": (
        transformers("FNetForMaskedLM", vocab_size=VOCABULARY, hidden_size=128, intermediate_size=512),
        text("masked"),
    ),
    "x_encoder_macaron": (
        x_transformer("Encoder", macaron=True, rel_pos_bias=True),
        padded("x", tokens(), "mask", dtype=torch.bool),
    ),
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
    # Sequence to sequence
    "t5": (
        transformers("T5ForConditionalGeneration", T5, decoder_start_token_id=0),
        text("seq2seq", padding="right"),
    ),
    "bart": (transformers("BartForConditionalGeneration", SEQ2SEQ), text("seq2seq")),
    "pegasus": (
        transformers("PegasusForConditionalGeneration", SEQ2SEQ),
        named(text(), decoder_input_ids=targets()),
    ),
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
    "mixtral": (transformers("MixtralForCausalLM", DECODER, intermediate_size=128), text("causal")),
    "switch_transformer": (
        transformers(
            "SwitchTransformersForConditionalGeneration",
            T5,
            num_decoder_layers=4,
            num_sparse_encoder_layers=2,
            num_sparse_decoder_layers=2,
            num_experts=4,
            decoder_start_token_id=0,
        ),
        text("seq2seq"),
    ),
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
    "minimax": (
        transformers(
            "MiniMaxForCausalLM", DECODER, intermediate_size=128, num_local_experts=4, block_size=16
        ),
        text("causal"),
    ),
    # State-space and recurrent
    "mamba": (
        transformers("MambaForCausalLM", vocab_size=VOCABULARY, hidden_size=64, num_hidden_layers=6),
        text("causal", length=24),
    ),
    "jamba": (
        transformers("JambaForCausalLM", DECODER, hidden_size=64, intermediate_size=128, num_experts=4),
        text(padding="left", length=24),
    ),
    "rwkv": (
        transformers("RwkvForCausalLM", vocab_size=VOCABULARY, hidden_size=128, num_hidden_layers=6),
        text("causal"),
    ),
    "recurrent_gemma": (transformers("RecurrentGemmaForCausalLM", TEXT, num_key_value_heads=1), text()),
    "lstm_language_model": (plain(WordLanguageModel), lambda: tokens(35, 20)().T.contiguous()),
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
