"""Labels for tokens and texts, with escapes for the characters that are invisible or act on a terminal."""

import re
import unicodedata
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:  # it imports NumPy, which would delay --help
    from gptcli.tokenizer.base import Tokenizer

SPACE = "␣"
_LONGEST_LABEL = 24
# Joiners inside an emoji or a word, and the tags of a flag, have no shape but are part of what is seen.
_JOINING = r"(?<=[^\0-\x7f])[\u200c\u200d](?=.)|(?<=\U0001f3f4)[\U000e0030-\U000e007a]{3,7}\U000e007f"
# A variation selector with nothing to vary, and code points that Unicode keeps invisible or unassigned.
_SHAPELESS = r"(?<![^ ])[\ufe00-\ufe0f]|[\ufdd0-\ufdef\ufffe\uffff\U000e0000-\U000e00ff]"
_UNUSUAL = re.compile(f"(?P<joining>{_JOINING})|(?P<shapeless>{_SHAPELESS})|[^ -~]", re.DOTALL)
# "Cn", unassigned, is not among them: an emoji that is newer than Python's tables has that category.
_UNSEEN_CATEGORIES = ("Cc", "Cf", "Cs", "Co", "Zl", "Zp")


@dataclass(frozen=True)
class Token:
    id: int
    piece: bytes

    @classmethod
    def of(cls, tokenizer: "Tokenizer", token: int) -> Self:
        """The token with this id. A control token has no bytes, so it gets its name in their place."""
        piece = tokenizer.pieces[token] if token < tokenizer.vocab_size else None
        return cls(token, piece or tokenizer.control_names.get(token, f"<{token}>").encode())

    @property
    def label(self) -> str:
        return label(self.piece)

    @property
    def short_label(self) -> str:
        return shortened(self.label, _LONGEST_LABEL)

    def to_json(self) -> dict[str, Any]:
        return {"id": self.id, "text": self.piece.decode(errors="backslashreplace")}


def label(piece: bytes) -> str:
    text = visible(piece.decode(errors="surrogateescape").replace("\\", "\\\\")).replace(" ", SPACE)
    return "".join(escape(char) if char.isspace() else char for char in text)


def visible(text: str, keep: str = "") -> str:
    """Spell out the control characters and the invisible ones, but for those in `keep`."""

    def shown(match: re.Match[str]) -> str:
        if match["joining"] or match[0] in keep:
            return match[0]
        is_unseen = match["shapeless"] or unicodedata.category(match[0]) in _UNSEEN_CATEGORIES
        return escape(match[0]) if is_unseen else match[0]

    return _UNUSUAL.sub(shown, text)


def escape(char: str) -> str:
    if "\udc80" <= char <= "\udcff":  # a byte that is no whole character
        return f"\\x{ord(char) - 0xDC00:02x}"
    if "\x80" <= char <= "\xff":  # Python's spelling would look like such a byte
        return f"\\u{ord(char):04x}"
    return char.encode("unicode_escape").decode()


def shortened(text: str, length: int, *, keep_end: bool = False) -> str:
    """The text, cut to `length` graphemes, so that no emoji is cut into its parts."""
    if len(text) <= length or len(characters := graphemes(text)) <= length:
        return text
    return "…" + "".join(characters[1 - length :]) if keep_end else "".join(characters[: length - 1]) + "…"


def graphemes(text: str) -> list[str]:
    from wcwidth import iter_graphemes  # slow to import

    return list(iter_graphemes(text))


def percent(share: float) -> str:
    """A share as a percentage. A tiny share that is not 0 is shown as <0.1%."""
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"
