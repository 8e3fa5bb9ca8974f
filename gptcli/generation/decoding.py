"""The one decode loop, for a list of prompts: fill the free slots, take a step, and again."""

import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

from gptcli.checkpoint.contents import Checkpoint
from gptcli.config.schema import SamplingConfig
from gptcli.config.values import SEED_LIMIT
from gptcli.engines.base import Engine, Future
from gptcli.engines.slots import Slots
from gptcli.errors import InputError, notes
from gptcli.generation.drafters import Drafter, Heads, Lookup, SmallerModel
from gptcli.generation.events import Event, Failed, Finished, TokenDrawn
from gptcli.generation.grammars import grammar_for
from gptcli.generation.healing import constrain_splits, draw_split, weigh_splits
from gptcli.generation.markers import Spelling
from gptcli.generation.prompts import Prompt
from gptcli.generation.scheduler import PROMPT_TOKENS_PER_STEP, Scheduler
from gptcli.generation.search import Search, search_width
from gptcli.generation.sequence import Sample, Sequence, capacity_for, is_open_ended
from gptcli.generation.speculation import Speculation
from gptcli.model.architecture import Architecture
from gptcli.sampling.processors import check_bias
from gptcli.shell import quoted
from gptcli.storage.hashing import derive_seed

if TYPE_CHECKING:
    from gptcli.generation.constraints import Compiler, Grammar

_LARGEST_DEFAULT_BATCH = 32
_CACHE_NUMBERS = 1 << 28  # the default size of the cache, in keys, values and states
_LONG_ANSWER = 2048  # tokens


class Piece(NamedTuple):
    """New text of one sample."""

    sample: int
    text: str


def default_slots(arch: Architecture, capacity: int) -> int:
    """The number of sequences of this length that are drawn at once, unless the user sets one."""
    return max(min(_CACHE_NUMBERS // arch.cached_per_slot(capacity), _LARGEST_DEFAULT_BATCH), 1)


class Decoder:
    """Generates samples on one engine: it makes the sequences, and runs a scheduler or search on them."""

    def __init__(
        self,
        engine: Engine,
        checkpoint: Checkpoint,
        open_draft: Callable[[str], Engine] | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """Set up decoding. `open_draft` opens a draft model's engine by name, and `clock` times drafts."""
        self.engine = engine
        self.checkpoint = checkpoint
        self.spelling = Spelling(checkpoint)
        self._open_draft = open_draft
        self._clock = clock
        self._slow_drafts: set[str] = set()

    def run(
        self, prompts: list[Prompt], options: SamplingConfig, stepper: Scheduler | Search | None = None
    ) -> Iterator[Piece | Sample]:
        """Yield each sample's text as it comes, then the sample. A chat passes its own `stepper`."""
        context = self.engine.arch.context
        if (longest := max(len(prompt.tokens) for prompt in prompts)) > context:
            notes.warning(f"A prompt has {longest:,} tokens. It is cut to the last {context:,}, the context.")
        capacity = max(capacity_for(prompt, options, context) for prompt in prompts)
        count, cut_short = len(prompts) * options.num_samples, Counter[str]()
        spare = _LONG_ANSWER if any(is_open_ended(prompt, options) for prompt in prompts) else 0
        stepper = stepper or self.stepper(options, count, capacity, spare)
        stepper.clear()  # the last answer may have been interrupted
        waiting = self.sequences([self.weigh(prompt) for prompt in prompts], options)
        for event in self.events(stepper, waiting, options):
            if isinstance(event, TokenDrawn) and event.text:
                yield Piece(event.sequence.index, event.text)
            elif isinstance(event, Finished):
                if cause := _unwanted_end(event.sequence, context):
                    cut_short[cause] += 1
                yield event.sample
            elif isinstance(event, Failed):
                raise event.error
        for cause, number in cut_short.items():
            which = f"{number:,} of {count:,} samples {'was' if number == 1 else 'were'}"
            tell = notes.warning if options.constraints else notes.info
            tell(f"{'The sample was' if count == 1 else which} cut short by {cause}")

    def events(
        self, stepper: Scheduler | Search, waiting: Iterator[Sequence], options: SamplingConfig
    ) -> Iterator[Event]:
        """The events of all the sequences.

        A sequence that outgrows its slot is read again into a cache with fewer, longer slots (preemption:
        Kwon et al., "PagedAttention", 2023). So one long answer costs the others no memory and no slots.
        """
        capacity, waited = stepper.slots.cache.capacity, 0
        outgrown: list[Sequence] = []
        while True:
            while stepper.free and (sequence := next(waiting, None)):
                stepper.add(sequence)
            if outgrown and (waited > capacity or not stepper.active):  # by then they make a batch
                longer = min(4 * capacity, self.engine.arch.context)
                yield from self.events(self.stepper(options, len(outgrown), longer), iter(outgrown), options)
                outgrown, waited = [], 0
            if not stepper.active:
                return
            yield from stepper.step()
            outgrown += stepper.preempt()
            waited += bool(outgrown)

    def scheduler(
        self,
        options: SamplingConfig,
        count: int,
        capacity: int,
        prompt_tokens_per_step: int = PROMPT_TOKENS_PER_STEP,
    ) -> Scheduler:
        """A scheduler for `count` sequences of `capacity` tokens. Only the draft `options` are used."""
        slots = Slots(self.engine, count, capacity)
        drafter = self._drafter(options, slots)
        warn = partial(_note_slow_draft, self._slow_drafts, options.draft)
        speculation = Speculation(drafter, options.draft_tokens, self._clock, warn) if drafter else None
        return Scheduler(slots, self.checkpoint, prompt_tokens_per_step, speculation)

    def weigh(self, prompt: Prompt) -> Prompt:
        """Score the prompt's splits, if it has any, so that `sequences` can draw one. It runs the engine."""
        return weigh_splits(prompt, self.engine, self.checkpoint.tokenizer)

    @cached_property
    def compiler(self) -> "Compiler":
        from gptcli.generation.constraints import Compiler  # only a constraint needs llguidance

        return Compiler(self.checkpoint.tokenizer, self.engine.arch.vocab_size, self.spelling.visible)

    def grammar(self, options: SamplingConfig) -> "Grammar | None":
        """The options' constraint, compiled. It does not run the engine, so any thread may ask.

        A `json_schema` that is a string is read as a file, so a server must pass on only objects.
        """
        if not options.constraints:
            return None
        lark, where = grammar_for(options)
        for choice in options.choice:
            self.compiler.check_spelling(choice)
        return self.compiler.compile(lark, where)

    def sequences(
        self,
        prompts: list[Prompt],
        options: SamplingConfig,
        *,
        alternatives: int = 0,
        score_prompt: bool = False,
        grammar: "Grammar | None" = None,
        start: int = 0,
    ) -> Iterator[Sequence]:
        """`num_samples` sequences for each prompt, each with its index, from `start`, and its own seed.

        A `grammar` from `compiler` takes the place of the options' constraint.
        """
        first_seed = secrets.randbelow(SEED_LIMIT) if options.seed is None else options.seed
        tokenizer, context = self.checkpoint.tokenizer, self.engine.arch.context
        check_bias(options.logit_bias, self.engine.arch.vocab_size)
        if grammar := grammar or self.grammar(options):
            prompts = [
                constrain_splits(each, grammar.start(), tokenizer) if each.splits else each
                for each in prompts
            ]
        for at, index in enumerate(range(start, start + len(prompts) * options.num_samples)):
            # The first sample takes the seed as it is, so any sample's seed, given back, repeats it.
            seed = derive_seed(first_seed, "sample", index) if index else first_seed
            prompt = draw_split(prompts[at // options.num_samples], options, seed)
            yield Sequence(
                index, prompt, options, seed, self.spelling, context, alternatives, score_prompt, grammar
            )

    def stepper(
        self, options: SamplingConfig, samples: int, capacity: int, spare: int = 0
    ) -> Scheduler | Search:
        """The scheduler or search for these options, with room for `samples` at once if memory allows.

        Memory that is left over makes each slot up to `spare` tokens longer.
        """
        arch = self.engine.arch
        if width := search_width(options, arch.vocab_size):
            return Search(Slots(self.engine, width, capacity), self.checkpoint)
        count = min(options.batch_size or default_slots(arch, capacity), samples)
        affordable = (_CACHE_NUMBERS // count - arch.cached_per_slot(0)) // arch.cached_per_token
        capacity = max(capacity, min(capacity + spare, affordable, arch.context))
        # No one else is waiting, so every prompt is read at once.
        return self.scheduler(options, count, capacity, count * capacity)

    def _drafter(self, options: SamplingConfig, slots: Slots) -> Drafter | None:
        if options.draft == "none":
            if options.draft_tokens:
                raise InputError("--draft-tokens is for --draft lookup, --draft heads or --draft MODEL.")
            return None
        if options.draft == "lookup":
            return Lookup()
        if options.draft == "heads":
            return Heads(self.engine, self._future, self.checkpoint)
        if self._open_draft is None:
            raise InputError("A draft model cannot be used here. Try --draft lookup.")
        return SmallerModel(self._open_draft(options.draft), slots, self.checkpoint)

    @cached_property
    def _future(self) -> Future:
        if not self.checkpoint.future:
            raise InputError(
                f"{self.checkpoint.source} has no heads to draft with. Try --draft lookup, or train some: "
                f"gptcli train TEXT --from {quoted(self.checkpoint.source)} --set model.future_tokens=2"
            )
        return self.engine.future(self.checkpoint)


def _unwanted_end(sequence: Sequence, context: int) -> str | None:
    """The cause and the remedy, if a sample was cut by a limit that nobody gave or inside a constraint."""
    options, reason = sequence.options, sequence.finish_reason
    if reason == "stop" and sequence.constraint:
        cause, advice = "--stop", "Leave that out"
    elif reason != "length" or (options.has_limit and not sequence.constraint):
        return None
    elif options.has_limit:
        cause, advice = "--max-tokens", "Raise that"
    elif sequence.is_open_ended:
        cause, advice = f"the end of the context, {context:,} tokens", "--max-tokens can go beyond it"
    else:
        cause, advice = f"the default limit of {options.max_tokens} tokens", "--max-tokens sets another"
    return f"{cause}{', and may not fit the constraint' if sequence.constraint else ''}. {advice}."


def _note_slow_draft(noted: set[str], draft: str, speedup: float) -> None:
    if draft not in noted:
        noted.add(draft)
        notes.warning(
            f"--draft {draft} is not paying: it gave {speedup:.2f} times the speed without it. "
            "It is switched off, but for a short trial now and then. The text is the same."
        )
