"""Loading a `Config`: layers of settings are merged and checked. A later layer wins."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import pydantic

from gptcli.config.schema import KEYS, SECTIONS, Config, Section
from gptcli.config.suggestions import unknown_key_message
from gptcli.config.values import Setting
from gptcli.errors import InputError

StrPath = str | os.PathLike[str]
Data = StrPath | Sequence[StrPath] | Sequence[Mapping[str, Any]]  # files, or the records themselves
ConfigSource = StrPath | Mapping[str, Any] | Config | None
SectionT = TypeVar("SectionT", bound=Section)

# Setting one of a group in a later layer unsets the others: `--time` replaces a recipe's steps.
_ALTERNATIVES = (
    {"train.steps", "train.epochs", "train.time"},
    {"generate.prompt", "generate.prompts"},
    {"generate.json_schema", "generate.regex", "generate.choice"},
)


def load_config(source: ConfigSource = None, *layers: Sequence[Setting]) -> Config:
    """Merge and check a config. `source` is a file, a recipe's name, or a mapping of sections or keys."""
    merged: dict[str, Setting] = {}
    for layer in (_settings_of(source), *layers):
        for keys in _ALTERNATIVES:
            if any(setting.key in keys and setting.value is not None for setting in layer):
                merged = {key: setting for key, setting in merged.items() if key not in keys}
        merged |= {setting.key: setting for setting in layer}

    sections: dict[str, dict[str, Any]] = {}
    for key, value, origin in merged.values():
        if key not in KEYS:
            raise InputError(f"{origin}: {unknown_key_message(key)}")
        if value is not None:
            section, _, name = key.partition(".")
            sections.setdefault(section, {})[name] = value
    # A section at a time, since pydantic takes a while to build the checks of each.
    given = [name for name in SECTIONS if name in sections]
    return Config.model_construct(
        **{name: _validated(SECTIONS[name], name, sections[name], merged) for name in given}
    )


def load_section(schema: type[SectionT], section: str, values: Mapping[str, Any]) -> SectionT:
    """Keyword arguments, checked against the part of `section` that `schema` describes."""
    settings = {setting.key: setting for setting in arguments(section, values)}
    if unknown := sorted(values.keys() - schema.model_fields.keys()):
        raise InputError(
            f"There is no option {unknown[0]}. The options are {', '.join(schema.model_fields)}."
        )
    given = {name: value for name, value in values.items() if value is not None}
    return _validated(schema, section, given, settings)


def _validated(
    schema: type[SectionT], section: str, values: dict[str, Any], settings: dict[str, Setting]
) -> SectionT:
    try:
        return schema.model_validate(values)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        raise InputError(_explain({**problem, "loc": (section, *problem["loc"])}, settings)) from error


def arguments(section: str, values: Mapping[str, Any]) -> list[Setting]:
    """Keyword arguments as a layer. None means not given."""
    return [Setting(f"{section}.{name}", value, name) for name, value in values.items() if value is not None]


def recipes() -> dict[str, Path]:
    package = Path(__file__).parent.parent
    folder = package / "recipes"  # in a wheel; a clone has them at its top level
    return {
        path.stem: path
        for path in sorted((folder if folder.is_dir() else package.parent / "configs").glob("*.yaml"))
    }


def _settings_of(source: ConfigSource) -> list[Setting]:
    if source is None:
        return []
    if isinstance(source, Config):
        source = source.flat(only_set=True)
    if isinstance(source, Mapping):
        return list(_mapping_settings(source))
    from gptcli.config.yaml_file import read_settings  # slow to import

    return read_settings(_find_file(os.fspath(source)))


def _mapping_settings(mapping: Mapping[str, Any]) -> Iterable[Setting]:
    for key, value in mapping.items():
        if isinstance(value, Mapping) and key not in KEYS:
            yield from (Setting(f"{key}.{name}", item, "config") for name, item in value.items())
        elif value is not None or key not in SECTIONS:  # a section may be empty
            yield Setting(str(key), value, "config")


def _find_file(name: str) -> Path:
    if os.path.exists(name) and not os.path.isdir(name):  # noqa: PTH110, PTH112 (these never raise)
        return Path(name)
    known = recipes()
    if recipe := known.get(name.removeprefix("configs/").removesuffix(".yaml")):
        return recipe
    raise InputError(f"There is no config file or recipe {name}. The recipes are {', '.join(known)}.")


def _explain(problem: Mapping[str, Any], settings: dict[str, Setting]) -> str:
    message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ").partition(", unable")[0]
    key = ".".join(map(str, problem["loc"][:2]))
    if key in settings:
        if not message.startswith("should"):
            message = f"is not valid ({message})"
        return f"{settings[key].origin}: {key} {message}, not {problem['input']!r:.80}."
    # Two keys of a section disagree, and the message names them.
    origins = dict.fromkeys(setting.origin for name, setting in settings.items() if name in message)
    return f"{' and '.join(origins)}: {message}."
