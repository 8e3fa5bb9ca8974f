"""Decoding control tokens: a chat template's markers are hidden, and the others show by their names."""

from contextlib import suppress
from functools import cached_property

from gptcli.checkpoint.contents import Checkpoint
from gptcli.errors import InputError

PYTHON_TAG = "<|python_tag|>"  # Llama 3 often puts it before a tool call, though its template does not
_PROBE_ROLES = (("user", "assistant", "user"), ("system", "user"), ("user", "assistant", "tool"))


class Spelling:
    """The bytes that each token adds to a sample's text."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.tokenizer = checkpoint.tokenizer
        self._checkpoint = checkpoint

    def piece(self, token: int) -> bytes:
        """A token's bytes. They are empty for a marker, and for an id that is only padding."""
        pieces = self.tokenizer.pieces
        return (pieces[token] if token < len(pieces) else None) or self.visible.get(token, "").encode()

    @cached_property
    def visible(self) -> dict[int, str]:
        """The control tokens that neither begin nor end a text, and that the chat template does not write."""
        tokenizer, template = self.tokenizer, self._checkpoint.chat_template
        hidden = {tokenizer.start_id, self._checkpoint.answer_end, *tokenizer.stop_ids}
        names = {
            token: name
            for token, name in tokenizer.control_names.items()
            if token not in hidden and name != PYTHON_TAG and name not in (template or "")
        }
        if names and template:
            from gptcli.tokenizer.chat import ChatFormat  # jinja2 is slow to import

            for roles in _PROBE_ROLES:  # a template may also put a marker together, as in '<|' + role + '|>'
                with suppress(InputError):
                    messages = [{"role": role, "content": "a"} for role in roles]
                    for token in ChatFormat(tokenizer, template).prompt(messages):
                        names.pop(token, None)
        return names
