"""Setting a template's switch for reasoning from the examples, to prompt a run as it was trained."""

from itertools import islice

from gptcli.data.corpus import Corpus
from gptcli.data.examples import Example
from gptcli.errors import notes
from gptcli.tokenizer.base import Tokenizer
from gptcli.tokenizer.messages import is_scored

_SAMPLED_CHATS = 1000


def thinking_as_examples_do(corpus: Corpus, tokenizer: Tokenizer, template: str | None) -> str | None:
    """The template, with thinking on by default if most of the examples have reasoning, and else off."""
    if template is None or not corpus.has_examples:
        return template
    from gptcli.tokenizer.chat_thinking import (  # jinja2 is slow to import
        default_thinking,
        with_default_thinking,
    )
    from gptcli.tokenizer.chat_training import reasoning_of

    if (thinks := default_thinking(tokenizer, template)) is None:
        return template
    chats = (each for each in corpus.training.documents() if isinstance(each, Example) and each.templated)
    reasoned = [
        any(map(reasoning_of, filter(is_scored, chat.messages))) for chat in islice(chats, _SAMPLED_CHATS)
    ]
    if not reasoned or (2 * sum(reasoned) > len(reasoned)) == thinks:
        return template
    share, state = ("At most half", "off") if thinks else ("Most", "on")
    notes.info(f"{share} of the examples have reasoning, so the run's chat template turns thinking {state}.")
    return with_default_thinking(template, not thinks)
