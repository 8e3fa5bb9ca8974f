import pytest

from gptcli.generation import decoding
from gptcli.generation.speculation import Speculation


class Untimed(Speculation):
    """No time passes, so the clock never switches the draft off."""

    def __init__(self, drafter, most, clock, on_off):
        super().__init__(drafter, most, lambda: 0.0, on_off)


@pytest.fixture
def untimed(monkeypatch):
    monkeypatch.setattr(decoding, "Speculation", Untimed)


@pytest.fixture
def eager(monkeypatch):
    """The class that the decoder speculates with. It feeds every draft token, however unlikely."""

    class Eager(Untimed):
        def chance(self, guess):
            return 1.0

    monkeypatch.setattr(decoding, "Speculation", Eager)
    return Eager
