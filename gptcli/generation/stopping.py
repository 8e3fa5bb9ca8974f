"""Stop strings in text that is being streamed."""

from collections.abc import Sequence


class StopMatcher:
    """Lets text through, but holds back an ending that might yet turn out to be a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped = False

    def push(self, text: str) -> str:
        if not self._stops:
            return text
        text = self._held + text
        if found := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self._held, self.stopped = "", True
            return text[: min(found)]
        could_begin = (
            start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in self._stops)
        )
        safe = next(could_begin, len(text))
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        """What was held back and came to nothing."""
        held, self._held = self._held, ""
        return held
