"""Tools in a request: their definitions, the choice among them, and the calls of earlier answers."""

import json
import re
from contextlib import suppress
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, ConfigDict, PrivateAttr, field_validator, model_validator

from gptcli.serve.errors import ApiError
from gptcli.serve.fields import Body, JsonObject, Text, plain_json, without_nulls

MOST_TOOLS = 128


def _function_name(name: str) -> str:
    if not re.fullmatch(r"[\w.:/-]{1,128}", name, re.ASCII):
        raise ValueError("should be 1 to 128 letters, digits and any of _ - . : /")
    return name


Name = Annotated[str, AfterValidator(_function_name)]


class Function(Body):
    model_config = ConfigDict(extra="allow")  # the template is given all of it

    name: Name
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None  # without it, arguments are constrained as far as they can be

    @field_validator("parameters")
    @classmethod
    def _of_an_object(cls, schema: dict[str, Any]) -> dict[str, Any]:
        if schema.get("type", "object") != "object":
            raise ValueError('should have the type "object"')
        return schema


class Tool(Body):
    type: Literal["function"]
    function: Function
    _given: dict[str, Any] = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _keep_given(cls, given: Any, validate: Any) -> Any:
        tool = validate(given)
        tool._given = plain_json(given)
        return tool

    def for_template(self) -> dict[str, Any]:
        """The tool for the template, with its keys in the client's order, as in fine-tuning."""
        return self._given | {"function": without_nulls(self._given["function"])}


class ToolChoice(NamedTuple):
    mode: Literal["none", "auto", "required"]
    names: list[str]  # of the tools that may be called
    parallel: bool


class CalledFunction(Body):
    ignored = ("parsed_arguments",)

    name: Name
    arguments: Annotated[Any, AfterValidator(plain_json)] = ""

    @field_validator("arguments", mode="before")
    @classmethod
    def _parsed(cls, arguments: Any) -> Any:
        """The arguments as an object, which templates expect. Arguments that were cut short stay text."""
        with suppress(ValueError, TypeError, RecursionError):
            return json.loads(arguments)
        return arguments


class ToolCall(Body):
    ignored = ("index",)

    id: Text | None = None
    type: Literal["function"] = "function"
    function: CalledFunction

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.function.name, "arguments": self.function.arguments or {}}
        return without_nulls({"id": self.id, "type": self.type, "function": function})


def whole_arguments(given: Any) -> dict[str, Any]:
    """Earlier arguments as an object, for a template that writes each apart. A cut call keeps whole ones."""
    with suppress(ValueError, TypeError, RecursionError):
        return plain_json(json.loads(given + "}"))
    return given if isinstance(given, dict) else {}


def tool_choice(given: Any, tools: list[Tool], parallel: bool) -> ToolChoice:
    """The calls that a request's `tool_choice` and `parallel_tool_calls` allow."""
    offered = [tool.function.name for tool in tools]
    if len(set(offered)) < len(offered):
        raise ApiError(400, f"Two tools are named {max(offered, key=offered.count)!r}.", param="tools")
    choice = _read_tool_choice(given, offered)
    for name in choice.names:
        if name not in offered:
            message = f"tool_choice names {name!r:.200}, which is not among the tools."
            raise ApiError(400, message, param="tool_choice")
    if choice.mode == "required" and not choice.names:
        raise ApiError(400, "tool_choice requires a call, but there are no tools.", param="tool_choice")
    mode = choice.mode if choice.names else "none"
    return ToolChoice(mode, choice.names, choice.parallel and parallel)


def _read_tool_choice(given: Any, offered: list[str]) -> ToolChoice:
    """Parse `tool_choice`. A chat nests the details under their type's name, and a response does not."""

    def details(typed: Any) -> Any:
        return typed.get(typed["type"], typed)

    if given in ("none", "auto", "required"):
        return ToolChoice(given, offered, True)
    with suppress(KeyError, TypeError, AttributeError):
        if given["type"] == "function":
            return ToolChoice("required", [details(given)["name"]], False)
        if given["type"] == "allowed_tools" and (mode := details(given)["mode"]) in ("auto", "required"):
            return ToolChoice(mode, [details(tool)["name"] for tool in details(given)["tools"]], True)
    message = 'tool_choice should be "none", "auto", "required", a named function, or allowed_tools.'
    raise ApiError(400, message, param="tool_choice", code="invalid_value")
