"""Rendering findings as self-contained HTML pages: no script, font or picture comes from elsewhere."""

import base64
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np

from gptcli import __version__
from gptcli.config.schema import KEYS
from gptcli.inspect import labels
from gptcli.inspect.curves import charts, tick_label
from gptcli.inspect.memorisation import NGRAM_WORDS

if TYPE_CHECKING:
    from torch import Tensor

    from gptcli.inspect.attention import AttentionMaps

_SAMPLES_SHOWN = 12


def render(subject: str, findings: Any, warnings: Sequence[str] = ()) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("gptcli.inspect"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_printable,
    )
    environment.globals["zip"] = zip
    environment.filters |= {
        "percent": labels.percent,
        "number": "{:,}".format,
        "tick": tick_label,
        "charts": charts,
        "spread": _spread,
        "packed": _packed,
        "packed_maps": _packed_maps,
    }
    return environment.get_template(f"{subject}.html").render(
        found=findings, warnings=warnings, version=__version__, keys=KEYS, ngram_words=NGRAM_WORDS
    )


def _printable(value: Any) -> Any:
    """Escape the control characters of any text in a template. Markup, a subclass of str, is left alone."""
    return labels.visible(value, keep="\n\t") if type(value) is str else value


def _spread(items: list[Any]) -> list[Any]:
    """At most a dozen of the items, evenly spaced from the first to the last."""
    places = np.linspace(0, len(items) - 1, min(len(items), _SAMPLES_SHOWN)).round().astype(int)
    return [items[place] for place in places]


def _packed(values: "Tensor") -> dict[str, Any]:
    """The values as 16-bit integers, for `unpack` in maps.js. As JSON they would be five times as long."""
    array = values.detach().numpy()
    unit = float(np.abs(array).max()) / 32767 or 1.0
    data = (array / unit).round().astype("<i2").tobytes()
    return {"unit": unit, "data": base64.b64encode(data).decode()}


def _packed_maps(maps: "AttentionMaps") -> list[dict[str, Any]]:
    past = np.tril_indices(len(maps.tokens))  # the other weights are all 0
    return [
        {
            "layer": layer,
            "head": head,
            "window": maps.windows.get(layer),
            "scores": _packed(steps.scores),
            "weights": _packed(steps.weights[past]),
        }
        for layer in maps.layers
        for head in maps.heads
        for steps in [maps.steps(layer, head)]
    ]
