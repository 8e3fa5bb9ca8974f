"""The options that commands share, and how all of them become one config."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from gptcli.config.schema import Config


def option(metavar: str | None, description: str, *names: str) -> Any:
    """Values stay text here, so that the config's schema checks them all in one way."""
    return typer.Option(*names, metavar=metavar, help=description, show_default=False)


ConfigFile = Annotated[str | None, option("FILE", "A YAML file, or the name of a recipe.", "--config", "-c")]
Assignments = Annotated[list[str] | None, option("KEY=VALUE", "Set any config key. Repeatable.", "--set")]
Json = Annotated[bool, option(None, "Print JSON, one object a line.", "--json")]
Device = Annotated[str | None, option("NAME", "auto (the default), cpu, cuda, cuda:N or mps.", "--device")]
Threads = Annotated[str | None, option("N", "CPU threads. Default: the cores available.", "--threads")]
UnusedSeed = Annotated[int | None, option("N", "Has no effect: this command draws nothing.", "--seed")]
ModelName = Annotated[
    str | None,
    option(
        "MODEL", "A run, checkpoint, Hugging Face folder or Hub id. Default: the newest run.", "--model", "-m"
    ),
]
EngineName = Annotated[str | None, option("NAME", "auto (the default), torch or native.", "--engine")]
Quantize = Annotated[str | None, option("TYPE", "Round the weights: int8 or int4.", "--quantize")]


def gather_config(file: str | None, assignments: list[str] | None, **sections: dict[str, Any]) -> "Config":
    """Later wins: defaults, the file, --set, named flags. A flag has the name of its key."""
    from gptcli.config.loading import load_config
    from gptcli.config.yaml_file import Setting, parse_assignment

    flags = [
        Setting(f"{section}.{name}", value, "--" + name.replace("_", "-"))
        for section, values in sections.items()
        for name, value in values.items()
        if value is not None and value != []
    ]
    return load_config(file, [parse_assignment(text) for text in assignments or ()], flags)
