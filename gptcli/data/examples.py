"""An example for fine-tuning: a conversation, a prompt and its completion, or a preference pair."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

from gptcli.data.turns import Turn
from gptcli.tokenizer.messages import is_scored


@dataclass(frozen=True)
class Example:
    """A conversation, or a bare prompt and its completion.

    The messages have the form that `tokenizer.chat` describes. Each of the assistant's is scored, unless its
    `weight` is 0. In a preference pair they end with the chosen answer, and `rejected` can take its place.
    """

    messages: tuple[Turn, ...]
    templated: bool = True  # False: the contents are joined as they are
    tools: tuple[dict[str, Any], ...] = ()
    rejected: tuple[Turn, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)  # for the chat template, such as `enable_thinking`

    @property
    def prompt(self) -> tuple[Turn, ...]:
        """The messages before the first that is scored."""
        return self.messages[: next((i for i, turn in enumerate(self.messages) if is_scored(turn)), None)]

    @property
    def last_prompt(self) -> tuple[Turn, ...]:
        """All the messages but a closing answer."""
        return (
            self.messages[:-1]
            if self.messages and self.messages[-1]["role"] == "assistant"
            else self.messages
        )

    @property
    def rejected_side(self) -> "Example":
        """A pair's prompt with its rejected answer."""
        return replace(self, messages=self.prompt + self.rejected, rejected=())

    @property
    def has_tools(self) -> bool:
        turns = self.messages + self.rejected
        return bool(self.tools) or any("tool_calls" in turn or turn["role"] == "tool" for turn in turns)

    @property
    def text(self) -> str:
        """The example's text, with the default template's tags, to size it and to learn a vocabulary."""
        lines = [f"Tools: {json.dumps(self.tools, ensure_ascii=False)}"] if self.tools else []
        for turn in self.messages + self.rejected:
            if "reasoning_content" in turn:
                lines.append(f"<think>{turn['reasoning_content']}</think>")
            lines.append("Tool: " * (turn["role"] == "tool") + turn["content"])
            if "tool_calls" in turn:
                lines.append(f"<tool_call>{json.dumps(turn['tool_calls'], ensure_ascii=False)}</tool_call>")
        return "\n".join(lines)

    def to_json(self) -> dict[str, Any]:
        """A record in one of the dataset shapes, so that a file of them can be read as data."""
        if not self.templated:
            contents = [turn["content"] for turn in self.messages + self.rejected]
            if [is_scored(turn) for turn in self.messages] != [False, True]:
                return {
                    "segments": [
                        {"label": is_scored(turn), "text": turn["content"]} for turn in self.messages
                    ]
                }
            keys = ("prompt", "chosen", "rejected") if self.rejected else ("prompt", "completion")
            return dict(zip(keys, contents, strict=True))
        record: dict[str, Any] = {"messages": self.messages}
        if self.rejected:
            record = {
                "prompt": self.prompt,
                "chosen": self.messages[len(self.prompt) :],
                "rejected": self.rejected,
            }
        record |= {"tools": self.tools} if self.tools else {}
        return record | ({"chat_template_kwargs": self.options} if self.options else {})

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Example":
        """The example that `to_json` wrote. Nothing is checked."""
        if "segments" in stored:
            return cls(
                tuple(plain_turn(part["text"], part["label"]) for part in stored["segments"]), templated=False
            )
        if isinstance(stored.get("prompt"), str):
            messages = (
                plain_turn(stored["prompt"], False),
                plain_turn(stored.get("completion", stored.get("chosen")), True),
            )
            return cls(
                messages,
                False,
                rejected=(plain_turn(stored["rejected"], True),) if "rejected" in stored else (),
            )
        return cls(
            tuple(stored["messages"] if "messages" in stored else stored["prompt"] + stored["chosen"]),
            tools=tuple(stored.get("tools", ())),
            rejected=tuple(stored.get("rejected", ())),
            options=stored.get("chat_template_kwargs", {}),
        )


Document = str | Example


def text_of(document: Document) -> str:
    return document if isinstance(document, str) else document.text


class LeftOut(Exception):
    """A record with nothing to learn from. The message is the reason, as it follows a count."""


def plain_turn(content: Any, scored: bool) -> Turn:
    return {"role": "assistant" if scored else "user", "content": content}
