"""The switch for reasoning in a chat template whose prompts open or close a thinking block, as in Qwen3.5."""

from gptcli.errors import InputError
from gptcli.tokenizer.base import Tokenizer
from gptcli.tokenizer.chat import OPEN_THINKING
from gptcli.tokenizer.chat_separators import jinja_prompter
from gptcli.tokenizer.huggingface import HubTokenizer


def default_thinking(tokenizer: Tokenizer, template: str | None) -> bool | None:
    """Whether the prompts leave a thinking block open by default. None unless `enable_thinking` decides."""
    if template is None or not isinstance(tokenizer, HubTokenizer):
        return None

    def is_open(text: str) -> bool | None:
        opening = OPEN_THINKING.search(
            jinja_prompter(text, tokenizer.roles)([{"role": "user", "content": "a"}])
        )
        return not opening[1] if opening else None

    try:
        has_switch = all(is_open(with_fixed_thinking(template, on)) is on for on in (False, True))
        return is_open(template) if has_switch else None
    except InputError:  # the template demands more of a conversation
        return None


def with_default_thinking(template: str, on: bool) -> str:
    """The template with another default for `enable_thinking`. As Jinja, it goes into exports too."""
    return f"{{% set enable_thinking = enable_thinking | default({str(on).lower()}) %}}{template}"


def with_fixed_thinking(template: str, on: bool) -> str:
    """The template with thinking on or off, whatever its caller asks for."""
    return f"{{% set enable_thinking = {str(on).lower()} %}}{template}"
