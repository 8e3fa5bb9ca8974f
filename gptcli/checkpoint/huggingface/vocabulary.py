"""A model's tokenizer and chat template, which transformers spreads over as many as eight files."""

import json
import os
import re
from pathlib import Path
from typing import Any

import tokenizers

from gptcli.checkpoint.huggingface import files
from gptcli.checkpoint.limits import LARGEST_SIZE, refusing_bad_tokenizer
from gptcli.checkpoint.reading import read_text
from gptcli.errors import InputError, notes
from gptcli.tokenizer.base import END_OF_TEXT
from gptcli.tokenizer.huggingface import HubTokenizer
from gptcli.tokenizer.quick import cached_tokenizer

_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")
_ADDED_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


def read_tokenizer(
    folder: Path, config: dict[str, Any], source: str, base: HubTokenizer | None = None
) -> HubTokenizer:
    """The folder's tokenizer. `base` supplies what an adapter's folder lacks."""
    settings = files.read_json(folder / files.SPECIAL_TOKENS)
    settings |= files.read_json(folder / files.TOKENIZER_CONFIG)
    if settings.get("auto_map"):
        raise InputError(
            f"{source} needs code of its own (auto_map in {files.TOKENIZER_CONFIG}), which gptcli never runs."
        )
    generation = files.read_json(folder / files.GENERATION_CONFIG)
    ends = (generation or config).get("eos_token_id") if base is None else generation.get("eos_token_id")
    if base is not None:
        settings = settings or base.roles
        ends = sorted(base.stop_ids) if ends is None else ends
    stop_ids = [token for token in (ends if isinstance(ends, list) else [ends]) if type(token) is int]
    names = [files.TOKENIZER] if os.path.lexists(folder / files.TOKENIZER) else files.OLD_TOKENIZER
    with refusing_bad_tokenizer(f"{source}: cannot use {', '.join(names)} or {files.TOKENIZER_CONFIG}"):
        if files.TOKENIZER in names:
            definition = read_text(folder / files.TOKENIZER)
        else:
            definition = base.definition if base else _definition_from_merges(folder, settings)
        roles, rows = _named_roles(settings), config.get("vocab_size") or LARGEST_SIZE
        tokenizer = cached_tokenizer(definition, roles, stop_ids)
        if tokenizer.vocab_size > rows:
            definition = _without_control_tokens_from(rows, definition)
            tokenizer = cached_tokenizer(definition, roles, stop_ids)
        if missing := _missing_added_tokens(tokenizer, folder, settings):
            definition = _with_added_tokens(definition, missing, rows, source)
            tokenizer = cached_tokenizer(definition, roles, stop_ids)
    # Qwen3 and GPT-2 give some of these by id alone.
    tokenizer.default_role("bos_token", config.get("bos_token_id"))
    for token in stop_ids:
        tokenizer.default_role("eos_token", token)
    pad = (config | generation).get("pad_token_id")
    if type(pad) is int and 0 <= pad < tokenizer.vocab_size:
        tokenizer.pad_id = pad
    elif base is not None and tokenizer.pad_id is None:
        tokenizer.pad_id = base.pad_id
    return tokenizer


def read_chat_template(folder: Path) -> tuple[str | None, str]:
    """The template, if there is one, and the name of its file.

    As in transformers, the one named `tool_use` renders a chat with tools. It is joined with the default one,
    so that runs and exports need to keep only one template.
    """
    paths = {"default": files.CHAT_TEMPLATE, "tool_use": files.TOOL_TEMPLATE}
    paths = {name: path for name, path in paths.items() if os.path.lexists(folder / path)}
    named: dict[Any, Any] = {name: read_text(folder / path) for name, path in paths.items()}
    if not named:
        stored = files.read_json(folder / files.TOKENIZER_CONFIG).get("chat_template")
        listed = stored if isinstance(stored, list) else [{"name": "default", "template": stored}]
        named = {str(entry.get("name")): entry.get("template") for entry in listed if isinstance(entry, dict)}
    found = [text for name in ("tool_use", "default") if isinstance(text := named.get(name), str)]
    return joined_templates(found), " or ".join(paths.values()) or files.TOKENIZER_CONFIG


def joined_templates(templates: list[str]) -> str | None:
    """One template that renders as the first does if there are tools, and otherwise as any second one does.

    Jinja drops a template's last line break. It also drops the line break after a tag and the indent before
    one, so each branch starts on a new line and ends with an empty expression.
    """
    if len(templates) < 2:
        return next(iter(templates), None)
    first, second = (re.sub(r"\r?\n\Z", "", text) + "{{ '' }}" for text in templates)
    return "{% if tools %}\n" + first + "{% else %}\n" + second + "{% endif %}"


def _named_roles(settings: dict[str, Any]) -> dict[str, str]:
    return {role: _spelling(settings[role]) for role in _ROLES if settings.get(role)}


def _spelling(token: str | dict[str, Any]) -> str:
    spelling = token.get("content") if isinstance(token, dict) else token
    if not isinstance(spelling, str):
        raise ValueError(f"{token!r:.80} is not a token")
    return spelling


def _definition_from_merges(folder: Path, settings: dict[str, Any]) -> str:
    """Build a tokenizer.json from vocab.json and merges.txt, which older GPT-2 folders have instead."""
    if not str(kind := settings.get("tokenizer_class") or "GPT2").startswith("GPT2"):
        raise ValueError(f"{files.TOKENIZER_CONFIG} names {kind}, which needs a {files.TOKENIZER}")
    if settings.get("add_bos_token"):
        raise ValueError(f"add_bos_token needs a {files.TOKENIZER}")
    vocabulary, merges = (folder / name for name in files.OLD_TOKENIZER)
    ids = files.read_json(vocabulary)
    # Writing a definition out takes time and memory for every id up to the largest.
    if not all(0 <= token < LARGEST_SIZE for token in ids.values()):
        raise ValueError(f"{vocabulary.name} has an id that is negative or above {LARGEST_SIZE:,}")
    if (count := read_text(merges).count("\n")) < 0.75 * (len(ids) - 256):  # a merge makes each longer token
        notes.warning(f"{merges} may be cut short: it has {count:,} merges for {len(ids):,} tokens.")
    backend = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(str(vocabulary), str(merges)))
    prefix_space = bool(settings.get("add_prefix_space"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    backend.decoder = tokenizers.decoders.ByteLevel()
    special = [END_OF_TEXT, *map(_spelling, settings.get("additional_special_tokens") or [])]
    backend.add_special_tokens([text for text in special if backend.token_to_id(text) is not None])
    return backend.to_str()


def _without_control_tokens_from(first: int, definition: str) -> str:
    """Drop the control tokens from this id on. Small Gemma 3 models have no row for the image token."""
    parsed = json.loads(definition)
    parsed["added_tokens"] = [t for t in parsed["added_tokens"] if t["id"] < first or not t["special"]]
    return json.dumps(parsed, ensure_ascii=False)


def _missing_added_tokens(
    tokenizer: HubTokenizer, folder: Path, settings: dict[str, Any]
) -> dict[int, tokenizers.AddedToken]:
    """The added tokens, by id, that the other files declare and the tokenizer lacks or has otherwise."""
    extra = settings.get("additional_special_tokens") or settings.get("extra_special_tokens") or []
    special = {
        *_named_roles(settings).values(),
        *map(_spelling, extra.values() if isinstance(extra, dict) else extra),
    }
    if (described := settings.get("added_tokens_decoder")) is None:  # an older folder
        listed = files.read_json(folder / files.ADDED_TOKENS)
        described = {
            token: {"content": text} for text, token in listed.items() if token not in tokenizer.added_tokens
        }
    missing = {}
    for token, entry in described.items():
        fields = {name: entry[name] for name in _ADDED_TOKEN_FIELDS if name in entry}
        fields |= {"special": True} if entry["content"] in special else {}
        present = tokenizer.added_tokens.get(int(token))
        if present is None or any(getattr(present, name) != value for name, value in fields.items()):
            missing[int(token)] = tokenizers.AddedToken(**fields)
    return missing


def _with_added_tokens(
    definition: str, added: dict[int, tokenizers.AddedToken], rows: int, source: str
) -> str:
    """The definition with these tokens added. As in transformers, each new one gets the next free id."""
    backend = tokenizers.Tokenizer.from_str(definition)
    size, left_out = backend.get_vocab_size(), []
    for _, token in sorted(added.items()):
        is_new = backend.token_to_id(token.content) is None
        if is_new and size >= rows:
            left_out.append(token.content)
        else:
            size += is_new
            backend.add_tokens([token])
    if left_out:
        notes.warning(
            f"{source}: these added tokens are read as plain text, since the model has no embedding for "
            f"them: {', '.join(left_out):.200}."
        )
    return backend.to_str()
