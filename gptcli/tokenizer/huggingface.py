"""A pretrained model's own tokenizer, run by the `tokenizers` library as its tokenizer.json describes."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import takewhile
from typing import Any

import tokenizers

from gptcli.errors import InputError, notes
from gptcli.tokenizer.base import Tokenizer
from gptcli.tokenizer.bpe import unspell

SPACE_MARKER = "▁"  # how SentencePiece spells a space
BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")  # and a byte of a character that it has no token for

_SURROGATE = re.compile("[\ud800-\udfff]")
_SENTENCEPIECE_DECODERS = {"Replace", "ByteFallback", "Fuse", "Strip", "Metaspace"}


class HubTokenizer(Tokenizer):
    """A Hugging Face BPE, over bytes (GPT-2, Llama 3, Qwen) or SentencePiece's characters (Llama 2)."""

    kind = "huggingface"

    def __init__(self, definition: str, roles: dict[str, str], stop_ids: Iterable[int] = ()) -> None:
        """`definition` is the text of tokenizer.json, and `roles` is like {"eos_token": "</s>"}.

        Raises ValueError for a definition that is damaged or of another kind.
        """
        self.definition = definition
        self._backend = build_backend(definition)
        vocabulary: dict[str, int] = self._backend.get_vocab()
        self.roles = {role: spelling for role, spelling in roles.items() if spelling in vocabulary}
        self.added_tokens: dict[int, tokenizers.AddedToken] = self._backend.get_added_tokens_decoder()
        self.control_tokens = {
            added.content: token for token, added in self.added_tokens.items() if added.special
        } | {spelling: vocabulary[spelling] for spelling in self.roles.values()}
        self._with_control_tokens(self._backend)
        self._read_roles()
        # Only exports use it. A model's generation_config.json may name another.
        self.pad_id = self.control_tokens[self.roles["pad_token"]] if "pad_token" in self.roles else None
        self.byte_level = self._is_byte_level()
        self.pieces = self._pieces(vocabulary)
        self.spans_words = self._spans_words()
        self._stop_ids = frozenset(token for token in stop_ids if 0 <= token < self.vocab_size)
        self._noted_unknown = False
        if max(self.prompt_prefix, default=0) >= self.vocab_size:
            raise ValueError("it begins a text with an id that is not in its vocabulary")

    def default_role(self, role: str, token: object) -> None:
        """Assign a role, such as "eos_token", to the control token with this id, unless it is taken."""
        for spelling, control in self.control_tokens.items():
            if control == token:
                self.roles.setdefault(role, spelling)
        self._read_roles()

    @property
    def stop_ids(self) -> frozenset[int]:
        return super().stop_ids | self._stop_ids

    @cached_property
    def prompt_prefix(self) -> list[int]:
        probe = self._backend.encode(next(filter(None, self.pieces), b"").decode(errors="replace"))
        return probe.ids[: len(list(takewhile(lambda origin: origin is None, probe.sequence_ids)))]

    @property
    def lead_in(self) -> list[int]:
        """A line break for Granite, which predicts a whole text badly if end-of-text is its first token."""
        is_granite = "<|start_of_role|>" in self.control_tokens and not self.prompt_prefix
        return self.encode("\n") if is_granite else []

    def steps(self, stage: str) -> list[dict[str, Any]]:
        """The settings of each step of the "normalizer", "pre_tokenizer" or "decoder"."""
        part = getattr(self._backend, stage)
        return [] if part is None else list(_flattened(json.loads(part.__getstate__())))

    @cached_property
    def space_prefix(self) -> str:
        """The prefix-space rule: "never", "first", or "always" (after control tokens too)."""
        for step in self.steps("normalizer") + self.steps("pre_tokenizer"):
            if step["type"] == "Prepend" or step.get("add_prefix_space"):
                return "always"
            if step["type"] == "Metaspace":
                return step["prepend_scheme"]
        return "never"

    @cached_property
    def control_names(self) -> dict[int, str]:
        return {token: spelling for spelling, token in self.control_tokens.items()}

    def encode_segment(self, text: str, *, first: bool) -> list[int]:
        text = without_surrogates(text)
        try:
            ids = self._ids(text, continuing=not first and self.space_prefix != "never")
        except Exception as error:  # a vocabulary may treat what it cannot spell as an error
            raise InputError(
                f"This model's vocabulary cannot spell {self._unknown_character(text) or error}."
            ) from error
        except BaseException as error:  # a panic, as when its pattern backtracks too much
            if type(error).__name__ != "PanicException":
                raise
            raise InputError(f"This model's tokenizer fails on this text: {error}.") from error
        # Usually, though, the library drops or replaces it and says nothing.
        if not self._noted_unknown and (unknown := self._unknown_character(text)):
            notes.warning(
                f"This model's vocabulary cannot spell {unknown}, "
                "so the model does not see such characters as they are written."
            )
            self._noted_unknown = True
        return ids

    def to_json(self) -> dict[str, Any]:
        return {
            "type": "huggingface",
            "definition": self.definition,
            "roles": self.roles,
            "stop_ids": sorted(self._stop_ids),
            "pad_id": self.pad_id,
        }

    def _ids(self, text: str, *, continuing: bool) -> list[int]:
        backend = self._continuing_backend if continuing else self._whole_backend
        return backend.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def _with_control_tokens(self, backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
        """Make each added token that has a role a special one, so that its spelling stays text."""
        if newly_special := [
            tokenizers.AddedToken(spelling, special=True)
            for spelling, token in self.control_tokens.items()
            if token in self.added_tokens and not self.added_tokens[token].special
        ]:
            backend.add_special_tokens(newly_special)
        return backend

    def _read_roles(self) -> None:
        ids = {role: self.control_tokens[spelling] for role, spelling in self.roles.items()}
        self.end_id = ids.get("eos_token")
        self.start_id = ids.get("bos_token", self.end_id)

    def _is_byte_level(self) -> bool:
        model = self._backend.model
        if not isinstance(model, tokenizers.models.BPE):
            raise ValueError(f"its model is {type(model).__name__}, and only BPE is implemented")
        for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
            if getattr(model, option):
                raise ValueError(f"its option {option} is not implemented")
        if any(
            step["type"] == "ByteLevel" for step in self.steps("normalizer") + self.steps("pre_tokenizer")
        ):
            return True
        if unknown := {step["type"] for step in self.steps("decoder")} - _SENTENCEPIECE_DECODERS:
            raise ValueError(f"its decoder {min(unknown)} is not implemented")
        return False

    def _spans_words(self) -> bool:
        """Whether tokens can span words, read from the definition so that it survives an export."""
        splitter = self._backend.pre_tokenizer
        if splitter is not None and len(splitter.pre_tokenize_str("of the")) > 1:
            return False
        # SentencePiece splits nothing either, but by default learns no such token.
        learned = (piece for token, piece in enumerate(self.pieces) if token not in self.added_tokens)
        return self.byte_level or any(piece and b" " in piece.lstrip() for piece in learned)

    def _pieces(self, vocabulary: dict[str, int]) -> list[bytes | None]:
        largest = max(vocabulary.values(), default=-1)
        if not 0 <= largest < 16 * len(vocabulary):
            raise ValueError(f"it has {len(vocabulary)} tokens, with ids up to {largest}")
        marked = any(step["type"] in ("Replace", "Metaspace") for step in self.steps("decoder"))
        pieces: list[bytes | None] = [None] * (largest + 1)
        for spelling, token in vocabulary.items():
            if spelling in self.control_tokens:
                pieces[token] = b""
            elif self.byte_level and token not in self.added_tokens:
                pieces[token] = _byte_level_piece(spelling)
            elif byte := BYTE_TOKEN.fullmatch(spelling):
                pieces[token] = bytes.fromhex(byte[1])
            else:
                pieces[token] = (spelling.replace(SPACE_MARKER, " ") if marked else spelling).encode()
        return pieces

    @cached_property
    def _whole_backend(self) -> tokenizers.Tokenizer:
        """The backend with all tokens and merges, which a `QuickTokenizer` builds only on demand."""
        return self._backend

    @cached_property
    def _continuing_backend(self) -> tokenizers.Tokenizer:
        """The same tokenizer for the middle of a text, where no space is to be put first."""
        definition = json.loads(self._whole_backend.to_str())
        for step in (*_flattened(definition["normalizer"]), *_flattened(definition["pre_tokenizer"])):
            if step["type"] == "Prepend":
                step["prepend"] = ""
            elif step["type"] == "Metaspace":
                step["prepend_scheme"] = "never"
            elif "add_prefix_space" in step:
                step["add_prefix_space"] = False
        return build_backend(json.dumps(definition))

    @cached_property
    def _short_pieces(self) -> set[bytes]:
        return {piece for piece in self.pieces if piece and len(piece) <= 4}

    @cached_property
    def _ascii_is_known(self) -> bool:
        # Single bytes come early in a vocabulary, so this is far quicker than building a set.
        return all(bytes([byte]) in self.pieces for byte in (ord("\n"), *range(0x20, 0x7F)))

    def _unknown_character(self, text: str) -> str | None:
        """Name a character of `text` for which there is no token, and no token for each byte."""
        if self._ascii_is_known and text.isascii() and text.replace("\n", "").isprintable():
            return None
        known = self._short_pieces
        for character in sorted(set(text)):
            encoded = character.encode()
            if encoded not in known and any(bytes([byte]) not in known for byte in encoded):
                return f"{character!r} (U+{ord(character):04X})"
        return None


def without_surrogates(text: str) -> str:
    """Replace lone surrogates, which JSON or a command line can bring in but UTF-8 cannot encode."""
    return _SURROGATE.sub("\ufffd", text)


def build_backend(definition: str) -> tokenizers.Tokenizer:
    try:
        backend = tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # the library raises nothing narrower
        raise ValueError(str(error)) from error
    backend.encode_special_tokens = True  # that is, as the text they are spelled with
    backend.no_truncation()
    backend.no_padding()
    return backend


def _flattened(step: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if step is None:
        return
    if step["type"] != "Sequence":
        yield step
    for key in ("normalizers", "pretokenizers", "decoders"):
        for inner in step.get(key, ()):
            yield from _flattened(inner)


def _byte_level_piece(spelling: str) -> bytes:
    try:
        return unspell(spelling)
    except UnicodeEncodeError:  # a token that was put into the vocabulary as plain text
        return spelling.encode()
