"""Reading an adapter in the layout of the PEFT library, without that library."""

import math
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Literal

import pydantic
import safetensors
import tokenizers

from gptcli.checkpoint.adapters import Adapters, Base
from gptcli.checkpoint.contents import Checkpoint
from gptcli.checkpoint.huggingface import files, peft_variants, tensors
from gptcli.checkpoint.huggingface.generation import with_generation_config
from gptcli.checkpoint.huggingface.peft_variants import Change
from gptcli.checkpoint.huggingface.vocabulary import read_chat_template, read_tokenizer
from gptcli.checkpoint.limits import refusing_bad_tokenizer
from gptcli.checkpoint.weights import Weights, entries, load_tensors
from gptcli.errors import InputError, notes
from gptcli.model.architecture import Architecture
from gptcli.model.lora_targets import AdapterSpec, Projection, block_projections
from gptcli.tokenizer.base import Tokenizer
from gptcli.tokenizer.huggingface import HubTokenizer

PREFIX = "base_model.model."  # before the name that a layer has in transformers
BASE_HASH = "base_weights_sha256"  # in the metadata of the tensors' file, as PEFT warns of unknown settings

# What follows a layer's name in the name of a tensor: which of the layer's tensors it changes, and how.
_TENSOR_SUFFIXES = {
    "lora_A.weight": ("weight", "a"),
    "lora_B.weight": ("weight", "b"),
    "lora_embedding_A": ("weight", "a"),
    "lora_embedding_B": ("weight", "b"),
    "lora_B.bias": ("bias", "shift"),
    "lora_magnitude_vector": ("weight", "magnitude"),
    "lora_magnitude_vector.weight": ("weight", "magnitude"),
    "trainable_tokens_delta": ("weight", "tokens"),
    "weight": ("weight", "base"),  # or "whole", under `modules_to_save`
    "bias": ("bias", "base"),
}
_WRAPPERS = r"(?:\.(?:base_layer|token_adapter|original_module|modules_to_save)){0,4}"
_TENSOR = re.compile(rf"(.+?)({_WRAPPERS})\.({'|'.join(map(re.escape, _TENSOR_SUFFIXES))})")
# Settings that switch on something that cannot be merged into the base's tensors.
_UNSUPPORTED = {
    *("layer_replication", "target_parameters", "alora_invocation_tokens"),
    *("use_qalora", "use_bdlora", "arrow_config", "kasa_config"),
}
# These only say which tensors there are, or how they were trained.
_IGNORED_SETTINGS = {
    *("auto_mapping", "ensure_weight_tying", "eva_config", "exclude_modules", "fan_in_fan_out"),
    *("inference_mode", "layers_pattern", "layers_to_transform", "megatron_core", "peft_version"),
    *("qalora_group_size", "rank_pattern", "r", "target_modules"),
    *("bias", "lora_bias", "modules_to_tie", "target_modules_to_tie", "use_dora"),
}


class PeftConfig(pydantic.BaseModel, defer_build=True):
    peft_type: Literal["LORA"] | None = "LORA"
    task_type: Literal["CAUSAL_LM"] | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None
    lora_alpha: pydantic.FiniteFloat = 8
    alpha_pattern: dict[str, pydantic.FiniteFloat] | None = None
    use_rslora: bool = False
    lora_dropout: float = 0.0
    modules_to_save: list[str] | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None
    init_lora_weights: Literal[True, False, "gaussian", "eva", "orthogonal"] = True  # others change the base


class PeftAdapter:
    """An adapter's folder. A tokenizer, template or generation config in it replaces the base's own."""

    def __init__(self, folder: Path, source: str) -> None:
        self._folder, self.source = folder, source
        self._config = _read_config(folder, source)
        self._tensors = entries(load_tensors(folder / files.ADAPTER_WEIGHTS))
        with safetensors.safe_open(folder / files.ADAPTER_WEIGHTS, "numpy") as file:
            sha256 = (file.metadata() or {}).get(BASE_HASH)  # if gptcli exported it
        self.base = Base(self._config.base_model_name_or_path or "", sha256)

    def check_revision(self) -> None:
        """Refuse an adapter for another revision of a Hub model than the main one, which is all we fetch."""
        base, revision = self.base.name, self._config.revision or "main"
        if revision != "main" and not os.path.isdir(base) and files.hub_model_folder(base).name != revision:  # noqa: PTH112
            raise InputError(
                f"{self.source} was made for revision {revision:.60} of {base}. Fetch that with `hf download "
                f"{base} --revision {revision:.60} --local-dir BASE`. Then: -m BASE --adapter {self.source}"
            )

    def merged_into(self, base: Checkpoint, name: str = "") -> Checkpoint:
        """The base with this adapter merged in. If `base` is a copy, `name` names the original."""
        changes, source = self._changes(base.arch), self.source
        record = Base(name or base.source, self.base.sha256, base.adapters is not None)
        if adapters := _as_plain_lora(changes, base.arch, record, self._config.lora_dropout):
            model = base.with_adapters(adapters, source)
        else:
            base.check_can_merge(source)
            adapters = Adapters(record, {}, Weights(), is_plain=False)
            model = replace(peft_variants.merged(base, changes, source), adapters=adapters)
        template, template_file = read_chat_template(self._folder)
        if template is not None:
            model = replace(model, chat_template=template, chat_template_file=template_file)
        model = replace(model, source=source, tokenizer=self.tokenizer(base.tokenizer, model.arch))
        model.check()  # its tokenizer may have more tokens than the base
        return with_generation_config(model, self._folder, source)

    def architecture(self, of_base: Architecture) -> Architecture:
        return peft_variants.resized(of_base, self._changes(of_base))

    def tokenizer(self, of_base: Tokenizer, arch: Architecture) -> Tokenizer:
        base = of_base if isinstance(of_base, HubTokenizer) else None
        own = [files.TOKENIZER, *([files.TOKENIZER_CONFIG, files.GENERATION_CONFIG] if base else [])]
        if not any((self._folder / name).is_file() for name in own):
            return of_base
        ids = {"bos_token_id": of_base.start_id, "eos_token_id": sorted(of_base.stop_ids)}
        return read_tokenizer(self._folder, ids | {"vocab_size": arch.vocab_size}, self.source, base)

    def _changes(self, arch: Architecture) -> dict[str, Change]:
        """The adapter's tensors, by transformers' name for the tensor that they change."""
        config, source, changes = self._config, self.source, dict[str, Change]()
        copied = tuple(config.modules_to_save or ())
        for key, tensor in self._tensors.items():
            if not (match := _TENSOR.fullmatch(key.removeprefix(PREFIX).replace(".default", ""))):
                raise InputError(f"{source}: the tensor {key:.200} is of a kind that is not implemented.")
            layer, wrappers, (kind, part) = match[1], match[2], _TENSOR_SUFFIXES[match[3]]
            is_copy = "modules_to_save" in wrappers if wrappers else layer.endswith(copied)
            part = "whole" if part == "base" and is_copy else part
            change = changes.setdefault(tensors.full_name(f"{layer}.{kind}", arch), Change())
            change.parts[part] = tensor
            if part == "a":
                rank = max((*tensor.shape, 1)[0], 1)
                divisor = math.sqrt(rank) if config.use_rslora else rank
                change.scale = _alpha(config, layer, source) / divisor
            elif part == "tokens":
                change.tokens = _trained_tokens(config, layer)
        for name, change in changes.items():
            if ("a" in change.parts) != ("b" in change.parts):
                raise InputError(f"{source}: the adapter of {name:.200} has only one of lora_A and lora_B.")
            if "shift" in change.parts:
                change.scale = changes.get(name.removesuffix("bias") + "weight", change).scale
        if not changes:
            raise InputError(f"{source}: {files.ADAPTER_WEIGHTS} holds no adapters.")
        return changes


def module_names(arch: Architecture) -> dict[str, tuple[int, Projection]]:
    """Every layer that may have an adapter, by its name in transformers: its block and its projection."""
    blocks = "transformer.h" if arch.family == "gpt2" else "model.layers"
    return {
        f"{blocks}.{block}.{one.name}": (block, one)
        for block in range(arch.layers)
        for one in block_projections(arch, arch.mixer(block))
    }


def _read_config(folder: Path, source: str) -> PeftConfig:
    """The adapter's settings. An unsupported adapter is refused here, before its base is fetched."""
    stored = files.read_json(folder / files.ADAPTER_CONFIG)
    known = _IGNORED_SETTINGS | PeftConfig.model_fields.keys()
    others = [key for key, value in stored.items() if value and key not in known]
    refused = [key for key in others if key in _UNSUPPORTED]
    try:
        config = PeftConfig.model_validate(stored)
    except pydantic.ValidationError as error:
        refused.append(str(error.errors()[0]["loc"][0]))
    if refused:
        raise InputError(
            f"{source}: {files.ADAPTER_CONFIG} has {refused[0]}: {stored[refused[0]]!s:.80}, which gptcli "
            "does not implement. Merge it with PEFT's merge_and_unload, and name the merged model."
        )
    files.require(files.file_names(folder), [files.ADAPTER_WEIGHTS], source)
    if others:
        notes.warning(f"{source}: these settings are unknown, and ignored: {', '.join(others):.200}.")
    return config


def _as_plain_lora(
    changes: dict[str, Change], arch: Architecture, base: Base, dropout: float
) -> Adapters | None:
    """The changes as `Adapters`, or None if they are more than LoRA's two matrices in the blocks."""
    places, specs, weights = module_names(arch), {}, Weights()
    for tensor, change in changes.items():
        if (name := tensor.removesuffix(".weight")) not in places or change.parts.keys() != {"a", "b"}:
            return None
        block, one = places[name]
        specs[name] = AdapterSpec(f"blocks.{block}.{one.layer}", one.start, one.stop, change.scale)
        weights.update({f"{name}.{part}": matrix for part, matrix in change.parts.items()})
    return Adapters(base, specs, weights, dropout)


def _trained_tokens(config: PeftConfig, layer: str) -> list[int]:
    tokens = config.trainable_token_indices or []
    if isinstance(tokens, list):
        return tokens
    return next((ids for name, ids in tokens.items() if layer.endswith(name)), [])


def _alpha(config: PeftConfig, layer: str, source: str) -> float:
    """A layer's alpha. The keys of `alpha_pattern` are regular expressions for the end of its name.

    The engine of `tokenizers` matches them, since it gives up on one that would backtrack without end.
    """
    for pattern, alpha in (config.alpha_pattern or {}).items():
        with refusing_bad_tokenizer(f"{source}: cannot use {pattern!r:.80} in alpha_pattern"):
            whole_name = tokenizers.Regex(rf"\A(.*\.)?({pattern})\z")
            if not tokenizers.normalizers.Replace(whole_name, "").normalize_str(layer):
                return alpha
    return config.lora_alpha
