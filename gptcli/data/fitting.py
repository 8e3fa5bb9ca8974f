"""Fitting examples into the training window. An answer is never learned without its question."""

import bisect
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from gptcli.data.example_tokens import Encoded, ExampleEncoder
from gptcli.data.examples import Document, Example
from gptcli.data.tokens import Marked
from gptcli.tokenizer.messages import as_context, exchange_starts, is_scored

LONGEST_NEW_CONTEXT = 8192  # that examples can ask of a model that is trained from scratch
_GUESSES, _MANY_ANSWERS = 5, 100

NO_ANSWER, TOO_LONG = "with no answer", "too long for the context"


@dataclass
class Fitted:
    """The training sequences of one example, or the reason that it has none."""

    sequences: list[Encoded] = field(default_factory=list)  # of a pair, the chosen side and the rejected one
    left_out: str | None = None  # the reason, if there are none
    is_cut: bool = False  # some answers are learned without the oldest turns
    lost_answers: int = 0  # of a cut conversation, those that are too long even with only their question


@dataclass
class Counts:
    """Counts of the examples that are learned, cut and left out, which `train` and `inspect data` report."""

    examples: int = 0  # that are learned from
    tokens: int = 0
    longest: int = 0  # the context that the longest sequence needs
    cut: int = 0
    lost_answers: int = 0
    left_out: dict[str, int] = field(default_factory=dict)

    def add(self, fitted: Fitted) -> None:
        if fitted.left_out:
            self.left_out[fitted.left_out] = self.left_out.get(fitted.left_out, 0) + 1
            return
        self.examples += 1
        self.tokens += sum(len(each.marked.tokens) for each in fitted.sequences)
        self.longest = max(self.longest, *(each.length for each in fitted.sequences))
        self.cut += fitted.is_cut
        self.lost_answers += fitted.lost_answers

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(
            self.examples + other.examples,
            self.tokens + other.tokens,
            max(self.longest, other.longest),
            self.cut + other.cut,
            self.lost_answers + other.lost_answers,
            dict(Counter(self.left_out) + Counter(other.left_out)),
        )

    def why_empty(self, part: str, name: str, context: int = 0, *, may_shrink: bool = False) -> str:
        """The refusal of a part that has no example left. `may_shrink`: the user did not set the context."""
        if TOO_LONG not in self.left_out:
            return f"No {part} example in {name} has an assistant's answer to learn from."
        return (
            f"Every {part} example in {name} is {TOO_LONG} of {context:,} tokens, with its question. "
            f"{'Shorten them, or use another model' if may_shrink else 'Raise --context'}."
        )

    def warnings(self, context: int) -> Iterator[str]:
        if unanswered := self.left_out.get(NO_ANSWER):
            yield f"Left out {_examples(unanswered)} with no assistant's answer."
        if too_long := self.left_out.get(TOO_LONG):
            yield (
                f"Left out {_examples(too_long)}, as the question and its answer do not fit in the context "
                f"of {context:,} tokens."
            )
        if self.cut:
            lost = f" {self.lost_answers:,} of their answers do not fit even so, and are left out."
            yield (
                f"In {_examples(self.cut)} over the context of {context:,} tokens, the later answers are "
                f"learned without the oldest turns.{lost * bool(self.lost_answers)}"
            )


def fit(document: Document, encoder: ExampleEncoder, limit: int | None) -> Fitted:
    """The sequences of a document, none of which needs a context over `limit`."""
    if isinstance(document, Example) and document.rejected:
        return _fit_pair(document, encoder, limit)
    if limit and isinstance(document, Example) and _is_far_too_long(document, encoder, limit):
        _add_parts(document, encoder, limit, fitted := Fitted(is_cut=True))
        return fitted if fitted.sequences else Fitted(left_out=TOO_LONG)
    whole = [each for each in encoder.sequences(document) if each.length]
    if not whole:
        return Fitted(left_out=NO_ANSWER)
    if isinstance(document, str) and encoder.whole_texts:
        windows = list(_windows(whole[0], encoder, limit or whole[0].length))
        return Fitted(windows, is_cut=len(windows) > 1)
    if isinstance(document, str) and (window := encoder.text_window):
        return Fitted(list(_windows(whole[0], encoder, min(limit or window, window))))
    fitted = Fitted()
    for each in whole:
        if limit is None or each.length <= limit:
            fitted.sequences.append(each)
        elif isinstance(each.shows, Example) and each.shows.templated:
            fitted.is_cut = True
            _add_parts(each.shows, encoder, limit, fitted)
    return fitted if fitted.sequences else Fitted(left_out=TOO_LONG)


def first_exchange(document: Document) -> Document:
    """A conversation up to its second question. Any other document stays whole."""
    if isinstance(document, str) or not document.templated or document.rejected:
        return document
    starts = exchange_starts(document.messages)
    return _exchanges(document, starts, 0, 1) if len(starts) > 1 else document


def without_oldest_turns(example: Example, fits: Callable[[Example], bool]) -> Example | None:
    """The system prompt and as many of the last exchanges as `fits` allows. None if even one is too long."""
    starts = exchange_starts(example.messages)
    shorter = lambda dropped: _exchanges(example, starts, dropped, len(starts))  # noqa: E731
    dropped = bisect.bisect_left(range(len(starts)), True, key=lambda count: fits(shorter(count)))
    return shorter(dropped) if dropped < len(starts) else None


def _fit_pair(pair: Example, encoder: ExampleEncoder, limit: int | None) -> Fitted:
    """Fit a preference pair. Both sides lose the same turns, so that they keep the same prompt."""

    def sides(example: Example) -> list[Encoded]:
        return [encoder.single(example), encoder.single(example.rejected_side)]

    def fits(example: Example) -> bool:
        return all(side.length <= (limit or 0) for side in sides(example))

    whole, answers = sides(pair), len(pair.messages) - len(pair.prompt)
    if not all(side.length for side in whole):
        return Fitted(left_out=NO_ANSWER)
    if limit is None or all(side.length <= limit for side in whole):
        return Fitted(whole)
    prompt, chosen = replace(pair, messages=pair.prompt), pair.messages[-answers:]
    shorter = pair.templated and without_oldest_turns(
        prompt, lambda kept: fits(replace(kept, messages=kept.messages + chosen))
    )
    if not shorter:
        return Fitted(left_out=TOO_LONG)
    return Fitted(sides(replace(shorter, messages=shorter.messages + chosen)), is_cut=True)


def _add_parts(example: Example, encoder: ExampleEncoder, limit: int, fitted: Fitted) -> None:
    """Cut a conversation from its end into runs of whole exchanges, each after the system prompt."""

    starts = exchange_starts(example.messages)
    parts: list[Encoded] = []
    end, count = len(starts), 1
    while end > 0:
        if not any(map(is_scored, _exchanges(example, starts, end - 1, end).messages)):
            end -= 1
            continue
        first = _first_that_fits(example, starts, end, count, encoder, limit)
        # A run's first answer is learned in the next run, where it has a history too.
        scored_from = first + (0 < first < end - 1)
        part = _exchanges(example, starts, first, end, scored_from)
        kept = [each for each in encoder.sequences(part) if 0 < each.length <= limit]
        fitted.lost_answers += _answers(part) - sum(_answers(each.shows) for each in kept)
        parts[:0] = kept
        end, count = scored_from, end - first
    fitted.sequences += parts
    fitted.lost_answers += 0 if starts else _answers(example)


def _first_that_fits(
    example: Example, starts: list[int], end: int, count: int, encoder: ExampleEncoder, limit: int
) -> int:
    """The first exchange of the longest run before `end` that fits. `count` is a guess at its length."""

    def length(first: int) -> int:
        return _length(_exchanges(example, starts, first, end), encoder)

    # Each try renders a whole run. Exchanges are mostly alike, so a proportion finds it in a few.
    too_early, fitting = -1, end - 1
    for _ in range(_GUESSES):
        if too_early + 1 < fitting:
            first = min(max(end - count, too_early + 1), fitting - 1)
            size = length(first)
            too_early, fitting = (too_early, first) if size <= limit else (first, fitting)
            count = (end - first) * limit // max(size, 1)
    return bisect.bisect_left(range(fitting), True, too_early + 1, key=lambda first: length(first) <= limit)


def _is_far_too_long(example: Example, encoder: ExampleEncoder, limit: int) -> bool:
    """Whether a conversation is so long that it is not worth encoding whole before it is cut."""
    return example.templated and _answers(example) > _MANY_ANSWERS and _length(example, encoder) > 2 * limit


def _length(example: Example, encoder: ExampleEncoder) -> int:
    """The context that a whole conversation needs, without the work of finding its answers."""
    return encoder.chat_for(example).length(list(example.messages), example.tools, example.options) - 1


def _exchanges(example: Example, starts: list[int], first: int, end: int, scored_from: int = 0) -> Example:
    """The exchanges from `first` to before `end`, after whatever precedes the first question."""
    begin, scored = starts[first], starts[max(first, scored_from)]
    stop = starts[end] if end < len(starts) else len(example.messages)
    context = example.messages[: starts[0]] if first else ()
    context += example.messages[begin:scored]
    lead = tuple(as_context(context))
    return replace(example, messages=lead + example.messages[scored if first else 0 : stop])


def _answers(document: Document) -> int:
    return 1 if isinstance(document, str) else sum(map(is_scored, document.messages))


def _windows(text: Encoded, encoder: ExampleEncoder, window: int) -> Iterator[Encoded]:
    """A plain text, which has no question to lose, in windows that each begin with any BOS."""
    if text.length <= window:
        yield text
        return
    bos = encoder.text.bos if window > len(encoder.text.bos) else []
    start = 0
    while start < text.length:
        opening = bos if start else []
        own = text.marked.tokens[start : start + window + 1 - len(opening)].tolist()
        scored = np.arange(len(opening + own)) > len(opening)
        stretches = [(encoder.text.spell(opening + own[:1]), False), (encoder.text.spell(own[1:]), True)]
        yield Encoded(Marked(np.array(opening + own), scored), stretches, text.shows)
        start += len(own) - 1


def _examples(count: int) -> str:
    return f"{count:,} example{'s' * (count > 1)}"
