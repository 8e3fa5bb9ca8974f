"""The options that commands share, each declared once, and how they become one config."""

import functools
import inspect
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gptcli.errors import notes

if TYPE_CHECKING:
    from gptcli.config.schema import Config


def option(metavar: str | None, description: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=description, show_default=False, **settings)


def argument(metavar: str, description: str) -> Any:
    return typer.Argument(metavar=metavar, help=description, show_default=False)


def valued(metavar: str, description: str) -> Any:
    """A flag named after its parameter. Its value stays text, so that the config's schema checks it."""
    return Annotated[str | None, option(metavar, description)]


def switch(description: str, name: str) -> Any:
    """A flag without a value. It is None unless given, so that it overrides the config only then."""
    return Annotated[bool | None, option(None, description, name)]


_MODEL_HELP = "A run, Hugging Face folder, Hub id, GGUF file or ollama:NAME. Default: the newest run."

ConfigFile = Annotated[str | None, option("FILE", "A YAML file, or the name of a recipe.", "--config", "-c")]
Assignments = Annotated[list[str] | None, option("KEY=VALUE", "Set any config key. Repeatable.", "--set")]
Json = Annotated[bool, option(None, "Print JSON, one object a line.", "--json")]
Device = Annotated[str | None, option("NAME", "auto (the default), cpu, cuda, cuda:N or mps.", "--device")]
Threads = Annotated[str | None, option("N", "CPU threads. Default: the cores available.", "--threads")]
UnusedSeed = Annotated[int | None, option("N", "Has no effect: this command draws nothing.", "--seed")]
ModelName = Annotated[str | None, option("MODEL", _MODEL_HELP, "--model", "-m")]
ModelNames = Annotated[list[str] | None, option("MODEL", f"{_MODEL_HELP} Repeatable.", "--model", "-m")]
EngineName = Annotated[str | None, option("NAME", "auto (the default), torch or native.", "--engine")]
Prompt = Annotated[str | None, argument("PROMPT", "The text to continue, or - for stdin.")]

# Groups of flags for `config_flags`. Each flag sets the config key of its name.
ADAPTER = {"adapter": valued("NAME", "A PEFT adapter or a LoRA run, to apply to the model.")}
MODEL = {"model": ModelName, **ADAPTER}
CALIBRATION = {"calibration": valued("FILE", "Text to calibrate int4 on. Default: the model writes its own.")}
QUANTIZE = {"quantize": valued("TYPE", "Round the weights: int8 or int4."), **CALIBRATION}
ENGINE = {"engine": EngineName, **QUANTIZE}
FILTERS = {
    "top_k": valued("K", "Keep the K likeliest tokens."),
    "top_p": valued("P", "Keep the likeliest tokens up to the mass P."),
    "min_p": valued("P", "Keep tokens at least P times as likely as the best."),
    "repetition_penalty": valued("R", "Above 1 discourages tokens already used."),
}
SHIFTS = {
    "presence_penalty": valued("X", "Lower by X the logit of each token already drawn."),
    "frequency_penalty": valued("X", "Lower a token's logit by X each time it is drawn."),
    "logit_bias": Annotated[list[str] | None, option("ID=VALUE", "Add to a token's logit. Repeatable.")],
}
CONSTRAINTS = {
    "json_schema": valued("FILE", "Write only JSON that fits this schema."),
    "regex": valued("PATTERN", "Write only text that this pattern matches."),
    "choice": Annotated[list[str] | None, option("TEXT", "Write only one of these texts. Repeatable.")],
}
HEAL = {"heal": switch("Let the model finish the prompt's last token.", "--heal/--no-heal")}
DRAFT = {"draft": valued("HOW", "Guess ahead, for speed: lookup, heads, a MODEL, or none.")}
CHAT = {
    "chat": switch("Use the chat template. Default: if trained here on chats.", "--chat/--no-chat"),
    "system": valued("TEXT", "The system message of a chat."),
}
WINDOWS = {
    "context": valued("N", "Tokens in a window. Default: the model's, to 2048."),
    "stride": valued("N", "Tokens between windows. Default: half of one."),
}


@dataclass(frozen=True)
class Flags:
    """The values of the flags that `config_flags` gave a command."""

    keys: dict[str, Any]
    config_file: str | None
    assignments: list[str] | None
    as_json: bool

    def config(self, section: str, **more: Any) -> "Config":
        """The config, with these flags and `more` as keys of `section`."""
        return gather_config(self.config_file, self.assignments, **{section: self.keys | more})


def config_flags(**keys: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command a flag for each of these config keys, and the flags that every command has.

    Typer reads a command's options from its signature, so they are added there. The command gets
    their values together, as its first parameter.
    """
    seed = {} if "seed" in keys else {"unused_seed": UnusedSeed}
    keys |= {"device": Device, "threads": Threads}
    annotations = keys | seed | {"config_file": ConfigFile, "assignments": Assignments, "as_json": Json}
    added = [
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, annotation=kind, default=False if kind is Json else None
        )
        for name, kind in annotations.items()
    ]

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(
            config_file: Any, assignments: Any, as_json: bool, unused_seed: Any = None, **given: Any
        ) -> None:
            values = {name: given.pop(name) for name in keys}
            command(Flags(values, config_file, assignments, as_json), **given)

        own = list(inspect.signature(command).parameters.values())[1:]
        run.__signature__ = inspect.Signature(own + added)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in own + added}
        return run

    return decorate


def gather_config(file: str | None, assignments: list[str] | None, **sections: dict[str, Any]) -> "Config":
    """The config from the defaults, the file, --set and the flags of each section. The later one wins."""
    from gptcli.config.loading import load_config
    from gptcli.config.values import Setting

    assigned = []
    if assignments:
        from gptcli.config.yaml_file import parse_assignment  # slow to import

        assigned = [parse_assignment(text) for text in assignments]
    for key, count in Counter(setting.key for setting in assigned).items():
        if count > 1:
            notes.warning(f"--set {key} was given {count} times, and only the last counts.")
    flags = [
        Setting(f"{section}.{name}", value, "--" + name.replace("_", "-"))
        for section, values in sections.items()
        for name, value in values.items()
        if value is not None and value != []
    ]
    return load_config(file, assigned, flags)


def prompt_text(argument: str | None, config: "Config") -> str:
    """The prompt: stdin for -, and otherwise `generate.prompt`, which the argument sets."""
    if argument != "-":
        return config.generate.prompt or ""
    from gptcli.data.prompts import read_stdin_prompt

    return read_stdin_prompt(config.data)
