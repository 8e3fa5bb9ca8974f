"""Fonts for a plot's text: each character gets a font that has it, or is spelled out."""

import functools

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text

from gptcli.inspect.labels import escape, graphemes, shortened, visible

_USUAL = "DejaVu Sans"  # comes with matplotlib


def drawable(text: str, families: tuple[str, ...] | None = None) -> str:
    """The text, with escapes for the characters that none of the font families has. None: any installed."""
    return "".join(
        each if all(_family_with(char, families) for char in each) else "".join(map(escape, each))
        for each in graphemes(visible(text))
    )


def title(model: str | None, prompt: str | None, length: int = 70) -> str:
    """The model, and the end of the prompt."""
    end = shortened(prompt or "", length, keep_end=True)
    return drawable(": ".join(filter(None, [model, end and f"“{end}”"])))


def choose_fonts(figure: Figure) -> None:
    texts = figure.findobj(Text)
    others = {_family_with(char) for text in texts for char in text.get_text()} - {_USUAL}
    for text in texts:
        text.set_fontfamily([_USUAL, *sorted(filter(None, others))])


@functools.cache
def _family_with(char: str, families: tuple[str, ...] | None = None) -> str | None:
    for family in families or _families():
        if (font := _font(family)) and font.get_char_index(ord(char)):
            return family
    return None


@functools.cache
def _families() -> list[str]:
    upright = {f.name for f in font_manager.fontManager.ttflist if f.style == "normal" and f.weight == 400}
    # Last Resort has a box for every character, and TeX's fonts keep symbols in the places of letters.
    usable = (
        name for name in upright if not name.startswith(("Last Resort", ".LastResort", "cm", "STIXNon"))
    )
    return [_USUAL, *sorted(usable, key=lambda name: ("Sans" not in name, name))]


@functools.cache
def _font(family: str) -> FT2Font | None:
    try:
        font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties(family=[family])))
    except (OSError, RuntimeError, ValueError):
        return None
    return font if font.scalable and "Emoji" not in family else None  # those in colour come out blank
