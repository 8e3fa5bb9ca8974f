"""Pre-tokenization: the patterns that split text before BPE. No token crosses from one match to the next."""

# GPT-2's split into words. transformers and llama.cpp both know it, so our vocabularies export.
GPT2_PATTERN = r"""'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s+(?!\S)|\s+"""

# For superwords: a digit, a run of other numerals, or the rest of a line with its line breaks.
# llama.cpp's "superbpe" split cuts only at numerals and inside numbers. It gives the same tokens, because
# none is learned that joins a digit to anything, or a line break to the next line.
PHRASE_PATTERN = r"[0-9]|[^\P{N}0-9]+|[^\n\p{N}]+\n*|\n+"

# Llama 3's split, which LFM2 has too.
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# OpenAI's splits, as tiktoken publishes them.
_R50K = r"""'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"""
_CL100K = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+"
    r"| ?[^\s\p{L}\p{N}]++[\r\n]*+|\s++$|\s*[\r\n]|\s+(?!\S)|\s"
)
_LEAD, _UPPER, _LOWER = (
    r"[^\r\n\p{L}\p{N}]?",
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
)
_CLITIC = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_O200K = (
    f"{_LEAD}{_UPPER}*{_LOWER}+{_CLITIC}|{_LEAD}{_UPPER}+{_LOWER}*{_CLITIC}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TIKTOKEN_PATTERNS = {"r50k_base": _R50K, "p50k_base": _R50K, "cl100k_base": _CL100K, "o200k_base": _O200K}

# The same splits, spelled for speed. The regex library hands a group that has no lookahead and nothing
# possessive to an automaton, where it would otherwise try each alternative in turn.
FASTER_SPELLINGS = dict.fromkeys(
    (GPT2_PATTERN, _R50K), r"""(?:'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+)|\s+(?!\S)|\s+"""
) | {LLAMA3_PATTERN: "(?:" + LLAMA3_PATTERN.replace(r"|\s+(?!\S)", r")|\s+(?!\S)")}

# A checkpoint may name only these. Another could drop text, hang, or make tiktoken panic.
KNOWN_PATTERNS = frozenset({GPT2_PATTERN, LLAMA3_PATTERN, PHRASE_PATTERN, *TIKTOKEN_PATTERNS.values()})
