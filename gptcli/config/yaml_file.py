"""Settings in YAML.

We walk the parsed nodes ourselves, two levels deep, and leave every value as text for the schema
to convert. So each key has its line, `prompt: 007` stays text, and no tag or alias is ever expanded.
"""

import io
import os
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.error import YAMLWarning
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from gptcli.config.files import read_small_file
from gptcli.config.schema import KEYS, LIST_KEYS, MODEL_KEYS, OWN_DRAFTS, PATH_KEYS, SECTIONS
from gptcli.config.suggestions import unknown_key_message
from gptcli.config.values import Setting, is_in_file
from gptcli.errors import InputError

LARGEST_FILE = 1 << 20  # bytes
_PARSER_ERRORS = (YAMLError, ValueError, OverflowError, AssertionError, RecursionError)
_DEEPEST = 16
_PLAIN_TAGS = {
    f"tag:yaml.org,2002:{name}"
    for name in ("str", "int", "float", "bool", "null", "timestamp", "value", "seq", "map")
}


def read_settings(path: Path, largest: int = LARGEST_FILE) -> list[Setting]:
    settings = []
    for section, section_node, place in _entries(_compose_file(path, largest), path, "the file"):
        if section not in SECTIONS:
            raise InputError(f"{place}: {unknown_key_message(section)}")
        for name, node, place in _entries(section_node, path, section):
            key = f"{section}.{name}"
            if key not in KEYS:
                raise InputError(f"{place}: {unknown_key_message(key)}")
            settings.append(Setting(key, _relative_to(path.parent, key, _value(node, key, place)), place))
    return settings


def parse_assignment(assignment: str) -> Setting:
    """`section.key=value`. The value is text as typed, unless it is quoted, a list or null."""
    key, equals, text = assignment.partition("=")
    key = key.strip()
    if not equals:
        raise InputError(f"--set {assignment}: write it as section.key=value, such as train.lr=3e-4.")
    value: Any = None if text in ("", "null", "~") else text
    if text.startswith(("'", '"', "[") if key in LIST_KEYS else ("'", '"')):
        try:
            value = _value(_compose(text), key, "--set")
        except _PARSER_ERRORS:
            value = text  # such as the path [draft].txt
    return Setting(key, value, "--set")


def dump_settings(sections: dict[str, dict[str, Any]]) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    yaml.width = LARGEST_FILE
    yaml.representer.sort_base_mapping_type_on_output = False
    text = io.StringIO()
    yaml.dump(sections, text)
    return text.getvalue()


def _compose(content: str | bytes) -> Node:
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = _DEEPEST  # its time grows with the square of the depth
    with warnings.catch_warnings(action="ignore", category=YAMLWarning):  # such as of an anchor used twice
        return yaml.compose(content)


def _compose_file(path: Path, largest: int) -> Node | None:
    content = read_small_file(path, "config", largest)
    try:
        return _compose(content)
    except _PARSER_ERRORS as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else str(path)
        problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
        raise InputError(f"{place}: not valid YAML in UTF-8: {problem}.") from error


def _entries(node: Node | None, path: Path, owner: str) -> Iterator[tuple[str, Node, str]]:
    if node is None or _is_null(node):
        return
    _refuse_tag(node, _place(path, node))
    if not isinstance(node, MappingNode):
        raise InputError(f"{_place(path, node)}: {owner} should hold `key: value` lines.")
    first_lines: dict[str, int] = {}
    for name, value in node.value:
        place = _place(path, name)
        if not isinstance(name, ScalarNode):
            raise InputError(f"{place}: a key should be a plain word.")
        if name.value in first_lines:
            raise InputError(
                f"{place}: {name.value} is repeated from line {first_lines[name.value]}. Keep one."
            )
        first_lines[name.value] = name.start_mark.line + 1
        yield name.value, value, place


def _value(node: Node, key: str, place: str) -> Any:
    _refuse_tag(node, place)
    if isinstance(node, ScalarNode):
        return None if _is_null(node) else node.value
    if isinstance(node, SequenceNode) and all(isinstance(item, ScalarNode) for item in node.value):
        return [_value(item, key, place) for item in node.value]
    raise InputError(
        f"{place}: {key} should be a plain value or a flat list. Put text with a colon in quotes."
    )


def _relative_to(folder: Path, key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_relative_to(folder, key, item) for item in value]
    if not value or key not in PATH_KEYS + MODEL_KEYS or value == "-" or "://" in value:
        return value
    if key == "generate.draft" and value in OWN_DRAFTS:
        return value
    if key.endswith(".reward") and not is_in_file(value):
        return value
    if key == "generate.json_schema" and value.lstrip().startswith("{"):
        return value
    with suppress(ValueError):  # no user can have that name
        value = os.path.expanduser(value)  # noqa: PTH111 (Path's raises on an unknown user)
    is_hub_id = key in MODEL_KEYS and not os.path.exists(folder / value.split("/")[0])  # noqa: PTH110
    path = value if is_hub_id else str(folder / value)
    return f"./{path}" if key == "generate.draft" and path in OWN_DRAFTS else path


def _refuse_tag(node: Node, place: str) -> None:
    if str(node.tag) not in _PLAIN_TAGS:
        raise InputError(f"{place}: the YAML tag {node.tag} is not allowed. A config holds plain values.")


def _is_null(node: Node) -> bool:
    return str(node.tag) == "tag:yaml.org,2002:null"


def _place(path: Path, node: Node) -> str:
    return f"{path}, line {node.start_mark.line + 1}"
