"""The request bodies of completions and chats. A parameter that cannot be honoured is refused by name."""

import json
import re
from functools import cached_property, partial
from itertools import groupby
from typing import Annotated, Any, Literal, Self, TypeVar

from fastapi import Request
from pydantic import (
    AfterValidator,
    AliasChoices,
    BeforeValidator,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from gptcli.config.schema import SamplingConfig
from gptcli.config.values import SEED_LIMIT, NonNegative, Share
from gptcli.generation.loosening import loosened
from gptcli.serve.errors import ApiError
from gptcli.serve.fields import (
    Body,
    JsonObject,
    Text,
    Tokens,
    joined,
    plain_json,
    whole_characters,
    without_nulls,
)
from gptcli.serve.tools import MOST_TOOLS, Tool, ToolCall


def _stops(value: Any) -> Any:
    texts = [value] if isinstance(value, str) else value
    return [text for text in texts if text != ""] if isinstance(texts, list) else texts


Alternatives = Annotated[int, Field(ge=0, le=20)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]
Penalty = Annotated[float, Field(ge=-2, le=2)]


class SamplerBody(Body):
    """The sampler's settings in a request. None keeps the value that the server was started with."""

    temperature: NonNegative | None = None
    top_k: Annotated[int, Field(ge=-1, le=10**12)] | None = None
    top_p: Share | None = None
    min_p: Share | None = None

    def options(self, defaults: SamplingConfig) -> SamplingConfig:
        given = self.model_dump(include=set(SamplingConfig.model_fields), exclude_none=True)
        if self.top_k == -1:  # "off" in vLLM
            given["top_k"] = 0
        if self.top_p == 0:
            given |= {"top_p": 1.0, "temperature": 0.0}
        return defaults.model_copy(update=given)


class StreamOptions(Body):
    ignored = ("include_obfuscation",)

    include_usage: bool = False


class GenerationBody(SamplerBody):
    model: str | None = None
    stop: Annotated[list[Stop], Field(max_length=16), BeforeValidator(_stops)] | None = None
    seed: Annotated[int, AfterValidator(lambda seed: seed % SEED_LIMIT)] | None = None
    # Beyond these bounds logits could overflow, and fail the step that other requests share.
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[int, float] | None = None
    ignore_eos: bool | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None  # a label for the caller's own records

    @field_validator("logit_bias", mode="plain")
    @classmethod
    def _by_token_id(cls, biases: Any) -> dict[int, float]:
        if isinstance(biases, dict) and all(
            re.fullmatch("[0-9]{1,12}", str(token)) and type(bias) in (int, float) and -100 <= bias <= 100
            for token, bias in biases.items()
        ):
            return {int(token): float(bias) for token, bias in biases.items()}
        raise ValueError('should give token ids a bias from -100 to 100, as in {"50256": -100}')


class NamedSchema(Body):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # unless it is false, a schema is enforced in full or refused
    definition: JsonObject = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _fits_type(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('should have a JSON schema if its type is "json_schema", and otherwise none')
        return self

    @cached_property
    def definition(self) -> dict[str, Any] | None:
        """The schema that an answer must fit, if any."""
        if named := self.json_schema:
            return loosened(named.definition, {}) if named.strict is False else named.definition
        return {"type": "object"} if self.type == "json_object" else None

    def applied_to(self, options: SamplingConfig) -> SamplingConfig:
        """The options with this format in the place of any constraint that the server was started with."""
        return options.model_copy(update={"json_schema": self.definition, "regex": None, "choice": []})


class ChoicesBody(GenerationBody):
    """The fields that a completion and a chat have in common."""

    max_tokens: Tokens | None = None
    n: Annotated[int, Field(ge=1)] = 1
    response_format: ResponseFormat | None = None


class CompletionBody(ChoicesBody):
    neutral = {"suffix": [""]}

    prompt: list[Text] | list[list[int]] = [""]
    echo: bool = False
    logprobs: Alternatives | None = None
    best_of: int | None = None

    @field_validator("prompt", mode="plain")
    @classmethod
    def _as_list_of_prompts(cls, value: Any) -> Any:
        def is_ids(value: Any) -> bool:
            return isinstance(value, list) and bool(value) and all(type(token) is int for token in value)

        prompts = [value] if isinstance(value, str) or is_ids(value) else value
        if isinstance(prompts, list) and prompts:
            if all(isinstance(prompt, str) for prompt in prompts):
                return [whole_characters(prompt) for prompt in prompts]
            if all(map(is_ids, prompts)):
                return prompts
        raise ValueError("should be a text, a list of token ids, or a list of either kind, and no empty list")

    @model_validator(mode="after")
    def _check_best_of(self) -> Self:
        if self.best_of not in (None, 1, self.n):
            raise _unsupported("best_of", " Leave it out, or make it equal to n.")
        return self


class ChatMessage(Body):
    neutral = {"tool_calls": [[]], "annotations": [[]]}
    ignored = ("parsed",)

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Text, BeforeValidator(partial(joined, kinds=("text",)))]
    name: Text | None = None
    reasoning_content: Text | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: list[ToolCall] | None = None
    tool_call_id: Text | None = None

    @model_validator(mode="before")
    @classmethod
    def _answer_needs_no_content(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and fields.get("role") == "assistant" and fields.get("content") is None:
            return fields | {"content": ""}
        return fields

    @model_validator(mode="after")
    def _fits_role(self) -> Self:
        if self.role != "assistant" and (self.tool_calls or self.reasoning_content):
            raise ValueError("should have the role assistant, since it holds tool calls or reasoning")
        return self

    def for_template(self) -> dict[str, Any]:
        """The message as chat templates expect it. They call the developer role `system`."""
        role = "system" if self.role == "developer" else self.role
        calls = [call.for_template() for call in self.tool_calls] if self.tool_calls else None
        return without_nulls(dict(self) | {"role": role, "tool_calls": calls})


class ConversationBody(GenerationBody):
    """The fields that a chat and a response have in common."""

    neutral = {"store": [False]}
    # Hints about cost, speed and style, which OpenAI's own models are free to pass over too.
    ignored = ("service_tier", "prompt_cache_retention", "prompt_cache_options", "prediction", "verbosity")

    tool_choice: Annotated[Any, AfterValidator(plain_json)] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: JsonObject = {}
    enable_thinking: bool | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None  # vLLM's clients turn it off to continue a message
    top_logprobs: Alternatives = 0
    # More labels, which have no bearing on the answer.
    metadata: dict[str, str] | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    @field_validator("chat_template_kwargs")
    @classmethod
    def _no_reserved_variables(cls, variables: dict[str, Any]) -> dict[str, Any]:
        for name in ("messages", "tools", "add_generation_prompt", "bos_token", "eos_token"):
            if name in variables:
                raise ValueError(f"should not hold {name}, which the server sets")
        if "continue_final_message" in variables:
            raise ValueError("should not hold continue_final_message, which goes in the body itself")
        return variables


class ChatBody(ConversationBody, ChoicesBody):
    neutral = ConversationBody.neutral | {
        "functions": [[]],
        "function_call": ["none", "auto"],
        "modalities": [["text"]],
    }

    messages: Annotated[list[ChatMessage], Field(min_length=1, fail_fast=True)]
    tools: Annotated[list[Tool], Field(max_length=MOST_TOOLS, fail_fast=True)] = []
    reasoning_effort: Text | None = None
    max_completion_tokens: Tokens | None = None
    logprobs: bool = False

    @model_validator(mode="after")
    def _reconcile(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs: true.", param="top_logprobs")
        if self.max_completion_tokens is not None:
            if self.max_tokens not in (None, self.max_completion_tokens):
                raise ApiError(400, "Give max_tokens or max_completion_tokens, not both.", param="max_tokens")
            self.max_tokens = self.max_completion_tokens
        if self.add_generation_prompt == self.continue_final_message:
            raise _unsupported("add_generation_prompt", " Make it the opposite of continue_final_message.")
        if self.continue_final_message and self.messages[-1].tool_calls:
            raise ApiError(400, "Tool calls cannot be continued.", param="continue_final_message")
        return self

    def conversation(self) -> list[dict[str, Any]]:
        """The messages for the template. Few templates show ids, so results are put in their calls' order."""
        messages: list[dict[str, Any]] = []
        order: dict[str | None, int] = {}
        for are_results, alike in groupby(self.messages, lambda message: message.role == "tool"):
            run = list(alike)
            if are_results:
                run.sort(key=lambda result: order.get(result.tool_call_id, len(order)))
            else:
                order = {call.id: place for place, call in enumerate(run[-1].tool_calls or ())}
            messages += (message.for_template() for message in run)
        return messages

    def template_variables(self) -> dict[str, Any]:
        """The template's variables. An effort also sets `enable_thinking`, which more templates know."""
        effort = self.reasoning_effort
        implied = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
        return implied | without_nulls({"enable_thinking": self.enable_thinking}) | self.chat_template_kwargs


BodyT = TypeVar("BodyT", bound=Body)


async def read_body(request: Request, schema: type[BodyT]) -> BodyT:
    # A form on another site can send any other type without the browser asking us first.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "Send the body with `Content-Type: application/json`.")
    try:
        fields = json.loads(await request.body())
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "The body should be a JSON object.")
    return validated(fields, schema)


def validated(fields: dict[str, Any], schema: type[BodyT]) -> BodyT:
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part:.80}" for part in problem["loc"])[1:]
    if problem["type"] == "extra_forbidden":
        if param == "messages":
            raise _unsupported(param, " A chat goes to /v1/chat/completions.")
        values = schema.neutral.get(param)
        raise _unsupported(param, f" Leave it out{f', or send {json.dumps(values[0])}' if values else ''}.")
    if problem["type"] == "missing":
        raise ApiError(400, f"{param} is missing.", param=param, code="missing_required_parameter")
    reason = "should be a JSON object" if problem["type"] == "model_type" else problem["msg"]
    reason = reason.removeprefix("Value error, ")
    reason = reason[reason.find("should") :] if "should" in reason else f"is not valid ({reason})"
    raise ApiError(400, f"{param or 'The body'} {reason}.", param=param or None, code="invalid_value")


def _unsupported(param: str, advice: str) -> ApiError:
    message = f"This server cannot honour {param}.{advice}"
    return ApiError(400, message, param=param, code="unsupported_parameter")
