"""Printing samples as they stream, in the order of their prompts."""

import time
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

_SECONDS_BETWEEN_WRITES = 0.002  # too short to see; a write takes a quarter as long as a tiny model's pass


def print_samples(events: Events, echoes: list[str], samples_each: int, as_json: bool) -> None:
    """Print samples as they stream. `echoes` has the text to print before each prompt's samples."""
    if as_json:
        for _, event in _in_order(events):
            if isinstance(event, Sample):
                terminal.result_json(event)
        return
    begun, unwritten, due = -1, "", 0.0
    try:
        for index, event in _in_order(events):
            if index != begun:
                unwritten, begun = echoes[index // samples_each], index
            if isinstance(event, Piece):
                unwritten += event.text
                if time.perf_counter() < due:
                    continue
            else:  # one-line samples, such as names, stand one a line; longer ones need a rule between them
                is_last = index + 1 == len(echoes) * samples_each
                is_long = "\n" in echoes[index // samples_each] + event.text
                unwritten += "\n---\n" if is_long and not is_last else "\n"
            text, unwritten, due = unwritten, "", time.perf_counter() + _SECONDS_BETWEEN_WRITES
            terminal.result(text, end="")
    finally:
        terminal.result(unwritten, end="")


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
