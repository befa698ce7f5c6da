"""Hugging Face models for recipes: loading, LoRA and export."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, Literal

import torch
import xxhash
from pydantic import Field, PrivateAttr
from torch import nn

import truestep as ts
from truestep.errors import nearest
from truestep.recipes.base import Source
from truestep.utils.settings import PositiveFloat, PositiveInt
from truestep.utils.transformers_compat import CONFIG_ORIGIN_KEYS

_DEFAULT_CONTEXT = 2048


class LoraSettings(ts.Settings):
    """Train low-rank adapters, and leave the model's own weights frozen."""

    rank: PositiveInt = 8
    alpha: PositiveFloat = 16
    dropout: float = Field(default=0.0, ge=0, lt=1)
    targets: list[str] | str = "all-linear"
    """The names of the modules to adapt, or a regular expression."""
    merge: bool = False
    """Export the full model with the adapters merged in, instead of only the adapters."""


class HubModel(ts.Settings):
    """The part of a `model` section that names a Hugging Face model."""

    name: Source | None = None
    """A name on the hub, or a folder."""
    pretrained: bool = True
    """If False, use only the architecture, with randomly initialised weights."""
    config: dict[str, Any] = Field(default_factory=dict)
    """Overrides for the model's config. Without `name`, the whole config, with a `model_type`."""
    tokenizer: Source | None = None
    """The tokenizer's hub name or folder. The default is the model's own tokenizer."""
    attention: str | None = None
    """The attention implementation, such as `sdpa` or `eager`."""
    frozen_dtype: Literal["fp32", "bf16"] = "fp32"
    """With LoRA, the dtype of the frozen weights."""
    lora: LoraSettings | None = None

    fixed: ClassVar[tuple[str, ...]] = (
        "pretrained", "config", "frozen_dtype", "lora.rank", "lora.alpha", "lora.targets",
    )  # fmt: skip
    """The settings that a resumed run may not change."""
    _content_hashes: dict[str, str] = PrivateAttr(default_factory=dict)

    @property
    def content_hashes(self) -> dict[str, str]:
        """Hashes of the loaded config.json, weights and vocabulary. They do not depend on paths."""
        return self._content_hashes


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
    settings.content_hashes["tokenizer"] = _hash_json(tokenizer.get_vocab())
    return tokenizer


def load_model(settings: HubModel, auto_class: str, lora_task: str | None, **config: Any) -> Any:
    """Build the model, in training mode, with fp32 trainable weights.

    `auto_class` is a name such as "AutoModelForCausalLM". `lora_task` is one of peft's task types.
    `config` holds the recipe's own overrides for the model's config, such as `num_labels`.
    """
    auto = getattr(transformers(), auto_class)
    half = settings.lora is not None and settings.frozen_dtype == "bf16"
    options: dict[str, Any] = {"dtype": torch.bfloat16 if half else torch.float32}
    if settings.attention is not None:
        options["attn_implementation"] = settings.attention
    with loading(f"the model {settings.name or settings.config.get('model_type')!r}"):
        options["config"] = _configuration(settings, config)
        if settings.name is not None and settings.pretrained:
            # Let a classifier get a new head if the pretrained one has another number of classes.
            options["ignore_mismatched_sizes"] = "id2label" in config
            model, report = auto.from_pretrained(settings.name, output_loading_info=True, **options)
            new = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
            loaded = [weight for name, weight in model.named_parameters() if name not in new]
        else:
            model, loaded = auto.from_config(**options), []
        if settings.name is not None:
            settings.content_hashes["name"] = _hash_config_file(settings.name)
            settings.content_hashes["name_weights"] = _hash_weights(loaded)
    if settings.lora is not None:
        model = _with_lora(model, settings.lora, lora_task)
    return model.train()


def token_settings(settings: HubModel, tokenizer: Any) -> dict[str, Any]:
    """Config overrides that fit a new model to the tokenizer: vocabulary size and special tokens.

    Empty if the model is pretrained, or uses its own tokenizer.
    """
    if settings.name is not None and (settings.pretrained or settings.tokenizer is None):
        return {}
    names = ("bos_token_id", "eos_token_id", "pad_token_id")
    return {"vocab_size": len(tokenizer), **{name: getattr(tokenizer, name) for name in names}}


def context_of(model: Any, tokenizer: Any, max_length: int | None) -> int:
    """The model's context length. Refuses a vocabulary or a `max_length` that is too large."""
    config = model.config.get_text_config()
    if len(tokenizer) > config.vocab_size:
        raise ts.UsageError(
            f"The tokenizer has {len(tokenizer):,} tokens, and the model only "
            f"{config.vocab_size:,}. Use the model's own, or set model.pretrained=false."
        )
    limit: int | None = getattr(config, "max_position_embeddings", None)
    if limit is None:  # A model with relative position embeddings has no length limit.
        return max_length or min(tokenizer.model_max_length, _DEFAULT_CONTEXT)
    if (max_length or 0) > limit:
        raise ts.UsageError(f"data.max_length={max_length} is more than the model's {limit:,}.")
    return limit


def export_model(settings: HubModel, model: Any, tokenizer: Any, folder: Path) -> None:
    """Save the model or its LoRA adapter, and the tokenizer, for `from_pretrained` to load."""
    if settings.lora is not None and (
        settings.lora.merge or not _adapter_is_enough(settings, model)
    ):
        _untie_adapted_weights(model)
        model = model.float().merge_and_unload()  # Merge in fp32: bf16 would lose small updates.
    model.save_pretrained(folder)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)


def _adapter_is_enough(settings: HubModel, model: Any) -> bool:
    """Whether loading `model.name` gives exactly the model that the adapter was trained on."""
    if settings.name is None or not settings.pretrained or not model.can_generate():
        return False
    # Any config override changes the base model, except dropout, which only affects training.
    if any("drop" not in key for key in settings.config):
        return False
    frozen = [weight for weight in model.parameters() if not weight.requires_grad]
    return settings.content_hashes["name_weights"] == _hash_weights(frozen)


def _untie_adapted_weights(model: Any) -> None:
    """Untie the head and embedding if either has an adapter, so that merging changes only one."""
    uses: dict[nn.Parameter, list[str]] = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        if not weight.requires_grad:
            uses.setdefault(weight, []).append(name)
    tied = [name for names in uses.values() if len(names) > 1 for name in names]
    if not any(".base_layer." in name for name in tied):
        return
    for name in tied:
        owner, _, attribute = name.rpartition(".")
        copy = nn.Parameter(model.get_parameter(name).clone(), requires_grad=False)
        model.get_submodule(owner).register_parameter(attribute, copy)
    model.config.tie_word_embeddings = False
    model.config.get_text_config().tie_word_embeddings = False


def _hash_weights(weights: Iterable[torch.Tensor]) -> str:
    """Hash the weights' values, ignoring their names and order, which peft changes."""
    as_bytes = (weight.detach().cpu().flatten().view(torch.uint8).numpy() for weight in weights)
    return _hash_json(sorted(xxhash.xxh3_64_hexdigest(each.data) for each in as_bytes))


def _hash_config_file(name: str) -> str:
    """Hash config.json as written, without the defaults, which vary by transformers version."""
    values, _ = transformers().PreTrainedConfig.get_config_dict(name)
    ignored = (*CONFIG_ORIGIN_KEYS, "transformers_version")
    return _hash_json({key: value for key, value in values.items() if key not in ignored})


def _hash_json(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())


def _configuration(settings: HubModel, from_recipe: dict[str, Any]) -> Any:
    auto, changes = transformers().AutoConfig, dict(settings.config)
    if settings.name is not None:
        plain = auto.from_pretrained(settings.name)
    elif "model_type" in changes:
        plain = auto.for_model(changes.pop("model_type"))
    else:
        raise ts.UsageError("Set model.name, or model.config.model_type to build a new model.")
    for key in changes:
        # Refuse an unknown key, since transformers would silently accept and ignore a misspelt one.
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
    """Turn an error from transformers or peft into a one-line `UsageError`."""
    try:
        yield
    except ts.TruestepError:
        raise
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0][:400]
        raise ts.UsageError(f"Cannot load {what}: {reason}") from None
