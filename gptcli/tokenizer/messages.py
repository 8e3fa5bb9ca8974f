"""The messages of a conversation: which are scored, and where its exchanges begin."""

from collections.abc import Iterable
from typing import Any

Message = dict[str, Any]


def is_scored(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def as_context(messages: Iterable[Message]) -> list[Message]:
    """The same messages, with none of them scored."""
    return [message | {"weight": 0} if is_scored(message) else message for message in messages]


def exchange_starts(messages: Iterable[Message]) -> list[int]:
    """The index of each exchange's first message. An exchange runs from one question to the next."""
    roles = [message["role"] for message in messages]
    return [at for at, role in enumerate(roles) if role == "user" and roles[at - 1 : at] != ["user"]]
