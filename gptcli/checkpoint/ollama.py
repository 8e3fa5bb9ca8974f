"""Loading a model from Ollama's store on this disk: its GGUF file, template, system prompt and settings."""

import json
import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import pydantic

from gptcli.checkpoint.contents import Checkpoint
from gptcli.checkpoint.gguf import checked_settings, load_gguf
from gptcli.checkpoint.huggingface.vocabulary import joined_templates
from gptcli.checkpoint.reading import Damaged, read_json, read_text
from gptcli.errors import InputError, notes
from gptcli.storage.cache import remembered
from gptcli.tokenizer.huggingface import HubTokenizer

# Our keys, and the names of a Modelfile's parameters.
PARAMETERS = {key: key for key in ("temperature", "top_k", "top_p", "min_p", "stop")} | {
    "repetition_penalty": "repeat_penalty"
}
_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")  # where Ollama's installer for Linux puts it
_DEFAULT_PLACE = ("registry.ollama.ai", "library")
_PART = r"\w[\w.-]*"
_NAME = re.compile(rf"((?:{_PART}(?::\d+)?/)?(?:{_PART}/)?{_PART})(?::({_PART}))?", re.ASCII)
_TEMPLATES_VERSION = 1  # raise it when the same Go template would give another Jinja one


class _Layer(pydantic.BaseModel, defer_build=True):
    mediaType: str
    digest: Annotated[str, pydantic.Field(pattern="^sha256[:-][0-9a-f]{64}$")]


class _Manifest(pydantic.BaseModel, defer_build=True):
    config: _Layer
    layers: list[_Layer]


class _Message(pydantic.BaseModel, defer_build=True):
    role: str
    content: str


def load_ollama(name: str, source: str) -> Checkpoint:
    blobs = find_blobs(name, source)
    if "adapter" in blobs or "model" not in blobs:
        raise InputError(
            f"{source} is not one GGUF file: it has an adapter, other weights, or none on this disk."
        )
    parameters = read_json(blobs["params"]) if "params" in blobs else {}
    settings = checked_settings(parameters, PARAMETERS, source)
    model = load_gguf(blobs["model"], source, tuple(settings.get("stop", ())))
    assert isinstance(model.tokenizer, HubTokenizer)
    if stops := [text for text in settings.pop("stop", ()) if text not in model.tokenizer.control_tokens]:
        settings["stop"] = stops
    # The others that begin so size Ollama's buffers, where ours grow as they are needed.
    unused = {key for key in parameters if key == "num_predict" or not key.startswith(("num_", "use_"))}
    if unused := unused - set(PARAMETERS.values()):
        notes.info(f"{source} also sets {', '.join(sorted(unused)):.200}, which gptcli does not apply.")
    if "system" in blobs:
        settings["system"] = read_text(blobs["system"])
    examples = _parsed(blobs["messages"], list[_Message]) if "messages" in blobs else []
    # With a renderer, Ollama's own code does what the file's template does.
    has_go = "template" in blobs and not read_json(blobs["config"]).get("renderer")
    go = read_text(blobs["template"]) if has_go else None
    template = model.chat_template
    if go is not None or examples:
        template = _chat_template(
            model, go, [dict(message) for message in examples], settings.get("stop", [])
        )
    settings = {
        key: value for key, value in model.generate.items() if key not in ("chat", "system")
    } | settings
    return replace(model, chat_template=template, generate=settings | ({"chat": True} if template else {}))


def find_blobs(name: str, source: str) -> dict[str, Path]:
    """The model's files, by the last word of their media type, and its "config"."""
    if not (parts := _NAME.fullmatch(name)):
        raise InputError(f"{source} is not a name like ollama:qwen3:0.6b. `ollama list` shows the names.")
    path = parts[1].split("/")
    wanted = "/".join((*_DEFAULT_PLACE[: 3 - len(path)], *path, parts[2] or "latest")).lower()
    chosen = os.environ.get("OLLAMA_MODELS")
    stores = [Path(chosen)] if chosen else [Path(os.path.expanduser("~/.ollama/models")), _SERVICE_STORE]  # noqa: PTH111
    names = []
    for store in stores:
        with suppress(OSError):  # it is another user's
            for file in sorted((store / "manifests").glob("*/*/*/*")):
                if (found := "/".join(file.parts[-4:])).lower() == wanted:  # Ollama ignores case too
                    manifest = _parsed(file, _Manifest)
                    layers = {layer.mediaType.rpartition(".")[2]: layer for layer in manifest.layers}
                    layers["config"] = manifest.config
                    return {
                        kind: store / "blobs" / each.digest.replace(":", "-") for kind, each in layers.items()
                    }
                found = found.removeprefix(f"{_DEFAULT_PLACE[0]}/").removeprefix(f"{_DEFAULT_PLACE[1]}/")
                names.append(":".join(found.rsplit("/", 1)))
    raise InputError(
        f"Ollama has no model {name} in {' or '.join(map(str, stores))}. "
        f"It has {', '.join(names) or 'none':.300}. "
        f"Get it with `ollama pull {name}`, or set OLLAMA_MODELS to another store."
    )


def _parsed(path: Path, kind: Any) -> Any:
    try:
        return pydantic.TypeAdapter(kind).validate_json(read_text(path))
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"])) or "its JSON"
        raise Damaged(f"{path} is damaged, at {where}: {problem['msg']}. Get the model again.") from error


def _chat_template(
    model: Checkpoint, go: str | None, examples: list[dict[str, str]], stops: list[str]
) -> str | None:
    """A Jinja template that prompts as Ollama does, or None if that passes the prompt on as it is."""
    tokenizer, own = model.tokenizer, model.chat_template
    assert isinstance(tokenizer, HubTokenizer)
    names = tokenizer.control_names
    bos = "".join(names.get(token, "") for token in tokenizer.prompt_prefix)
    endings = sorted(names[token] for token in tokenizer.stop_ids if token in names) + stops
    given = (go, own, examples, tokenizer.roles, bos, endings)
    try:
        key = (_TEMPLATES_VERSION, given)
        return json.loads(remembered("templates", key, lambda: json.dumps(_translated(*given)).encode()))
    except InputError as error:
        instead = "The template in its GGUF file takes its place." if own else "It only continues text."
        notes.warning(f"{model.source}: cannot use its Modelfile's TEMPLATE or MESSAGE: {error} {instead}")
        return own


def _translated(
    go: str | None,
    own: str | None,
    examples: list[dict[str, str]],
    roles: dict[str, str],
    bos: str,
    endings: list[str],
) -> str | None:
    from gptcli.tokenizer.chat_separators import as_jinja, find_separators, jinja_prompter
    from gptcli.tokenizer.go_templates import go_prompter

    write = jinja_prompter(own, roles) if own and go is None else go_prompter(go or "{{ .Prompt }}")

    def prompt(messages: list[dict[str, str]]) -> str:
        lead = int(messages[0]["role"] == "system")
        return bos + write([*messages[:lead], *examples, *messages[lead:]]).removeprefix(bos)

    if (separators := find_separators(prompt)) is None:
        raise InputError("it does not write each turn in the same way.")
    if set(separators.values()) <= {"", bos}:  # Ollama's default, under which it uses the file's template
        return own
    with suppress(InputError):
        theirs = find_separators(jinja_prompter(own, roles)) if own else None
        takes_system = theirs and (("start", "system") in theirs or ("start", "system") not in separators)
        if theirs and takes_system and theirs.items() <= separators.items():
            return own  # which prompts alike, and knows tools and reasoning too
    return joined_templates([*([own] if own and "tools" in own else []), as_jinja(separators, endings)])
