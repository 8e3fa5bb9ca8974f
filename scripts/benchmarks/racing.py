"""Letting gptcli and its peers take turns, and the rows that come of it."""

import json
import math
import statistics
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from measuring import Figures

Contender = Callable[[], Figures]


@dataclass(frozen=True)
class Row:
    case: str
    model: str
    what: str
    interface: str  # command, Python or HTTP
    figure: str
    ours: float
    peers: dict[str, float]  # a baseline's name begins with "baseline:"

    def ratios(self) -> list[tuple[float, str]]:
        """How many times as good as each peer gptcli is, from the best peer to the worst."""
        more_is_better = "/s" in self.figure or self.figure in ("accuracy", "macro-F1")

        def ratio(theirs: float) -> float:
            above, below = (self.ours, theirs) if more_is_better else (theirs, self.ours)
            return above / below if below > 0 else math.inf

        return sorted((ratio(theirs), name) for name, theirs in self.peers.items())

    def __str__(self) -> str:
        ratios = self.ratios()
        peers = "; ".join(f"{name} {_number(self.peers[name])}" for _, name in ratios) or "none ran"
        cells = [self.case, self.what, self.interface, self.figure, _number(self.ours), peers]
        return f"| {f'{ratios[0][0]:.2f}' if ratios else ''} | {' | '.join(cells)} |"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.4g}"


def print_table(rows: Iterable[Row]) -> None:
    print("| times as good | case | what | interface | figure | gptcli | peers, best first |")
    print("|---" * 7 + "|")
    for row in sorted(rows, key=lambda row: row.ratios()[:1]):
        print(row)


class Races:
    def __init__(self, out: Path, model: str, quick: bool) -> None:
        self.out, self.model, self.quick = out, model, quick
        self.case = ""
        self.rows: list[Row] = []
        self.failures: list[str] = []

    @contextmanager
    def surviving(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failures.append(f"{self.case}: {what}")
            print(f"FAILED {self.failures[-1]}: {type(error).__name__}: {error}", file=sys.stderr)

    def race(
        self,
        what: str,
        figures: list[str],
        peers: Mapping[str, Contender],
        turns: int = 1,
        **interfaces: Contender,
    ) -> None:
        """Record a row for each interface and figure that it has, with the medians of the turns.

        All take turns, so that a busy spell slows them alike. One that fails takes no more.
        """
        contenders = {**peers, **interfaces}
        runs: dict[str, list[Figures]] = {name: [] for name in contenders}
        for turn in range(1 if self.quick else turns):
            for name, contender in contenders.items():
                if len(runs[name]) == turn:
                    with self.surviving(f"{what}, {name}"):
                        runs[name].append(contender())
        for figure in figures:
            medians = {
                name: statistics.median(run[figure] for run in found)
                for name, found in runs.items()
                if found and figure in found[0]
            }
            theirs = {name: medians[name] for name in peers if name in medians}
            for name in filter(medians.__contains__, interfaces):
                self._record(Row(self.case, self.model, what, name, figure, medians[name], theirs))

    def _record(self, row: Row) -> None:
        self.rows.append(row)
        print(row, file=sys.stderr)
        with self.out.open("a", encoding="utf-8") as file:
            print(json.dumps(asdict(row)), file=file)
