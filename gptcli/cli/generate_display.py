"""Printing samples as they stream, in the order of their prompts."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from gptcli.cli import terminal
from gptcli.generation.decoding import Piece
from gptcli.generation.sequence import Sample

if TYPE_CHECKING:
    from gptcli.api.rewarding import RewardedSample

Events = Iterable[Piece | Sample]


def print_samples(events: Events, echoes: list[str], samples_each: int, as_json: bool) -> None:
    """Print samples as they stream. `echoes` has the text to print before each prompt's samples."""
    begun = -1
    for index, event in _in_order(events):
        if as_json:
            if isinstance(event, Sample):
                terminal.result_json(event)
            continue
        if index != begun:
            terminal.result(echoes[index // samples_each], end="")
            begun = index
        if isinstance(event, Piece):
            terminal.result(event.text, end="")
        else:  # one-line samples, such as names, stand one a line; longer ones need a rule between them
            is_last = index + 1 == len(echoes) * samples_each
            is_long = "\n" in echoes[index // samples_each] + event.text
            terminal.result("\n---" if is_long and not is_last else "")


def print_rewarded(samples: "list[RewardedSample]", as_json: bool, *, with_rewards: bool) -> None:
    """Print samples that a checker has scored, without their prompts."""
    if as_json:
        for sample in samples:
            terminal.result_json(sample)
        return
    labels = ["none" if sample.reward is None else f"{sample.reward:g}" for sample in samples]
    events = (
        event for at, each in enumerate(samples) for event in (Piece(at, each.text), replace(each, index=at))
    )
    print_samples(events, [f"[reward {label}] " * with_rewards for label in labels], 1, as_json)


def _in_order(events: Events) -> Iterator[tuple[int, Piece | Sample]]:
    """The events in the order of their samples: the first streams while the rest of its batch is buffered."""
    waiting: dict[int, deque[Piece | Sample]] = defaultdict(deque)
    turn = 0
    for event in events:
        waiting[event.sample if isinstance(event, Piece) else event.index].append(event)
        while waiting[turn]:
            ready = waiting[turn].popleft()
            yield turn, ready
            if isinstance(ready, Sample):
                del waiting[turn]
                turn += 1
