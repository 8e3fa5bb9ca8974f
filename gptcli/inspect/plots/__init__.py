"""PNG and SVG pictures, by matplotlib. Each subject has a module here, with a function `plot`."""

import importlib
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.rcsetup import cycler

from gptcli.inspect.plots.fonts import choose_fonts, drawable

_COLOURS = ["#2563eb", "#ea6a0c", "#0d9468", "#c026d3", "#a37c00", "#0891b2", "#dc2626", "#64748b"]
_CHARACTERS_AN_INCH = 15
_STYLE: Any = {
    "text.parse_math": False,  # $x$ is three characters
    "svg.fonttype": "none",  # and stays text in an SVG
    "svg.hashsalt": "gptcli",  # the same picture gives the same file
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa3b2",
    "axes.prop_cycle": cycler(color=_COLOURS),
    "axes.axisbelow": True,
    "grid.color": "#e2e4e8",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "savefig.dpi": 130,
}


def draw(subject: str, findings: Any, path: Path, kind: str, warnings: Sequence[str]) -> None:
    with matplotlib.style.context(["default", _STYLE]):  # whatever the user's matplotlibrc says
        figure = importlib.import_module(f"{__name__}.{subject}").plot(findings)
        if warnings:
            room = int(_CHARACTERS_AN_INCH * figure.get_figwidth())
            lines = (line for warning in warnings for line in textwrap.wrap(drawable(warning), room))
            figure.supxlabel("\n".join(lines), size=8)
        choose_fonts(figure)
        figure.savefig(path, format=kind, metadata={"Date": None} if kind == "svg" else None)
