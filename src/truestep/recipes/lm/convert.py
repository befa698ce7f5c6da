"""Converts the built-in model and its character vocabulary to transformers classes."""

from typing import Any

import torch
from torch import Tensor

import truestep as ts
from truestep.recipes.lm.gpt import GPT, Shape
from truestep.recipes.lm.vocabulary import Subwords, Vocabulary
from truestep.recipes.pretrained import transformers

# The built-in model's module names, mapped to transformers' names in each architecture.
_GPT2 = {
    "embed.tokens": "transformer.wte",
    "embed.positions": "transformer.wpe",
    "attention_norm": "transformer.h.{}.ln_1",
    "qkv": "transformer.h.{}.attn.c_attn",
    "mix": "transformer.h.{}.attn.c_proj",
    "mlp_norm": "transformer.h.{}.ln_2",
    "up": "transformer.h.{}.mlp.c_fc",
    "down": "transformer.h.{}.mlp.c_proj",
    "norm": "transformer.ln_f",
    "head": "lm_head",
}
_PERSIMMON = {
    "embed.tokens": "model.embed_tokens",
    "attention_norm": "model.layers.{}.input_layernorm",
    "qkv": "model.layers.{}.self_attn.query_key_value",
    "mix": "model.layers.{}.self_attn.dense",
    "mlp_norm": "model.layers.{}.post_attention_layernorm",
    "up": "model.layers.{}.mlp.dense_h_to_4h",
    "down": "model.layers.{}.mlp.dense_4h_to_h",
    "norm": "model.final_layernorm",
    "head": "lm_head",
}


def as_transformers_model(model: GPT, shape: Shape, end: int | None) -> Any:
    """Convert to GPT-2, or to Persimmon if the design is `modern`.

    Both architectures have biases, which are left at zero since the built-in model has none.
    """
    size = {
        "vocab_size": model.head.out_features,
        "hidden_size": shape.width,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "max_position_embeddings": shape.context,
        "bos_token_id": end,
        "eos_token_id": end,
    }
    if shape.design == "gpt2":
        config = transformers().GPT2Config(**size, activation_function="gelu")
    else:
        rope = {"rope_type": "default", "rope_theta": shape.rotary_base, "partial_rotary_factor": 1}
        config = transformers().PersimmonConfig(
            **size, intermediate_size=4 * shape.width, hidden_act="gelu", rope_parameters=rope
        )
    theirs = transformers().AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            module, laid_out = _converted(name.removesuffix(".weight"), weight, shape)
            theirs.get_submodule(module).weight.copy_(laid_out)
    return theirs


def _converted(name: str, weight: Tensor, shape: Shape) -> tuple[str, Tensor]:
    names = _GPT2 if shape.design == "gpt2" else _PERSIMMON
    if name in names:
        return names[name], weight
    layer, part = name.removeprefix("block").split(".")
    if shape.design == "gpt2":
        weight = weight.t()
    elif part == "qkv":  # Persimmon stores each head's query, key and value together.
        weight = weight.view(3, shape.heads, -1, shape.width).transpose(0, 1).flatten(0, 2)
    return names[part].format(layer), weight


def as_transformers_tokenizer(vocabulary: Vocabulary) -> Any:
    if isinstance(vocabulary, Subwords):
        return vocabulary.tokenizer
    tokenizers = ts.require("tokenizers", "recipes")
    numbers = {character: index for index, character in enumerate(vocabulary.identity)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(numbers, merges=[]))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    return transformers().PreTrainedTokenizerFast(tokenizer_object=tokenizer)
