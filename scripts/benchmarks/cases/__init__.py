"""The cases, in the order in which they run. Each is a function in a topic's `CASES` or `ON_REQUEST`."""

from collections.abc import Callable
from typing import NamedTuple

from bench import Bench

from cases import classifying, exporting, fine_tuning, generation, inspecting, scoring, serving, training


class Case(NamedTuple):
    topic: str
    run: Callable[[Bench], None]
    on_request: bool


CASES = {
    run.__name__.replace("_", "-"): Case(
        topic.__name__.removeprefix("cases.").replace("_", "-"), run, run not in topic.CASES
    )
    for topic in (generation, serving, training, fine_tuning, scoring, classifying, exporting, inspecting)
    for run in topic.CASES + getattr(topic, "ON_REQUEST", [])
}
