"""Constrained decoding: which tokens a grammar allows next. llguidance does the parsing.

A grammar speaks of bytes, and a token is allowed if its bytes can follow the text so far. Where only one
text can follow, its tokens are "forced": they need no drawing, so all can be fed in one pass.
"""

import json
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache, partial

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from gptcli.errors import InputError
from gptcli.generation.grammars import ConstraintError, explain
from gptcli.generation.schemas import MOST_SUBSCHEMAS
from gptcli.tokenizer.base import Tokenizer

_GRAMMARS_KEPT = 16
# Each optional key that could come next takes four items in a row of the parser.
_PARSER_LIMITS = LLParserLimits(max_items_in_row=5 * MOST_SUBSCHEMAS, verbose_errors=False)


class GrammarVocabulary:
    """A tokenizer as llguidance reads it.

    After the model's own `size` ids come some that are never drawn: one for each byte that has no token,
    so that any text can be spelled, and one for the end, since the real end tokens depend on the prompt.
    A `visible` control token counts as the text of its name.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, visible: Mapping[int, str]) -> None:
        self.visible = visible
        self.size = size
        self._tokenizer = tokenizer
        # No text holds the byte 0xFF, and llguidance marks its control tokens with it.
        pieces = [piece if piece and b"\xff" not in piece else b"" for piece in tokenizer.pieces]
        self.tokens = pieces + [b""] * (size - len(pieces))
        for token, name in tokenizer.control_names.items():
            self.tokens[token] = name.encode() if token in visible else b"\xff" + name.encode()
        self.tokens += sorted({bytes([byte]) for byte in range(255)} - set(pieces))
        self._byte_ids = {piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1}
        self.eos_token_id = len(self.tokens)
        self.tokens.append(b"\xff<end of the grammar>")

    def __call__(self, text: bytes) -> list[int]:
        """Encode forced text as the model's tokenizer does, or by characters if that would change it."""
        try:
            tokens = self._tokenizer.encode_segment(text.decode(), first=False)
            if b"".join([self.tokens[token] for token in tokens]) == text:
                return tokens
        except InputError:  # a character that the tokenizer lacks
            pass
        tokens = []
        for character in map(str.encode, text.decode()):
            whole = self._tokenizer.index.id_of(character)
            tokens += self.spell(character) if whole is None else [whole]
        return tokens

    def spell(self, text: bytes) -> list[int]:
        """Encode text with one token for each byte."""
        return [self._byte_ids[byte] for byte in text]

    def missing(self, tokens: list[int]) -> str | None:
        """The first character in these tokens that the model has no token for, quoted."""
        lacking = b"".join(self.tokens[token] for token in tokens if token >= self.size)
        return json.dumps(lacking.decode(errors="replace")[0], ensure_ascii=False) if lacking else None


class Constraint:
    """One sample's parser state in a grammar."""

    def __init__(self, matcher: LLMatcher, vocabulary: GrammarVocabulary, end_ids: Collection[int]) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._end_ids = [token for token in end_ids if token < vocabulary.size]
        self._forced: list[int] | None = None  # None until they are asked for, as is the mask
        self._allowed: np.ndarray | None = None

    @property
    def is_complete(self) -> bool:
        """Whether the text fits the grammar, and nothing could follow."""
        return self._matcher.is_stopped()

    @property
    def fits(self) -> bool:
        """Whether the text so far fits the grammar."""
        return self._matcher.is_accepting()

    @property
    def forced(self) -> list[int]:
        """The next tokens, as far as the grammar leaves no choice."""
        if self._forced is None:
            tokens = self._matcher.compute_ff_tokens()
            unknown = (place for place, token in enumerate(tokens) if token >= self._vocabulary.size)
            self._forced = tokens[: next(unknown, None)]
        return self._forced

    def allowed(self) -> np.ndarray:
        """True for each token that may come next. An end token may, once the text fits the grammar."""
        if self._allowed is None:
            vocabulary = self._vocabulary
            mask = self._matcher.compute_bitmask()
            self._check()
            bits = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little").view(np.bool_)
            bits[self._end_ids] = bits[vocabulary.eos_token_id]
            if not bits[: vocabulary.size].any():
                wanted = (
                    self._matcher.compute_ff_tokens() or bits[: vocabulary.eos_token_id].nonzero()[0].tolist()
                )
                raise ConstraintError(
                    _missing_token_message(vocabulary.missing(wanted) or "the end of a text")
                )
            self._allowed = bits[: vocabulary.size]
        return self._allowed

    def allows(self, token: int) -> bool:
        """Whether one token may come next. A token of plain text is checked without the mask."""
        is_text = self._vocabulary.tokens[token][:1] not in (b"", b"\xff") and token not in self._end_ids
        return self.permits([token]) if is_text else bool(self.allowed()[token])

    def permits(self, guesses: list[int]) -> bool:
        """Whether these tokens could come next. The grammar tries them, and is wound back."""
        return self._matcher.validate_tokens(guesses) == len(guesses)

    def after_healing(self, tokens: Iterable[int], unfinished: bytes) -> list[int]:
        """The healing tokens whose bytes beyond the prompt's `unfinished` end fit the grammar."""
        vocabulary = self._vocabulary
        permits = lru_cache(maxsize=None)(lambda text: self.permits(vocabulary.spell(text)))
        # Most fail at their first byte, and so share one look at the grammar.
        rests = (
            (token, vocabulary.tokens[token][len(unfinished) :])
            for token in tokens
            if vocabulary.tokens[token]
        )
        return [token for token, rest in rests if not rest or (permits(rest[:1]) and permits(rest))]

    def advance(self, token: int) -> None:
        self._consume([token], self._forced[1:] if self._forced else None)

    def advance_by_bytes(self, text: bytes) -> None:
        """Consume the part of a healing token that reaches beyond the prompt."""
        self._consume(self._vocabulary.spell(text), None)

    def _consume(self, tokens: list[int], still_forced: list[int] | None) -> None:
        self._matcher.consume_tokens(tokens)
        self._check()
        self._forced, self._allowed = still_forced or None, None

    def _check(self) -> None:
        if self._matcher.is_error():
            problem = explain(self._matcher.get_error())
            raise ConstraintError(f"The constraint failed in mid-sample: {problem}. Try a simpler one.")


class Grammar:
    """A grammar, compiled for one vocabulary. Any number of samples can start from it."""

    def __init__(self, vocabulary: GrammarVocabulary, tokenizer: LLTokenizer, lark: str, where: str) -> None:
        self._vocabulary = vocabulary
        unescaped = lark.replace("\\", "")
        if any(name in unescaped for name in vocabulary.visible.values()):
            # The model may know a label as its token or as its characters, so neither spelling is forced.
            lark = '%llguidance {"no_forcing": true}\n' + lark
        self._matcher = LLMatcher(tokenizer, lark, log_level=0, limits=_PARSER_LIMITS)
        # A first step shows a grammar that is empty, or too complex.
        trial = self._matcher.deep_copy()
        forced = trial.compute_ff_tokens()
        trial.compute_bitmask()
        trial.consume_tokens(forced[:1])
        if problems := [trial.get_error()] if trial.is_error() else trial.get_grammar_warnings():
            raise InputError(f"{where} cannot be enforced: {explain(problems[0])}.")
        if character := vocabulary.missing(forced):
            raise InputError(_missing_token_message(character))

    def start(self, end_ids: Collection[int] = ()) -> Constraint:
        return Constraint(self._matcher.deep_copy(), self._vocabulary, end_ids)


class Compiler:
    """Compiles grammars for one model. That takes milliseconds or more, and any thread may do it."""

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, visible: Mapping[int, str] | None = None
    ) -> None:
        self._vocabulary = GrammarVocabulary(tokenizer, vocab_size, visible or {})
        for_model = partial(Grammar, self._vocabulary, LLTokenizer(TokenizerWrapper(self._vocabulary)))
        self._compile = lru_cache(maxsize=_GRAMMARS_KEPT)(for_model)

    def compile(self, lark: str, where: str) -> Grammar:
        """Compile a Lark grammar. `where` names it in an `InputError`.

        In `lark`, embed a schema with `grammars.json_rule`, and write a marker as `<[ID]>`. Leave
        out the tokens that end a sample: they are allowed wherever the grammar may end.
        """
        return self._compile(lark, where)

    def check_spelling(self, text: str) -> None:
        if character := self._vocabulary.missing(self._vocabulary(text.encode())):
            raise InputError(_missing_token_message(character))


def _missing_token_message(wanted: str) -> str:
    return (
        f"The constraint needs {wanted}, and this model has no token for that. "
        "Change the constraint, or train with tokenizer.kind bpe or byte, which spell any text."
    )
