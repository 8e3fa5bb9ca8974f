"""A chat of several turns that keeps its cache between them."""

from collections.abc import Iterator

from gptcli.config.schema import ControlTokens, SamplingConfig
from gptcli.data.examples import Example
from gptcli.errors import InputError, notes
from gptcli.generation.decoding import Decoder, Piece
from gptcli.generation.prompts import chat_prompt, fitted_chat, prompt_room
from gptcli.generation.sequence import Sample, capacity_for
from gptcli.storage.hashing import derive_seed

_PROBE_CHAT = [{"role": "user", "content": "a"}]


class Conversation:
    def __init__(
        self, decoder: Decoder, options: SamplingConfig, control_tokens: ControlTokens | None = None
    ) -> None:
        if options.num_samples > 1:
            raise InputError(
                "A conversation has one answer a turn. Leave out --num-samples, or give a prompt."
            )
        if options.novel:
            raise InputError(
                "--novel is for samples, not for a conversation. Leave it out, or give a prompt."
            )
        # A model that cannot chat should say so before anyone types.
        probe = chat_prompt(_PROBE_CHAT, decoder.checkpoint, options)
        next(decoder.sequences([probe], options))  # refuses a constraint that cannot be enforced
        self.messages: list[dict[str, str]] = []
        self._asked: list[dict[str, str]] = []  # the conversation up to the last message, for `retry`
        self._retries = 0
        self._decoder = decoder
        self._options = options
        self._control_tokens = control_tokens
        self._stepper = decoder.stepper(options, 1, 1)  # refuses options that do not fit together

    @property
    def system(self) -> str | None:
        return self._options.system

    def set_system(self, text: str | None) -> None:
        """Change the system message and keep the turns. If it is refused, nothing changes."""
        options = self._options.model_copy(update={"system": text})
        chat_prompt(_PROBE_CHAT, self._decoder.checkpoint, options)
        self._options = options

    def clear(self) -> None:
        self.messages, self._asked = [], []

    def reply(self, text: str) -> Iterator[Piece | Sample]:
        """Answer a message. The turn is remembered only once its answer is complete."""
        self._asked, self._retries = [*self.messages, {"role": "user", "content": text}], 0
        return self._answer(self._asked, self._options)

    def retry(self) -> Iterator[Piece | Sample]:
        """Answer the last message again, also one that was cut short. The new answer replaces the old."""
        if not self._asked:
            raise InputError("There is no message to answer again.")
        options, self._retries = self._options, self._retries + 1
        if options.temperature == 0:
            notes.info("At --temperature 0, the same conversation always gets the same answer.")
        elif options.seed is not None:  # the same seed would draw the same answer
            options = options.model_copy(update={"seed": derive_seed(options.seed, "retry", self._retries)})
        return self._answer(self._asked, options)

    def _answer(self, messages: list[dict[str, str]], options: SamplingConfig) -> Iterator[Piece | Sample]:
        context = self._decoder.engine.arch.context
        kept, prompt = fitted_chat(
            Example(tuple(messages)),
            self._decoder.checkpoint,
            options,
            self._control_tokens,
            prompt_room(options, context),
        )
        needed = capacity_for(prompt, options, context)
        if self._stepper.slots.cache.capacity < needed:
            # Not the whole context at once: for some models that is gigabytes.
            self._stepper = self._decoder.stepper(options, 1, min(max(4 * needed, 2048), context))
        for event in self._decoder.run([prompt], options, self._stepper):
            if isinstance(event, Sample):
                self.messages = [*kept, {"role": "assistant", "content": event.text}]
            yield event
