"""Exporting a model for Ollama: a GGUF file, and a Modelfile that makes Ollama prompt it as we do.

Ollama wants a Go template. We translate none of the Jinja, but copy the text that it puts between messages.
Newer versions prefer the Jinja template in the GGUF file if that mentions tools or reasoning, so the two must
give the same prompts.
"""

import re
from dataclasses import replace
from pathlib import Path

from gptcli.checkpoint.contents import Checkpoint
from gptcli.checkpoint.gguf import CHAT_TEMPLATE
from gptcli.config.loading import load_section
from gptcli.config.schema import SamplingConfig
from gptcli.errors import InputError, notes
from gptcli.export.checks import refusal
from gptcli.export.destination import exporting
from gptcli.export.gguf import build_gguf, write_gguf
from gptcli.export.vocabulary import as_hub_tokenizer, stop_ids
from gptcli.tokenizer.chat_separators import Separators, find_separators, jinja_prompter
from gptcli.tokenizer.chat_thinking import default_thinking, with_fixed_thinking
from gptcli.tokenizer.huggingface import HubTokenizer

MODELFILE = "Modelfile"
WEIGHTS = "model.gguf"

_LONGEST_CONTEXT = 32768  # Ollama allocates the KV cache for all of it at once


def export_ollama(
    checkpoint: Checkpoint, out: Path, sampling: SamplingConfig, dtype: str, calibration: str | None
) -> None:
    """Write the folder. Keys set in `sampling` override the model's own system prompt and settings."""
    given = sampling.model_dump(include=set(SamplingConfig.model_fields), exclude_unset=True)
    sampling = load_section(SamplingConfig, "generate", checkpoint.generate | given)
    text = modelfile(checkpoint, sampling)
    if "system" in checkpoint.generate.keys() - given.keys():
        notes.info(
            "The Modelfile gets the system prompt that the model was trained with. --system gives another."
        )
    # Ollama puts every prompt in the template, if there is one.
    own = {key: value for key, value in checkpoint.generate.items() if key not in ("system", "stop")}
    checkpoint = replace(checkpoint, generate=own | {"chat": checkpoint.chat_template is not None})
    template = checkpoint.chat_template
    if template and default_thinking(checkpoint.tokenizer, template) is False:  # Ollama would turn it on
        checkpoint = replace(checkpoint, chat_template=with_fixed_thinking(template, False))
    writer = build_gguf(checkpoint, out.name, dtype, calibration)
    if sampling.system is not None and not _has_system_line(sampling.system):
        del writer.kv_data[0][CHAT_TEMPLATE]  # only the Go template has this system prompt
    with exporting(out) as partial:
        partial.mkdir()
        write_gguf(writer, partial / WEIGHTS)
        (partial / MODELFILE).write_text(text, encoding="utf-8", newline="\n")


def ollama_name(out: Path) -> str:
    """A model name that Ollama accepts, made from the folder's."""
    return "-".join(re.findall(r"[a-z0-9]+", out.name.lower()))[:64] or "model"


def modelfile(checkpoint: Checkpoint, sampling: SamplingConfig) -> str:
    tokenizer = as_hub_tokenizer(checkpoint.tokenizer)
    context = min(checkpoint.arch.context, _LONGEST_CONTEXT)
    # Ollama's own defaults include a repetition penalty, which would change even greedy text.
    parameters: dict[str, float] = {
        "num_ctx": context,
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "repeat_penalty": sampling.repetition_penalty,
    }
    if sampling.repetition_penalty != 1:  # Ollama would look back only 64 tokens
        parameters["repeat_last_n"] = context
    if checkpoint.chat_template is None or "max_tokens" in sampling.model_fields_set:
        parameters["num_predict"] = sampling.max_tokens  # a base model may never stop by itself
    if checkpoint.chat_template is not None:
        prompting = _chat_lines(checkpoint, checkpoint.chat_template, tokenizer, sampling.system)
    elif sampling.system is None:
        prompting = ['TEMPLATE "{{ .Prompt }}"']
    else:
        raise InputError(f"{checkpoint.source} has no chat template, so it takes no --system.")
    stops = [tokenizer.control_names[t] for t in stop_ids(checkpoint) if t in tokenizer.control_names]
    stops += sampling.stop
    lines = [f"FROM ./{WEIGHTS}", *prompting]
    for stop in stops:
        if not _fits_in_quotes(stop):
            raise InputError(f"A Modelfile cannot hold the stop text {stop!r}. Take it out of generate.stop.")
        lines.append(f'PARAMETER stop "{stop}"' if '"' not in stop else f'PARAMETER stop """{stop}"""')
    lines += [f"PARAMETER {name} {value}" for name, value in parameters.items()]
    return "\n".join(lines) + "\n"


def _chat_lines(
    checkpoint: Checkpoint, template: str, tokenizer: HubTokenizer, system: str | None
) -> list[str]:
    separators = _separators(checkpoint, template, tokenizer)
    bos = "".join(tokenizer.control_names.get(token, "") for token in tokenizer.prompt_prefix)
    if separators["start", "user"].startswith(bos):  # then the GGUF file tells Ollama to add it itself
        separators |= {
            pair: text.removeprefix(bos) for pair, text in separators.items() if pair[0] == "start"
        }
    lines = []
    if system is not None:
        if ("start", "system") not in separators:
            raise InputError(f"The chat template of {checkpoint.source} takes no system message.")
        if _has_system_line(system):
            lines.append(f'SYSTEM """{system}"""')
        else:  # the template can hold any text
            separators["start", "user"] = (
                separators["start", "system"] + system + separators["system", "user"]
            )
    return [f'TEMPLATE """{_go_template(separators)}"""', *lines]


def _separators(checkpoint: Checkpoint, template: str, tokenizer: HubTokenizer) -> Separators:
    prompt = jinja_prompter(template, tokenizer.roles)
    if (separators := find_separators(prompt)) is None:
        reason = "Ollama needs a chat template that writes each turn in the same way"
        raise refusal(checkpoint, reason, "gguf, and llama.cpp with --jinja")
    if ("start", "system") not in separators:
        notes.warning(
            "The chat template has no fixed place for a system message, so Ollama will leave one out."
        )
    if prompt([{"role": "user", "content": "a "}]) == prompt([{"role": "user", "content": "a"}]):
        notes.warning("The chat template strips white space from the ends of a message, and Ollama does not.")
    return separators


def _go_template(separators: Separators) -> str:
    """A Go template that writes each message after its separator, and skips one that has none."""
    cases = [
        f'if eq $roles "{before} {role}" }}}}{{{{ {_go_string(text)} }}}}'
        for (before, role), text in separators.items()
        if role != "end"
    ]
    lines = [
        '{{- $last := "start" }}',
        "{{- range .Messages }}",
        '{{- $roles := print $last " " .Role }}',
        "{{- " + "\n{{- else ".join(cases),
        "{{- else }}{{ continue }}",
        "{{- end }}",
        "{{- .Content }}{{ $last = .Role }}",
        "{{- end }}",
        '{{- if eq $last "user" }}{{ ' + _go_string(separators["user", "end"]) + " }}{{ end }}",
    ]
    return "\n".join(lines)


def _go_string(text: str) -> str:
    named = {"\n": r"\n", "\\": r"\\", '"': r"\x22"}
    return '"' + "".join(named.get(c) or (c if " " <= c <= "~" else rf"\U{ord(c):08x}") for c in text) + '"'


def _has_system_line(system: str) -> bool:
    return bool(system) and _fits_in_quotes(system)


def _fits_in_quotes(text: str) -> bool:
    """Whether a Modelfile can hold the text. It has no escapes, and Ollama drops what does not print."""
    return '"""' not in text and text.replace("\n", "").isprintable()
