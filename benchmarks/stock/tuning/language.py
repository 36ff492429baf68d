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
from benchmarks.stock.inputs.common import named, padded
from benchmarks.stock.inputs.text import VOCABULARY, targets, text, tokens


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
    "opt": (
        transformers(
            "OPTForCausalLM", vocab_size=VOCABULARY, hidden_size=128, ffn_dim=512, num_attention_heads=4
        ),
        text(),
    ),
    "bloom": (
        transformers("BloomForCausalLM", vocab_size=VOCABULARY, hidden_size=128, n_layer=6, n_head=4),
        text(padding="left", pad=3),
    ),
    "qwen3": (transformers("Qwen3ForCausalLM", DECODER, head_dim=32), text("causal")),
    "gemma2": (transformers("Gemma2ForCausalLM", DECODER, head_dim=32, query_pre_attn_scalar=32), text()),
    "phi": (transformers("PhiForCausalLM", TEXT), text("causal")),
    "olmo2": (transformers("Olmo2ForCausalLM", DECODER, eos_token_id=2), text()),
    "x_decoder_rotary": (x_transformer("Decoder", rotary_pos_emb=True, rotary_emb_dim=32), tokens()),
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
    # Mixtures of experts
    "mixtral": (transformers("MixtralForCausalLM", DECODER, intermediate_size=128), text("causal")),
    "qwen2_moe": (
        transformers(
            "Qwen2MoeForCausalLM",
            DECODER,
            num_experts=8,
            num_experts_per_tok=2,
            moe_intermediate_size=64,
            shared_expert_intermediate_size=128,
        ),
        text(padding="left", pad=2),
    ),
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
}
