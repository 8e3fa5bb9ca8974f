"""The failures we expect, and the notes we give when something is odd but not wrong."""

import logging

# The library never prints. Notes go to this logger, which the command line shows on stderr.
notes = logging.getLogger("gptcli")


class GptcliError(Exception):
    """An expected failure. Its message says what is wrong, where, and what to do."""

    exit_status = 1


class InputError(GptcliError, ValueError):
    """Bad usage, config or input."""

    exit_status = 2


class RunError(GptcliError, RuntimeError):
    """The work itself failed: it diverged, or ran out of disk or memory."""


class RewardError(RunError):
    """A reward raised, hung, or returned something other than a number or None for each reply."""
