"""`gptcli inspect model`: a model's parts, memory and position encoding."""

import math
import textwrap
from typing import TYPE_CHECKING

from gptcli.cli import options, terminal
from gptcli.cli.inspect.output import Out, deliver
from gptcli.cli.inspect.tables import (
    BLUE,
    BOLD,
    DIM,
    GREEN,
    Styled,
    bar,
    columns,
    headings,
    shade,
    show,
    table,
)
from gptcli.cli.meter import byte_size
from gptcli.cli.options import Flags, config_flags
from gptcli.inspect.labels import percent

if TYPE_CHECKING:
    from gptcli.inspect.model_summary import ModelSummary, PositionEncoding

_PICTURE_ROWS, _PICTURE_COLUMNS = 16, 64


@config_flags(**options.MODEL, **options.QUANTIZE)
def model(flags: Flags, out: Out = None) -> None:
    """Show a model's parts, its memory and its position encoding.

    \b
    Examples:
      gptcli inspect model
      gptcli inspect model -m openai-community/gpt2 --out gpt2.html
      gptcli inspect model -m runs/bard --quantize int4 --json
    """
    settings = flags.config("generate").generate

    from gptcli import runtime
    from gptcli.checkpoint.locating import load_model, name_or_newest
    from gptcli.inspect.model_summary import ModelSummary
    from gptcli.quantization.options import check_calibration
    from gptcli.quantization.quantized_cache import quantize_once, repack_once

    check_calibration(settings.quantize, settings.calibration)
    runtime.pick_device(settings.device)  # nothing runs there, but a wrong name is refused as everywhere
    checkpoint = load_model(name_or_newest(settings.model or settings.adapter), settings.adapter)
    threads = settings.threads or runtime.default_threads()
    with runtime.torch_threads(threads):
        if settings.quantize is not None:
            checkpoint = quantize_once(checkpoint, settings.quantize, threads, settings.calibration)
        deliver("model", ModelSummary(repack_once(checkpoint, threads)), _show, out, flags.as_json)


def _show(found: "ModelSummary") -> None:
    table([("model", found.model), *found.facts], "<")
    show()
    rows = [headings("part", "shape", "copies", "parameters", "share")]
    for part in found.parts:
        share = found.share(part)
        tied = "" if part.tensors else "the embedding"
        rows.append([part.name, tied, "", f"{part.parameters:,}", percent(share), bar(share, 14)])
        for tensor in part.tensors:
            cells = (f"  {tensor.name}", tensor.size, str(tensor.count), f"{tensor.parameters:,}")
            rows.append([Styled(cell, DIM) for cell in cells])
    table(rows, "<>")
    show()
    show(Styled("Memory", BOLD))
    most = max(size for _, size in found.memory)
    table([[name, byte_size(size), bar(size / most, 30, GREEN)] for name, size in found.memory], "<>")
    show()
    _show_positions(found.positions)


def _show_positions(picture: "PositionEncoding") -> None:
    show(Styled("Position encoding", BOLD))
    terminal.result(textwrap.fill(picture.explanation, min(columns(), 100)))
    numbers, positions = picture.values.shape
    stride = positions // _PICTURE_COLUMNS if positions > 2 * _PICTURE_COLUMNS else 1
    shown = range(0, positions, stride)[:_PICTURE_COLUMNS]
    shares = (picture.values[:, list(shown)] / picture.limit + 1) / 2
    # Most learned numbers hardly change, so each band of them is shown by the one that varies most.
    band, spread = math.ceil(numbers / _PICTURE_ROWS), (shares - shares.mean(1, keepdim=True)).abs().sum(1)
    chosen = [start + int(spread[start : start + band].argmax()) for start in range(0, numbers, band)]
    rows = [[f"number {row}", Styled("".join(map(shade, shares[row].tolist())), BLUE)] for row in chosen]
    table([*rows, ["position", "0" + str(shown[-1]).rjust(len(shown) - 1)]], "<")
    show(Styled(f"From · for {-picture.limit:.2g} to █ for {picture.limit:.2g}.", DIM))
