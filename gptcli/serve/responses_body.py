"""The body of a request to /v1/responses, and its translation into a chat request."""

from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from gptcli.serve.bodies import ConversationBody
from gptcli.serve.errors import ApiError
from gptcli.serve.fields import Body, JsonObject, Text, Tokens, joined
from gptcli.serve.tools import MOST_TOOLS, Name

LOGPROBS = "message.output_text.logprobs"
_TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "summary_text", "text")
_REQUIRED_FIELDS = {
    "message": ("role", "content"),
    "reasoning": (),
    "function_call": ("call_id", "name"),
    "function_call_output": ("call_id", "output"),
}
Content = Annotated[Text, BeforeValidator(partial(joined, kinds=_TEXT_PARTS))]


def _stateless(param: str) -> ApiError:
    message = (
        f"This server stores nothing, so it cannot honour {param}. "
        "Send the whole conversation as input, with the output items of each earlier response."
    )
    return ApiError(400, message, param=param, code="unsupported_parameter")


class InputItem(Body):
    """An item of the input: a message, reasoning, a function call, or a call's output."""

    ignored = ("id", "status", "phase", "parsed_arguments")

    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content | None = None
    summary: Content | None = None
    call_id: Text | None = None
    name: Name | None = None
    arguments: Text = ""
    output: Content | None = None

    @model_validator(mode="before")
    @classmethod
    def _no_reference(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and (fields.get("type") == "item_reference" or list(fields) == ["id"]):
            raise _stateless("input")
        return fields

    @model_validator(mode="after")
    def _fits_type(self) -> Self:
        for name in _REQUIRED_FIELDS[self.type]:
            if getattr(self, name) is None:
                raise ValueError(f"should have its {name}")
        return self


class TextOptions(Body):
    ignored = ("verbosity",)

    format: JsonObject | None = None  # checked as the chat's response_format


class Reasoning(Body):
    ignored = ("summary", "generate_summary")  # the reasoning is returned whole

    effort: Text | None = None


class ResponsesBody(ConversationBody):
    neutral = ConversationBody.neutral | {"background": [False], "truncation": ["disabled"]}

    input: Annotated[list[InputItem], Field(min_length=1, fail_fast=True)]
    instructions: Text | None = None
    tools: Annotated[list[JsonObject], Field(max_length=MOST_TOOLS, fail_fast=True)] = []
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    max_output_tokens: Tokens | None = None
    # Reasoning is returned as text, so there is nothing to encrypt.
    include: list[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] = []

    @model_validator(mode="before")
    @classmethod
    def _needs_no_state(cls, fields: dict[str, Any]) -> dict[str, Any]:
        for name in ("previous_response_id", "conversation", "prompt", "background", "store"):
            if fields.get(name):
                raise _stateless(name)
        return fields

    @field_validator("input", mode="before")
    @classmethod
    def _as_items(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    def as_chat(self) -> dict[str, Any]:
        """The body of the same request to /v1/chat/completions."""
        shared = self.model_fields_set & set(ConversationBody.model_fields)
        fields = {name: getattr(self, name) for name in shared}
        if form := self.text.format:
            named = {key: form[key] for key in form if key != "type"}
            schema = None if form.get("schema") is None else named
            fields["response_format"] = {"type": form.get("type"), "json_schema": schema}
        return fields | {
            "messages": self._messages(),
            "tools": [
                {"type": tool.get("type"), "function": {key: tool[key] for key in tool if key != "type"}}
                for tool in self.tools
            ],
            "max_tokens": self.max_output_tokens,
            "reasoning_effort": self.reasoning.effort,
            "logprobs": LOGPROBS in self.include or self.top_logprobs > 0,
        }

    def _messages(self) -> list[dict[str, Any]]:
        """The input as chat messages. Reasoning, a message and calls, in that order, make one turn."""
        messages: list[dict[str, Any]] = []
        called: set[str | None] = set()

        def answer(*later: str) -> dict[str, Any]:
            if not messages or messages[-1]["role"] != "assistant" or messages[-1].keys() & set(later):
                messages.append({"role": "assistant"})
            return messages[-1]

        for place, item in enumerate(self.input):
            if item.type == "reasoning":
                turn = answer("reasoning_content", "content", "tool_calls")
                turn["reasoning_content"] = item.content or item.summary
            elif item.type == "function_call":
                function = {"name": item.name, "arguments": item.arguments}
                answer().setdefault("tool_calls", []).append({"id": item.call_id, "function": function})
                called.add(item.call_id)
            elif item.type == "function_call_output":
                if item.call_id not in called:
                    message = (
                        f"No earlier item of the input is the function_call {item.call_id!r:.80}. "
                        "This server stores nothing, so send the call along with its output."
                    )
                    raise ApiError(400, message, param=f"input[{place}].call_id")
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
            elif item.role == "assistant":
                answer("content", "tool_calls")["content"] = item.content
            else:
                messages.append({"role": item.role, "content": item.content})
        if self.instructions is not None:
            has_system = messages[0]["role"] in ("system", "developer")  # many templates take only one
            texts = [self.instructions, *([messages.pop(0)["content"]] if has_system else [])]
            messages.insert(0, {"role": "system", "content": "\n\n".join(texts)})
        return messages
