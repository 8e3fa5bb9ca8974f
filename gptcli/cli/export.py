"""`gptcli export`: write a model in one of the formats, and print the command that runs it."""

import os
from pathlib import Path
from typing import Annotated, Literal

from gptcli.cli import options, terminal
from gptcli.cli.meter import byte_size
from gptcli.cli.options import Flags, config_flags, option
from gptcli.errors import InputError
from gptcli.export.destination import check_destination
from gptcli.shell import quoted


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
        raise InputError(f"--format {kind} holds no quantised weights. Use gguf or gptcli, or --dtype bf16.")
    if kind != "ollama" and flags.keys["system"] is not None:
        raise InputError("--system is for --format ollama. The other formats have no place for it.")
    if quantize != "int4" and flags.keys["calibration"] is not None:
        raise InputError("--calibration is for --quantize int4. Add that, or leave it out.")
    settings = flags.config("generate").generate
    calibration = settings.calibration if quantize == "int4" else None
    check_destination(out)  # before torch and a model are loaded for nothing

    from gptcli import runtime
    from gptcli.checkpoint.locating import load_model, name_or_newest
    from gptcli.export import checks, huggingface, own_format, peft

    runtime.pick_device(settings.device)
    with runtime.torch_threads(settings.threads or runtime.default_threads()):
        checkpoint = load_model(name_or_newest(settings.model or settings.adapter), settings.adapter)
        command = f"gptcli {'classify TEXT' if checkpoint.classes else 'generate'} -m {quoted(out)}"
        if kind not in ("hf", "gptcli"):
            checks.check_no_classifier(checkpoint, f"--format {kind}")
        if kind == "gptcli":
            own_format.export_checkpoint(checkpoint, out, dtype, quantize, calibration)
        elif kind == "peft":
            peft.export_peft(checkpoint, out, dtype or "f32")
        elif kind == "hf":
            huggingface.export_huggingface(checkpoint, out, dtype or "f32")
            command = quoted("more" if os.name == "nt" else "cat", out / "README.md")
            command += "" if os.name == "nt" else "  # how to load it in transformers"
        elif kind == "gguf":
            from gptcli.export.gguf import export_gguf, llama_cpp_command

            export_gguf(checkpoint, out, quantize or dtype or "f16", calibration)
            command = llama_cpp_command(checkpoint, out)
        else:
            from gptcli.export.ollama import MODELFILE, export_ollama, ollama_name

            export_ollama(checkpoint, out, settings, quantize or dtype or "f16", calibration)
            name = ollama_name(out)
            command = f"ollama create {name} -f {quoted(out / MODELFILE)} && ollama run {name}"
    size = sum(file.stat().st_size for file in (out.iterdir() if out.is_dir() else [out]))
    if flags.as_json:
        record = {"model": checkpoint.source, "format": kind, "path": str(out), "bytes": size}
        terminal.result_json(record | {"command": command})
    else:
        terminal.result(f"Wrote {out} ({byte_size(size)}). Next:\n  {command}")
