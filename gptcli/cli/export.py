"""`gptcli export`."""

import os
from pathlib import Path
from typing import Annotated, Literal

from gptcli.cli import options, terminal
from gptcli.cli.meter import byte_size
from gptcli.cli.options import Flags, config_flags, option
from gptcli.errors import InputError
from gptcli.shell import quoted
from gptcli.storage.atomic import check_parents


@config_flags(
    **options.MODEL,
    **options.CALIBRATION,
    system=options.valued("TEXT", "For ollama: the system message of every chat."),
)
def export(
    flags: Flags,
    kind: Annotated[
        Literal["hf", "peft", "gguf", "ollama", "gptcli"],
        option("NAME", "hf, peft, gguf, ollama or gptcli.", "--format"),
    ],
    out: Annotated[Path, option("PATH", "A new file for gguf, a new folder for the others.", "--out")],
    dtype: Annotated[
        Literal["f32", "f16", "bf16"] | None,
        option("TYPE", "f32, f16 or bf16. Default: f16 for gguf and ollama, f32 for hf and peft.", "--dtype"),
    ] = None,
    quantize: Annotated[
        Literal["int8", "int4"] | None, option("TYPE", "int8 or int4 (Q8_0 or Q4_0 in gguf).", "--quantize")
    ] = None,
) -> None:
    """Write a model for transformers, PEFT, llama.cpp, Ollama or gptcli itself.

    From a config it takes the model and the threads of the `generate` section, for int4 the calibration
    text, and for Ollama the system message and the sampling settings. It works on the CPU.

    \b
    Examples:
      gptcli export --format hf --out bard-hf
      gptcli export -m runs/bard --format gguf --quantize int8 --out bard.gguf
      gptcli export -m runs/helper --format ollama --out helper
      gptcli export -m runs/tuned --format peft --out adapter
      gptcli export -m openai-community/gpt2 --format gptcli --quantize int4 --out gpt2-int4
    """
    if dtype is not None and quantize is not None:
        raise InputError("Give --dtype or --quantize, not both.")
    if kind in ("hf", "peft") and quantize is not None:
        raise InputError(
            f"--format {kind} holds no quantised weights. Use --dtype bf16, or --format gguf or gptcli."
        )
    if kind != "ollama" and flags.keys["system"] is not None:
        raise InputError("--system is for --format ollama. The other formats have no place for it.")
    calibrates = quantize == "int4"
    if not calibrates and flags.keys["calibration"] is not None:
        raise InputError("--calibration is for --quantize int4. Add that, or leave it out.")
    settings = flags.config("generate").generate
    if os.path.lexists(out):  # before torch and a model are loaded for nothing
        raise InputError(f"{out} exists already, and an export never overwrites. Give --out a new name.")
    check_parents(out)

    from gptcli import runtime
    from gptcli.api import exporting
    from gptcli.checkpoint.locating import load_model, name_or_newest

    runtime.pick_device(settings.device)
    with runtime.torch_threads(settings.threads or runtime.default_threads()):
        checkpoint = load_model(name_or_newest(settings.model or settings.adapter), settings.adapter)
        exporting.export(
            checkpoint, out, kind, dtype, quantize, settings, settings.calibration if calibrates else None
        )

    if kind == "gguf":
        from gptcli.export.gguf import llama_cpp_command

        command = llama_cpp_command(checkpoint, out)
    elif kind == "ollama":
        from gptcli.export.ollama import MODELFILE, ollama_name

        name = ollama_name(out)
        command = f"ollama create {name} -f {quoted(out / MODELFILE)} && ollama run {name}"
    elif kind == "hf":
        command = quoted("more" if os.name == "nt" else "cat", out / "README.md")
        command += "" if os.name == "nt" else "  # how to load it in transformers"
    else:
        command = f"gptcli generate -m {quoted(out)}"
    size = sum(file.stat().st_size for file in (out.iterdir() if out.is_dir() else [out]))
    if flags.as_json:
        record = {"model": checkpoint.source, "format": kind, "path": str(out), "bytes": size}
        terminal.result_json(record | {"command": command})
    else:
        terminal.result(f"Wrote {out} ({byte_size(size)}). Next:\n  {command}")
