"""Turning a chat request into its prompt, and into the form that its answer must take."""

from collections.abc import Container
from dataclasses import replace
from functools import cached_property
from typing import Any

from gptcli.checkpoint.contents import Checkpoint
from gptcli.config.schema import SamplingConfig
from gptcli.data.examples import Example
from gptcli.errors import notes
from gptcli.generation.loosening import loosened
from gptcli.generation.prompts import Prompt, chat_prompt
from gptcli.serve.answers import END_THINK, THINK, Thinking
from gptcli.serve.bodies import ChatBody
from gptcli.serve.errors import ApiError
from gptcli.serve.grammar import AnswerForm, Signature
from gptcli.serve.tools import Function, tool_choice, whole_arguments
from gptcli.tokenizer.chat import ChatFormat
from gptcli.tokenizer.chat_tools import TAGGED, CallFormat, call_format, with_own_calls, with_tools_as_text

_NO_PARAMETERS = {"additionalProperties": False}


class Chats:
    """Prepares chat requests for one model."""

    def __init__(self, checkpoint: Checkpoint, system: str | None, visible: Container[int]) -> None:
        """The `visible` control tokens are text to the grammar and to the parser."""
        self._checkpoint = checkpoint
        self._system = system
        self._controls = {
            name: token for token, name in checkpoint.tokenizer.control_names.items() if token not in visible
        }

    def prepare(self, body: ChatBody, options: SamplingConfig) -> tuple[Prompt, AnswerForm]:
        choice = tool_choice(body.tool_choice, body.tools, body.parallel_tool_calls)
        messages, variables = body.conversation(), body.template_variables()
        tools = [tool.for_template() for tool in body.tools]
        calls = self._call_format if tools else None
        checkpoint = self._checkpoint
        if Example(tuple(messages), tools=tuple(tools)).has_tools:
            checkpoint = replace(checkpoint, chat_template=self._tool_template)
            if self._call_format is None:
                # Such a model cannot judge when to call a tool, but the grammar can make it call one.
                calls = TAGGED if choice.mode == "required" else None
                checkpoint = replace(checkpoint, chat_template=with_tools_as_text(self._tool_template))
                tools = tools if calls else []
            elif self._call_format.notation != "json":
                for call in (call for message in messages for call in message.get("tool_calls", ())):
                    call["function"]["arguments"] = whole_arguments(call["function"]["arguments"])
        options = options.model_copy(update={"system": self._system})
        continuing = body.continue_final_message
        prompt = chat_prompt(messages, checkpoint, options, tools, variables, continuing=continuing)
        begun = prompt.text if continuing else ""

        schema = body.response_format.definition if body.response_format else None
        is_constrained = schema is not None or choice.mode == "required"
        if begun and is_constrained:
            message = "A schema or a required call covers a whole answer, so it cannot continue a message."
            raise ApiError(400, message, param="continue_final_message")
        allowed = [
            Signature(
                function.name,
                _parameters(function),
                f"tools[{place}].function.parameters",
                bool(function.strict),
            )
            for place, function in enumerate(tool.function for tool in body.tools)
            if calls and choice.mode != "none" and function.name in choice.names
        ]
        # A constraint that the server was started with covers the whole answer.
        is_preset = options.constraints and schema is None and calls is None
        return prompt, AnswerForm(
            controls=self._controls,
            thinking="off" if is_preset else self._thinking(prompt, begun, variables, is_constrained),
            schema=schema,
            calls=calls,
            tools=allowed,
            required=choice.mode == "required",
            parallel=choice.parallel and bool(tools and self._call_format),  # others would repeat their call
        )

    @cached_property
    def _tool_template(self) -> str:
        return with_own_calls(self._checkpoint.tokenizer, self._checkpoint.chat_template or "")

    @cached_property
    def _call_format(self) -> CallFormat | None:
        calls = call_format(ChatFormat(self._checkpoint.tokenizer, self._tool_template))
        if calls is None:
            notes.warning(
                "This model's chat template writes no tool calls that gptcli can read, "
                "so the model is shown tools only when a request requires a call."
            )
        return calls

    def _thinking(
        self, prompt: Prompt, begun: str, variables: dict[str, Any], is_constrained: bool
    ) -> Thinking:
        if begun:
            return "begun" if begun.lstrip().startswith(THINK) and END_THINK not in begun else "off"
        tokenizer = self._checkpoint.tokenizer
        ending = "".join(
            tokenizer.control_names.get(token) or tokenizer.decode([token]) for token in prompt.tokens[-32:]
        ).rstrip()
        if ending.endswith((THINK, END_THINK)):
            return "begun" if ending.endswith(THINK) else "off"
        # A constraint must not leave a way out into free text for a model that does not think.
        return "allowed" if not is_constrained or variables.get("enable_thinking", self._thinks) else "off"

    @cached_property
    def _thinks(self) -> bool:
        has_token = THINK in self._controls or THINK.encode() in self._checkpoint.tokenizer.pieces
        return has_token and THINK in (self._checkpoint.chat_template or "")


def _parameters(function: Function) -> dict[str, Any]:
    schema = {"type": "object"} | (function.parameters or _NO_PARAMETERS)
    return schema if function.strict else loosened(schema, {"type": "object"})
