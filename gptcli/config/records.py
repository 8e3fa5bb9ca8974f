"""Records that are given in Python, in the place of a file."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, Self


class Records(str):
    """A location whose text is a name for messages, and which holds its records as JSONL."""

    content: bytes

    @classmethod
    def of(cls, records: Sequence[Mapping[str, Any]]) -> Self:
        lines = []
        for number, record in enumerate(records, 1):
            try:
                lines.append(json.dumps(dict(record), default=lambda array: array.tolist()) + "\n")
            except (TypeError, ValueError, AttributeError, RecursionError):
                raise ValueError(f"should be dicts that JSON can hold, and item {number:,} is not") from None
        content = "".join(lines).encode()
        location = cls(f"records-{hashlib.sha256(content).hexdigest()[:8]}")
        location.content = content
        return location
