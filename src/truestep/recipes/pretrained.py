"""Hugging Face models for recipes: loading, LoRA and export."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import torch
from pydantic import Field

import truestep as ts
from truestep.errors import nearest
from truestep.recipes.base import Source
from truestep.utils.settings import PositiveFloat, PositiveInt

_DEFAULT_CONTEXT = 2048


class LoraSettings(ts.Settings):
    """Train low-rank adapters, and leave the model's own weights frozen."""

    rank: PositiveInt = 8
    alpha: PositiveFloat = 16
    dropout: float = Field(default=0.0, ge=0, lt=1)
    targets: list[str] | str = "all-linear"
    """The names of the modules to adapt, or a regular expression."""
    merge: bool = False
    """Export the whole model with the adapters folded in, in place of the adapters alone."""


class HubModel(ts.Settings):
    """The part of a `model` section that names a Hugging Face model."""

    name: Source | None = None
    """A name on the hub, or a folder."""
    pretrained: bool = True
    """False takes the architecture alone, with new weights."""
    config: dict[str, Any] = Field(default_factory=dict)
    """Changes to the model's configuration. Without `name`, all of it, with its `model_type`."""
    tokenizer: Source | None = None
    """The default is the model's own."""
    attention: str | None = None
    """The attention implementation, such as `sdpa` or `eager`."""
    frozen_dtype: Literal["fp32", "bf16"] = "fp32"
    """With LoRA, how the frozen weights are held."""
    lora: LoraSettings | None = None


def transformers() -> ModuleType:
    module = ts.require("transformers", "recipes")
    module.logging.disable_progress_bar()
    return module


def load_tokenizer(settings: HubModel) -> Any:
    name = settings.tokenizer or settings.name
    if name is None:
        raise ts.UsageError("model.name is not set. Name a Hugging Face model or a folder.")
    with loading(f"the tokenizer of {name!r}"):
        tokenizer = transformers().AutoTokenizer.from_pretrained(name)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def load_model(settings: HubModel, auto_class: str, lora_task: str | None, **config: Any) -> Any:
    """Build the model, in training mode, with fp32 trainable weights.

    `auto_class` is a name such as "AutoModelForCausalLM", `lora_task` one of peft's task types,
    and `config` what the recipe itself sets in the configuration, such as `num_labels`.
    """
    auto = getattr(transformers(), auto_class)
    half = settings.lora is not None and settings.frozen_dtype == "bf16"
    options: dict[str, Any] = {"dtype": torch.bfloat16 if half else torch.float32}
    if settings.attention is not None:
        options["attn_implementation"] = settings.attention
    with loading(f"the model {settings.name or settings.config.get('model_type')!r}"):
        options["config"] = _configuration(settings, config)
        if settings.name is not None and settings.pretrained:
            new_head = "id2label" in config
            model = auto.from_pretrained(settings.name, ignore_mismatched_sizes=new_head, **options)
        else:
            model = auto.from_config(**options)
    if settings.lora is not None:
        model = _with_lora(model, settings.lora, lora_task)
    return model.train()


def token_settings(settings: HubModel, tokenizer: Any) -> dict[str, Any]:
    """What a configuration that is not the tokenizer's own must know about it."""
    if settings.name is not None and (settings.pretrained or settings.tokenizer is None):
        return {}
    names = ("bos_token_id", "eos_token_id", "pad_token_id")
    return {"vocab_size": len(tokenizer), **{name: getattr(tokenizer, name) for name in names}}


def context_of(model: Any, tokenizer: Any, max_length: int | None) -> int:
    """The most tokens that the model takes. Refuses a tokenizer or a length that it cannot."""
    config = model.config.get_text_config()
    if len(tokenizer) > config.vocab_size:
        raise ts.UsageError(
            f"The tokenizer has {len(tokenizer):,} tokens, and the model only "
            f"{config.vocab_size:,}. Use the model's own, or set model.pretrained=false."
        )
    limit: int | None = getattr(config, "max_position_embeddings", None)
    if limit is None:  # Relative positions set no limit.
        return max_length or min(tokenizer.model_max_length, _DEFAULT_CONTEXT)
    if (max_length or 0) > limit:
        raise ts.UsageError(f"data.max_length={max_length} is more than the model's {limit:,}.")
    return limit


def export_model(settings: HubModel, model: Any, tokenizer: Any, folder: Path) -> None:
    """Write what `from_pretrained` loads: the model or its adapter, and the tokenizer."""
    if settings.lora is not None and (settings.lora.merge or not _has_base(settings, model)):
        model = model.merge_and_unload()
    model.save_pretrained(folder)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)


def _has_base(settings: HubModel, model: Any) -> bool:
    """Whether an adapter alone could find the weights that it was trained on. No new head can."""
    return settings.name is not None and settings.pretrained and model.can_generate()


def _configuration(settings: HubModel, from_recipe: dict[str, Any]) -> Any:
    auto, changes = transformers().AutoConfig, dict(settings.config)
    if settings.name is not None:
        plain = auto.from_pretrained(settings.name)
    elif "model_type" in changes:
        plain = auto.for_model(changes.pop("model_type"))
    else:
        raise ts.UsageError("Set model.name, or model.config.model_type to build a new model.")
    for key in changes:
        # transformers itself would keep a misspelt key and never read it.
        if not hasattr(plain, key) and not key.endswith("_token_id"):
            hint = nearest(key, plain.to_dict())
            raise ts.UsageError(f"model.config: {plain.model_type} has no setting {key!r}. {hint}")
    if settings.name is None:
        return auto.for_model(plain.model_type, **(from_recipe | changes))
    plain.update(from_recipe | changes)
    return plain


def _with_lora(model: Any, lora: LoraSettings, task: str | None) -> Any:
    peft = ts.require("peft", "recipes")
    transposed = any(isinstance(m, transformers().pytorch_utils.Conv1D) for m in model.modules())
    config = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=lora.targets,
        fan_in_fan_out=transposed,
        task_type=task,
    )
    with loading("model.lora"):
        model = peft.get_peft_model(model, config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return model


@contextlib.contextmanager
def loading(what: str) -> Iterator[None]:
    """Turn the library's complaint about a name, a file or a setting into one line."""
    try:
        yield
    except ts.TruestepError:
        raise
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0][:400]
        raise ts.UsageError(f"Cannot load {what}: {reason}") from None
