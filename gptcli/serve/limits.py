"""The server's limits on requests and on time. Together they bound its memory."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 1 << 20
    context: int = 8192  # the most tokens in a slot of the cache, whatever the model could take
    max_tokens: int = 4096  # of a completion, or of a chat that runs past the context
    sharing: int = 1  # models whose caches share the memory
    choices: int = 64  # prompts times n
    texts: int = 1024  # to classify in one request
    request_tokens: int = 65_536  # prompts and max_tokens, over all choices
    queue: int = 256  # choices that wait for a slot
    open_requests: int = 512  # also those that are still being received or sent
    patience_seconds: float = 30  # for a body to arrive, and for a client to read on
    # Work that takes longer than these is stuck. Both are far beyond what sound work needs.
    text_seconds: float = 30  # to render and encode a prompt, or to write a reply as JSON
    step_seconds: float = 300  # for one step of the engine
