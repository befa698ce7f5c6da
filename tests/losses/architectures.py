"""Tiny transformers models with no dropout, and a ragged batch of five samples for each task."""

import pytest
import torch

import truestep as ts

transformers = pytest.importorskip("transformers")

LENGTHS = (9, 2, 6, 4, 7)
SMALL = {
    "vocab_size": 32, "hidden_size": 16, "d_model": 16, "n_embd": 16, "embedding_size": 16,
    "intermediate_size": 16, "d_ff": 16, "ffn_dim": 16, "encoder_ffn_dim": 16,
    "decoder_ffn_dim": 16, "word_embed_proj_dim": 16, "hidden_dim": 16, "pooler_hidden_size": 16,
    "num_hidden_layers": 2, "num_layers": 2, "encoder_layers": 1, "decoder_layers": 1,
    "num_decoder_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2,
    "encoder_attention_heads": 2, "decoder_attention_heads": 2, "head_dim": 8, "d_kv": 8,
    "rotary_dim": 4, "max_position_embeddings": 64, "sliding_window": 4,
    "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8, "num_experts": 4,
    "num_local_experts": 4, "n_routed_experts": 4, "num_experts_per_tok": 2,
    "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 4,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1,
    "image_size": 8, "patch_size": 4, "encoder_stride": 4, "decoder_hidden_size": 16,
    "decoder_intermediate_size": 16, "decoder_num_attention_heads": 2,
    "decoder_num_hidden_layers": 1, "conv_dim": (8,), "conv_stride": (4,), "conv_kernel": (4,),
    "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "mask_time_prob": 0.0,
    "num_mel_bins": 4, "max_source_positions": 8,
}  # fmt: skip


def build(name, **changes):
    kind = getattr(transformers, name)
    defaults = kind.config_class()
    settings = {key: value for key, value in SMALL.items() if _can_set(defaults, key)}
    for key, value in defaults.to_dict().items():
        if "drop" in key and isinstance(value, float):
            settings[key] = 0.0
    torch.manual_seed(0)
    return kind(kind.config_class(**settings | changes)).train()


def _can_set(config, key):
    return hasattr(config, key) and not isinstance(getattr(type(config), key, None), property)


def samples_for(task):
    torch.manual_seed(1)
    return [_sample(task, length) for length in LENGTHS]


def collate_for(task):
    has_tokens = "input_ids" in _sample(task, 3)
    return ts.TokenCollator() if has_tokens else torch.utils.data.default_collate


def _sample(task, length):
    tokens = torch.randint(3, 32, (length,))
    padded_text = torch.randint(3, 32, (10,)).masked_fill(torch.arange(10) >= length, -100)
    image, sound, label = torch.randn(3, 8, 8), torch.randn(160), torch.tensor(length % 2)
    return {
        "tokens": {
            "input_ids": tokens,
            "labels": tokens.masked_fill(torch.arange(length) < 3, -100),
        },
        "tags": {"input_ids": tokens, "labels": tokens % 2},
        "translation": {"input_ids": tokens, "labels": torch.randint(3, 32, (11 - length,))},
        "class": {"input_ids": tokens, "labels": label},
        "number": {"input_ids": tokens, "labels": torch.randn(())},
        "multi-label": {"input_ids": tokens, "labels": (torch.rand(2) < 0.5).float()},
        # The softmax over positions includes the padding, so these all have one width.
        "span": {
            "input_ids": padded_text.clamp(min=0),
            "start_positions": 0,
            "end_positions": length - 1,
        },
        "transcript": {"input_values": sound, "labels": padded_text},
        "spectrogram": {"input_features": torch.randn(4, 16), "labels": padded_text},
        "sound class": {"input_values": sound, "labels": label},
        "image class": {"pixel_values": image, "labels": label},
        "masked image": {"pixel_values": image, "bool_masked_pos": torch.arange(4) < length // 3},
        "shuffled patches": {"pixel_values": image, "noise": torch.rand(4)},
        "segments": {"pixel_values": image, "labels": torch.where(image[0] > 1, 255, label)},
    }[task]
