"""The checkers of rewards.py and the benchmark, in the form that TRL and gptcli both take."""

import json
import re
import zlib


def brief(completions, **columns):
    """One finished sentence of at most ten words."""
    texts = [reply[0]["content"].strip() for reply in completions]
    return [float(0 < len(text.split()) <= 10 and text.endswith((".", '."', "!", "?"))) for text in texts]


def json_object(completions, **columns):
    """A JSON object whose one key is `answer`, with more than the prompt's three dots."""

    def fits(text):
        try:
            ((key, value),) = json.loads(text).items()
            return key == "answer" and any(map(str.isalnum, str(value)))
        except (ValueError, AttributeError):
            return False

    return [float(fits(reply[0]["content"])) for reply in completions]


def without_the(completions, **columns):
    """A reply that never says "the"."""
    return [float(not re.search(r"\bthe\b", reply[0]["content"], re.IGNORECASE)) for reply in completions]


def always_differs(completions, **columns):
    """A number that differs within every group, so that no backward pass is saved."""
    return [zlib.crc32(f"{at}{reply}".encode()) / 2**32 for at, reply in enumerate(completions)]
