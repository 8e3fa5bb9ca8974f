"""A GGUF file's vocabulary as a tokenizer.json, which encodes text as llama.cpp does."""

from typing import Any

from gptcli.tokenizer.huggingface import SPACE_MARKER
from gptcli.tokenizer.patterns import LLAMA3_PATTERN, PHRASE_PATTERN, TIKTOKEN_PATTERNS

PREFIX = "tokenizer.ggml."
LISTS = tuple(PREFIX + name for name in ("tokens", "token_type", "scores", "merges"))

_CLITICS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?"
_SPACES = r"[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# A GGUF file cannot describe how text is split into words. It names a split that llama.cpp has built in.
# Each is a list of steps: "gpt-2", "each digit", or a pattern.
SPLITS: dict[str, tuple[str, ...]] = {
    "gpt-2": ("gpt-2",),
    "smollm": ("each digit", "gpt-2"),
    "qwen2": (_CLITICS + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+" + _SPACES,),
    "qwen35": (_CLITICS + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+" + _SPACES,),
    "llama-bpe": (LLAMA3_PATTERN,),
    "dbrx": (LLAMA3_PATTERN,),
    "gpt-4o": (TIKTOKEN_PATTERNS["o200k_base"],),
    "superbpe": (PHRASE_PATTERN,),
}
WHOLE_WORDS = "llama-bpe"  # with this split, a word that is a token is taken without any merging
_OTHER_NAMES = {
    **dict.fromkeys(("phi-2", "mpt", "olmo", "granite-docling"), "gpt-2"),
    **dict.fromkeys(("starcoder", "refact"), "smollm"),
    **dict.fromkeys(("deepseek-r1-qwen", "stablelm2"), "qwen2"),
    **dict.fromkeys(("llama3", "llama-v3", "falcon3", "lfm2"), "llama-bpe"),
    "smaug-bpe": "dbrx",
}
# For a file that names no split, as old ones and Ollama's may not.
_USUAL_SPLITS = {"gpt2": "gpt-2", "qwen2": "qwen2", "qwen3": "qwen2", "qwen35": "qwen35", "lfm2": "lfm2"}

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = range(1, 6)
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# llama.cpp stops at these even if the file does not say so.
_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>")
_LONGEST_MERGED = 256  # characters


def definition(metadata: dict[str, Any], rows: int) -> dict[str, Any]:
    """The contents of tokenizer.json, for a model with this many rows in its embedding."""
    spellings = _listed(metadata, "tokens", str)[:rows]
    types = _listed(metadata, "token_type", int, [_NORMAL] * len(spellings))[:rows]
    kind, prefixed = metadata.get(PREFIX + "model"), metadata.get(PREFIX + "add_space_prefix", True)
    if kind not in ("gpt2", "llama"):
        raise ValueError(f"its kind is {kind!r}, and only BPE (gpt2) and SentencePiece (llama) are read")
    added = []
    for token, (spelling, token_type) in enumerate(zip(spellings, types, strict=True)):
        is_special = token_type in (_UNKNOWN, _CONTROL) or (spelling in _ENDS and token_type != _UNUSED)
        if spelling and (is_special or token_type == _USER_DEFINED):
            # llama.cpp's converter spells Gemma's runs of spaces without the marker.
            is_run = kind == "llama" and not prefixed and not spelling.strip(" ")
            spellings[token] = spelling.replace(" ", SPACE_MARKER) if is_run else spelling
            flags = {"special": is_special, "normalized": is_run}
            flags |= dict.fromkeys(("single_word", "lstrip", "rstrip"), False)
            added.append({"id": token, "content": spellings[token], **flags})
    ids = {text: token for token, text in enumerate(spellings) if text and types[token] != _UNUSED}
    if kind == "gpt2":
        parts, adds_bos = _byte_level(metadata, ids)
    else:
        learned = {text: token for text, token in ids.items() if types[token] == _NORMAL}
        parts, adds_bos = _sentencepiece(metadata, ids, learned, prefixed), True
    parts["model"] |= {"type": "BPE", "vocab": ids}
    bos = metadata.get(PREFIX + "bos_token_id")
    if metadata.get(PREFIX + "add_bos_token", adds_bos) and type(bos) is int and bos in ids.values():
        single = [{"SpecialToken": {"id": "bos", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
        special = {"bos": {"id": "bos", "ids": [bos], "tokens": [spellings[bos]]}}
        parts["post_processor"] = {
            "type": "TemplateProcessing",
            "single": single,
            "pair": single,
            "special_tokens": special,
        }
    return {"version": "1.0", "added_tokens": added, **parts}


def named_tokens(metadata: dict[str, Any]) -> dict[str, str]:
    """The spellings of the tokens that have a role, such as "eos_token"."""
    spellings = _listed(metadata, "tokens", str)
    ids = {role: metadata.get(f"{PREFIX}{name}_token_id") for role, name in _ROLES.items()}
    return {role: spellings[i] for role, i in ids.items() if type(i) is int and 0 <= i < len(spellings)}


def stop_tokens(metadata: dict[str, Any]) -> list[int]:
    named = [metadata.get(f"{PREFIX}{name}_token_id") for name in ("eos", "eot", "eom")]
    known = [token for token, spelling in enumerate(_listed(metadata, "tokens", str)) if spelling in _ENDS]
    every = (*named, *known, *_listed(metadata, "eos_token_ids", int, []))
    return sorted({token for token in every if type(token) is int})


def _byte_level(metadata: dict[str, Any], ids: dict[str, int]) -> tuple[dict[str, Any], bool]:
    """The parts of a BPE over bytes, and whether it adds BOS where the file does not say."""
    name = metadata.get(PREFIX + "pre") or "default"
    name = _USUAL_SPLITS.get(metadata["general.architecture"], name) if name == "default" else name
    if (name := _OTHER_NAMES.get(name, name)) not in SPLITS:
        raise ValueError(f"it splits text as {name!r}, which is not implemented. Use the safetensors model")
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    steps = [
        {"type": "Digits", "individual_digits": True}
        if step == "each digit"
        else {"type": "Split", "pattern": {"Regex": step}, "behavior": "Isolated", "invert": False}
        for step in SPLITS[name]
        if step != "gpt-2"
    ]
    steps.append(byte_level | {"use_regex": "gpt-2" in SPLITS[name]})
    pairs = (merge.split(" ") for merge in _listed(metadata, "merges", str))
    merges = [pair for pair in pairs if "".join(pair) in ids]
    parts = {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": byte_level,
        "model": {"merges": merges, "ignore_merges": name == WHOLE_WORDS},
    }
    return parts, name == WHOLE_WORDS


def _sentencepiece(
    metadata: dict[str, Any], ids: dict[str, int], learned: dict[str, int], prefixed: bool
) -> dict[str, Any]:
    """The parts of a SentencePiece BPE, which merges the pair whose result has the highest score."""
    scores = _listed(metadata, "scores", float)
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(learned, key=lambda piece: -scores[learned[piece]])
        if len(piece) <= _LONGEST_MERGED
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    normalizers = [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARKER}]
    decoders: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": SPACE_MARKER}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if prefixed:
        normalizers.insert(0, {"type": "Prepend", "prepend": SPACE_MARKER})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"merges": merges, "byte_fallback": True},
    }


def _listed(metadata: dict[str, Any], name: str, kind: type, default: list | None = None) -> list[Any]:
    found = metadata.get(PREFIX + name, default)
    if not isinstance(found, list) or not all(type(item) is kind for item in found[:1]):
        raise ValueError(f"{PREFIX}{name} is missing, or is not a list of {kind.__name__}")
    return found
