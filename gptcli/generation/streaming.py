"""Generating for a stream of prompts of any length, in order and in level memory."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator

from gptcli.config.schema import SamplingConfig
from gptcli.errors import GptcliError
from gptcli.generation.decoding import Decoder
from gptcli.generation.events import Failed, Finished
from gptcli.generation.prompts import Prompt
from gptcli.generation.sequence import Sequence, capacity_for

Outcome = Finished | GptcliError  # of one sample
_LOOKAHEAD = 256  # prompts, whose longest decides the size of the slots
_Chunk = list[Prompt | GptcliError]


def stream_samples(
    decoder: Decoder, prompts: Iterable[Prompt | GptcliError], options: SamplingConfig, first: int, count: int
) -> Iterator[list[Outcome]]:
    """Each prompt's samples, in order. An error in a prompt's place is the outcome of all its samples.

    The prompts are numbered from `first`, so each has the same seeds wherever the stream begins. There are
    `count` of them. The slots stay full from one chunk to the next, unless they have to change their size.
    """
    context, each = decoder.engine.arch.context, options.num_samples
    grammar, numbers, capacity = decoder.grammar(options), itertools.count(first), 0
    unfinished = deque[int]()  # the numbers of the prompts that were begun and are not yet yielded
    outcomes: dict[int, Outcome] = {}  # by the sample's index

    def capacity_of(chunk: _Chunk) -> int:
        nonlocal capacity
        needs = [capacity_for(prompt, options, context) for prompt in chunk if isinstance(prompt, Prompt)]
        needed = max(needs, default=0)
        if not needed <= capacity <= 2 * needed:
            capacity = min(needed + needed // 8, context)
        return capacity

    def sequences(chunks: Iterable[_Chunk]) -> Iterator[Sequence]:
        for prompt in itertools.chain.from_iterable(chunks):
            unfinished.append(number := next(numbers))
            if isinstance(prompt, Prompt):
                yield from decoder.sequences(
                    [decoder.weigh(prompt)], options, grammar=grammar, start=number * each
                )
            else:
                outcomes.update(dict.fromkeys(indices(number), prompt))

    def indices(number: int) -> range:
        return range(number * each, (number + 1) * each)

    def finished() -> Iterator[list[Outcome]]:
        while unfinished and all(index in outcomes for index in indices(unfinished[0])):
            yield [outcomes.pop(index) for index in indices(unfinished.popleft())]

    remaining = iter(prompts)
    chunks = iter(lambda: list(itertools.islice(remaining, _LOOKAHEAD)), [])
    for size, alike in itertools.groupby(chunks, capacity_of):
        if not size:  # there are only errors
            for error in itertools.chain.from_iterable(alike):
                assert isinstance(error, GptcliError)
                next(numbers)
                yield [error] * each
            continue
        for event in decoder.events(decoder.stepper(options, count * each, size), sequences(alike), options):
            if isinstance(event, Finished | Failed):
                outcomes[event.sequence.index] = event if isinstance(event, Finished) else event.error
                yield from finished()
        yield from finished()
