"""Exporting LoRA adapters as a folder that PEFT loads with `PeftModel.from_pretrained`."""

import json
import math
import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PureWindowsPath

import torch
import torch.nn.functional as F
from torch import Tensor

from gptcli.checkpoint.adapters import Adapters, Base, weights_sha256
from gptcli.checkpoint.contents import Checkpoint
from gptcli.checkpoint.huggingface import files
from gptcli.checkpoint.huggingface.peft import BASE_HASH, PREFIX, module_names
from gptcli.checkpoint.locating import OLLAMA, is_gguf, is_hub_id, is_own_format, lasting_name, load_base
from gptcli.checkpoint.moving import remember_place
from gptcli.errors import InputError, notes
from gptcli.export.checks import check_exportable, converted
from gptcli.export.huggingface import generation_files, tokenizer_files, write_folder
from gptcli.model.architecture import Architecture
from gptcli.shell import quoted
from gptcli.tokenizer.huggingface import HubTokenizer

_HUB_CACHE = re.compile(r"/models--([^/]+?)--([^/]+)/snapshots/([^/]+)\Z")


def export_peft(checkpoint: Checkpoint, out: Path, dtype: str = "f32") -> None:
    if checkpoint.adapters is None:
        raise InputError(
            f"{checkpoint.source} has no adapters to export. A run with --lora keeps them, unless its "
            "checkpoint has format version 1. Use --format hf for the whole model."
        )
    check_exportable(checkpoint, "PEFT")
    adapters = _with_earlier_adapters(checkpoint.adapters, checkpoint.source)
    if not adapters.is_plain:
        raise InputError(
            f"{checkpoint.source} holds or builds on an adapter that is more than plain LoRA, which gptcli "
            "merges but does not write. Use --format hf for the whole model."
        )
    base = adapters.base
    pairs = _by_projection(adapters, checkpoint.arch)
    rank = max(len(a) for a, _ in pairs.values())
    # PEFT scales by alpha / rank, and other readers want a whole alpha. The rest of our scale goes into B.
    alphas = {spec.scale * rank for spec in adapters.specs.values()}
    is_whole = len(alphas) == 1 and min(alphas) >= 1 and math.isclose(min(alphas), round(min(alphas)))
    alpha = round(min(alphas)) if is_whole else rank
    tensors = {}
    for name, (a, b) in pairs.items():  # zeros bring all to one rank
        tensors[f"{PREFIX}{name}.lora_A.weight"] = F.pad(a, (0, 0, 0, rank - len(a)))
        tensors[f"{PREFIX}{name}.lora_B.weight"] = F.pad(b, (0, rank - len(a))) * (rank / alpha)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": _public_name(base.name, out),
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": adapters.dropout,
        "target_modules": _targets(list(pairs), checkpoint.arch),
        "fan_in_fan_out": checkpoint.arch.family == "gpt2",  # it stores its matrices as (inputs, outputs)
        "bias": "none",
        "inference_mode": True,
    }
    if cached := _HUB_CACHE.search(Path(base.name).as_posix()):
        config |= {"base_model_name_or_path": f"{cached[1]}/{cached[2]}", "revision": cached[3]}
    metadata = {BASE_HASH: base.sha256} if base.sha256 else {}
    texts = {files.ADAPTER_CONFIG: json.dumps(config, indent=2) + "\n"} | generation_files(checkpoint)
    if isinstance(checkpoint.tokenizer, HubTokenizer):  # any other kind is the base's
        texts |= tokenizer_files(checkpoint)
    write_folder(out, texts, files.ADAPTER_WEIGHTS, converted(tensors, dtype), **metadata)
    if is_hub_id(base.name):
        return
    if base.sha256:
        remember_place(base.name, base.sha256)
    if is_own_format(base.name) or is_gguf(base.name):
        notes.info(f"PEFT needs the base in its own format: gptcli export -m {quoted(base.name)} --format hf")


def _public_name(base: str, out: Path) -> str:
    """The base's name for others to see: its Hub id, or a path that does not show where the user's files are.

    PEFT reads a path from the working directory, so it starts there if it can.
    """
    if is_hub_id(base) or base.startswith(OLLAMA):
        return base
    if not (path := Path(base)).is_absolute():  # it is gone, and may be a path of another system
        return f"./{PureWindowsPath(base).name}"
    private = {path.parents[-1], *Path(os.path.expanduser("~")).parents}  # noqa: PTH111 (which never raises)
    for start in (Path.cwd(), out.absolute().parent):
        shared = next((above for above in path.parents if start.is_relative_to(above)), None)
        if shared is not None and shared not in private:
            relative = Path(os.path.relpath(path, start)).as_posix()
            return relative if relative.startswith("../") else f"./{relative}"  # so that it is no Hub id
    return f"./{path.name}"


def _current_base(base: Base, source: str) -> Base:
    """The base model under its present name, with the hash that finds it again if it is a folder."""
    if not is_hub_id(base.name):
        with suppress(InputError):  # a finished run outlives its base
            model = load_base(base, source)
            sha256 = base.sha256 or weights_sha256(model.weights)
            return replace(base, name=lasting_name(model.source), sha256=sha256)
    return base


def _with_earlier_adapters(adapters: Adapters, source: str) -> Adapters:
    """The adapters together with all that they were trained on top of, as in DPO after a fine-tune."""
    seen = set()  # folders that were renamed may name one another
    while adapters.is_plain and adapters.base.has_adapters and adapters.base not in seen:
        seen.add(adapters.base)
        model = load_base(adapters.base, source)
        if (earlier := model.adapters) is None:
            break
        source = model.source
        depth = len(seen)  # keeps the names of each run's adapters apart
        specs = {f"{depth}.{name}": spec for name, spec in earlier.specs.items()}
        weights = {f"{depth}.{name}": weight for name, weight in earlier.weights.items()}
        adapters = replace(
            earlier,
            specs=specs | adapters.specs,
            weights={**weights, **adapters.weights},
            dropout=adapters.dropout,
        )
    return replace(adapters, base=_current_base(adapters.base, source))


def _by_projection(adapters: Adapters, arch: Architecture) -> dict[str, tuple[Tensor, Tensor]]:
    """A and scale * B for each of transformers' layers. The parts of a fused layer share A, and split B.

    Several adapters on one layer become one, whose rank is the sum of theirs.
    """
    pairs = {}
    for module, (block, one) in module_names(arch).items():
        a, b = [], []
        for name, spec in adapters.specs.items():
            if spec.layer == f"blocks.{block}.{one.layer}" and spec.start <= one.start < spec.stop:
                rows = slice(one.start - spec.start, one.stop - spec.start)
                a.append(adapters.weights[f"{name}.a"].float())
                b.append(adapters.weights[f"{name}.b"][rows].float() * spec.scale)
        if a:
            pairs[module] = torch.cat(a), torch.cat(b, dim=1)
    return pairs


def _targets(modules: list[str], arch: Architecture) -> list[str]:
    """PEFT's `target_modules`: short names such as q_proj if they pick just these layers."""
    short = list(dict.fromkeys(name.rpartition(".")[2] for name in modules))
    picked = [name for name in module_names(arch) if name.rpartition(".")[2] in short]
    return short if len(picked) == len(modules) else modules
