"""Beam search and joint sampling, which grow several continuations before they commit to a token."""

import time
from typing import NamedTuple

import numpy as np

from gptcli.checkpoint.contents import Checkpoint
from gptcli.config.schema import SamplingConfig
from gptcli.engines.slots import Slots
from gptcli.errors import InputError, RunError
from gptcli.generation.events import Event, Finished, TokenDrawn
from gptcli.generation.logits import TokenChooser
from gptcli.generation.sequence import Sequence
from gptcli.sampling.processors import process
from gptcli.sampling.sampler import BROKEN_LOGITS, log_softmax, top_ids

JOINT_WIDTH = 16


def search_width(options: SamplingConfig, vocab_size: int) -> int:
    """The number of branches a sample needs at once, 0 without a search. Refuses conflicting options."""
    if options.joint > 1 and options.beams > 1:
        raise InputError("Give --joint or --beams, not both.")
    if options.joint_width and options.joint == 1:
        raise InputError("--joint-width is for --joint 2 or 3.")
    if options.joint == options.beams == 1:
        return 0
    if options.constraints:
        flag = "--" + options.constraints[0].replace("_", "-")
        raise InputError(f"--joint and --beams cannot keep to {flag}. Leave out the one or the other.")
    if options.draft != "none" or options.draft_tokens:
        raise InputError("--draft checks one continuation, so it does not go with --joint or --beams.")
    if options.joint > 1:
        return min(options.joint_width or JOINT_WIDTH, vocab_size ** (options.joint - 1))
    if options.temperature not in (0, 1) or options.top_k or options.top_p < 1 or options.min_p:
        raise InputError(
            "--beams draws nothing. Leave out --temperature, --top-k, --top-p and --min-p, or use --joint."
        )
    if options.num_samples > 1:
        raise InputError("--beams finds one text for each prompt. Leave out --num-samples, or use --joint.")
    return options.beams


class Branch(NamedTuple):
    sequence: Sequence  # its own copy, so it meets stop strings and a full context as any sample does
    score: float = 0.0  # the log of its joint probability, up to a constant that all branches share


class Continuations:
    """Every one-token extension of some branches, scored in one pass: p(a, b) = p(a) p(b | a)."""

    def __init__(self, branches: list[Branch], slots: Slots, chooser: TokenChooser) -> None:
        self._ended = [branch for branch in branches if branch.sequence.finish_reason]
        growing = [branch for branch in branches if not branch.sequence.finish_reason]
        self._parents = [branch.sequence for branch in growing]
        best = max(branch.score for branch in branches)  # keeps the sums small, where floats are dense
        self.scores = np.array([branch.score - best for branch in self._ended], np.float32)
        if growing:
            logits = slots.fork([parent.window for parent in self._parents])
            self._logprobs = log_softmax(logits)
            allowed = np.stack([*map(process, logits, map(chooser.processors, self._parents))])
            following = self._logprobs if np.array_equal(allowed, logits) else log_softmax(allowed)
            joint = np.array([[branch.score - best] for branch in growing], np.float32) + following
            self.scores = np.concatenate((self.scores, joint.ravel()))

    def __getitem__(self, place: int) -> Branch:
        """The branch whose score is `scores[place]`."""
        score = float(self.scores[place])
        if place < len(self._ended):
            return Branch(self._ended[place].sequence, score)
        row, token = divmod(place - len(self._ended), self._logprobs.shape[1])
        child = self._parents[row].fork()
        child.append(token, float(self._logprobs[row, token]))
        return Branch(child, score)

    def best(self, count: int) -> list[Branch]:
        """The `count` likeliest branches, the best first."""
        if not np.isfinite(self.scores.max()):
            raise RunError(BROKEN_LOGITS)
        places = top_ids(self.scores, min(count, len(self.scores)))
        places = places[np.argsort(-self.scores[places], kind="stable")]
        return [self[place] for place in places[np.isfinite(self.scores[places])].tolist()]


class Search:
    """A beam search or joint sampler, in the `Scheduler`'s place. Its slots hold one sample's branches."""

    def __init__(self, slots: Slots, checkpoint: Checkpoint) -> None:
        self.slots = slots
        self._source = checkpoint.source
        self._chooser = TokenChooser(checkpoint.tokenizer, slots.engine.arch.vocab_size)
        self._branches: list[Branch] = []

    @property
    def active(self) -> int:
        return int(bool(self._branches))

    @property
    def free(self) -> int:
        return 1 - self.active

    def add(self, sequence: Sequence) -> None:
        self._sequence = sequence
        self._branches = [Branch(sequence.fork())]
        sequence.started = sequence.prefilled = time.perf_counter()

    def clear(self) -> None:
        self._branches = []

    def preempt(self) -> list[Sequence]:
        """Take a larger cache if the branches have outgrown this one. No sequence is handed back."""
        engine, cache = self.slots.engine, self.slots.cache
        if any(len(each.window) > cache.capacity for each, _ in self._branches if not each.finish_reason):
            self.slots = Slots(engine, cache.slots, min(2 * cache.capacity, engine.arch.context))
        return []

    def step(self) -> list[Event]:
        """Make every branch a token longer, in one pass."""
        sequence = self._sequence
        events = [] if sequence.finish_reason else self._grow(sequence)
        if sequence.finish_reason:
            self.clear()
            events.append(Finished(sequence, sequence.sample(self._source, self.slots.engine.name)))
        return events

    def _grow(self, sequence: Sequence) -> list[Event]:
        options = sequence.options
        continuations = Continuations(self._branches, self.slots, self._chooser)
        if not sequence.passes:
            sequence.prefilled = time.perf_counter()
        sequence.passes += 1
        if options.joint > 1 and self._unit_is_whole(sequence):
            # To the sampler, each bigram or trigram is one token of a large vocabulary.
            place, _ = sequence.sampler.choose(continuations.scores, sequence.uniform())
            self._branches = [continuations[place]]
        else:
            self._branches = continuations.best(self.slots.cache.slots)
            if options.joint > 1:
                return []
            if self._branches[0].sequence.finish_reason:  # the others can only become less likely
                del self._branches[1:]
        return self._commit(sequence)

    def _unit_is_whole(self, sequence: Sequence) -> bool:
        """Whether the token being added ends the group of `joint` tokens, or the sample."""
        length = len(sequence.token_ids) + sequence.options.joint
        return all(
            each.finish_reason
            or len(each.token_ids) + 1 == length
            or (each.remaining == 1 and not (each.unfinished and each.prompt.removed))
            for each, _ in self._branches
        )

    def _commit(self, sequence: Sequence) -> list[Event]:
        """Give the sample the tokens that all branches agree on."""
        best, events = self._branches[0].sequence, list[Event]()
        for place in range(len(sequence.token_ids), len(best.token_ids)):
            token, logprob = best.token_ids[place], best.logprobs[place]
            if any(each.token_ids[place : place + 1] != [token] for each, _ in self._branches):
                break
            events.append(TokenDrawn(sequence, token, logprob, [], sequence.append(token, logprob)))
        return events
