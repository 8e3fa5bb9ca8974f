"""Records that are given in Python, in the place of a file."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any, Self


def _to_json_value(value: Any) -> Any:
    """Convert the values of a table's rows that JSON lacks: arrays, their numbers, and dates."""
    return value.isoformat() if isinstance(value, date) else value.tolist()


class Records(str):
    """A location whose text is a name for messages, and which holds its records as JSONL."""

    content: bytes

    @classmethod
    def of(cls, records: Sequence[Mapping[str, Any]]) -> Self:
        lines = []
        for number, record in enumerate(records, 1):
            try:
                lines.append(json.dumps(dict(record), default=_to_json_value) + "\n")
            except (TypeError, ValueError, AttributeError, RecursionError):
                raise ValueError(f"should be dicts that JSON can hold (see item {number:,})") from None
        content = "".join(lines).encode()
        location = cls(f"records-{hashlib.sha256(content).hexdigest()[:8]}")
        location.content = content
        return location
