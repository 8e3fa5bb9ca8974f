"""`Service`: the served model, which turns requests into sequences to generate within its limits."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

from gptcli import runtime
from gptcli.api.loaded import LoadedModel
from gptcli.config.schema import ControlTokens, SamplingConfig
from gptcli.errors import InputError
from gptcli.generation.markers import Spelling
from gptcli.generation.prompts import Prompt, text_prompt
from gptcli.generation.sequence import Sequence, capacity_for, is_open_ended
from gptcli.sampling.processors import check_bias
from gptcli.serve.bodies import ChatBody, CompletionBody
from gptcli.serve.chats import Chats
from gptcli.serve.errors import ApiError, blaming
from gptcli.serve.grammar import AnswerForm
from gptcli.serve.limits import Limits
from gptcli.serve.worker import Worker

_MOST_DEFAULT_SLOTS = 16


class TokenNames:
    """Each token's name in JSON, which cannot hold raw bytes."""

    def __init__(self, spelling: Spelling) -> None:
        self.piece = spelling.piece
        self.controls = spelling.tokenizer.control_names

    def name(self, token: int) -> str:
        if not (piece := self.piece(token)):
            return self.controls.get(token, f"token_id:{token}")
        try:
            return piece.decode()
        except UnicodeDecodeError:  # part of a character, as OpenAI writes it
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)

    def distinct(self, tokens: Iterable[int]) -> dict[int, str]:
        """A unique name for each token. Of tokens that spell the same text, the first keeps it."""
        names: dict[int, str] = {}
        for token in dict.fromkeys(tokens):
            name = self.name(token)
            names[token] = f"token_id:{token}" if name in names.values() else name
        return names


class Service:
    def __init__(
        self,
        model: LoadedModel,
        defaults: SamplingConfig,
        limits: Limits,
        control_tokens: ControlTokens | None = None,
    ) -> None:
        """Set up the service. `control_tokens` applies to raw prompts only. In a message they stay text."""
        if not model.checkpoint.classes:
            defaults = model.defaults.under(defaults.model_copy(update={"chat": True}))
        self.model = model
        self._control_tokens = control_tokens
        self.limits = limits
        self.defaults = defaults.model_copy(update={"chat": False, "system": None})
        self.capacity = min(model.engine.arch.context, limits.context)
        self.names = TokenNames(model.decoder.spelling)
        self.system = defaults.system
        self._chats = Chats(model.checkpoint, self.system, model.decoder.spelling.visible)
        # Bad defaults should stop the start, not fail each request.
        check_bias(defaults.logit_bias, model.engine.arch.vocab_size)
        model.decoder.grammar(defaults)
        with model.computing("Lower generate.batch_size."):
            slots = defaults.batch_size or self._fitting_slots()
            scheduler = model.decoder.scheduler(defaults, slots, self.capacity)
        self.worker = Worker(scheduler, model.computing, limits)

    @property
    def name(self) -> str:
        """The model's name or, with an adapter, the adapter's."""
        return self.model.trained_as

    def check_generates(self) -> None:
        if self.model.checkpoint.classes:
            message = f"{self.name} is a classifier, so it writes no text. Use POST /v1/classify."
            raise ApiError(400, message, param="model", code="model_is_a_classifier")

    def for_completion(self, body: CompletionBody) -> list[Sequence]:
        options = self._options(body, len(body.prompt))
        score_prompt = body.echo and body.logprobs is not None
        if score_prompt or not options.max_tokens:  # healing takes away tokens that would then be missed
            options = options.model_copy(update={"heal": False})
        prompts = [self.prompt(prompt, options) for prompt in body.prompt]
        with blaming("response_format"):
            grammar = self.model.decoder.grammar(options)
        scoring = {"alternatives": body.logprobs or 0, "score_prompt": score_prompt}
        return self._sequences(prompts, "prompt", options, grammar=grammar, **scoring)

    def for_chat(self, body: ChatBody) -> tuple[list[Sequence], AnswerForm]:
        options = self._options(body, 1)
        if self.model.checkpoint.chat_template is None:
            message = f"{self.name} has no chat template, so it only continues text: /v1/completions."
            raise ApiError(400, message, param="messages", code="no_chat_template")
        with blaming("messages"):
            prompt, form = self._chats.prepare(body, options)
        self._check_room(prompt, "messages")
        grammar = None
        if not form.is_free:
            with blaming("tools" if form.tools else "response_format"):
                grammar = self.model.decoder.compiler.compile(form.lark(), "The form of the answer")
        top = body.top_logprobs
        return self._sequences([prompt], "messages", options, grammar=grammar, alternatives=top), form

    def prompt(self, given: str | list[int], options: SamplingConfig) -> Prompt:
        """A prompt from text or from token ids. Ids are taken as they are, with no BOS and no healing."""
        tokenizer = self.model.tokenizer
        with blaming("prompt"):
            if isinstance(given, str):
                prompt = text_prompt(given, self.model.checkpoint, options, self._control_tokens)
            else:
                for token in given:
                    if not 0 <= token < tokenizer.vocab_size or tokenizer.pieces[token] is None:
                        raise InputError(f"This model's tokenizer has no token with the id {token!s:.30}.")
                text = b"".join(map(self.names.piece, given)).decode(errors="replace")
                prompt = Prompt(text, given, tokenizer.stop_ids)
        self._check_room(prompt, "prompt")
        return prompt

    def _options(self, body: CompletionBody | ChatBody, prompts: int) -> SamplingConfig:
        if prompts * body.n > self.limits.choices:
            message = f"A request may ask for at most {self.limits.choices} choices: its prompts times n."
            raise ApiError(400, message, param="n" if body.n > 1 else "prompt")
        options = body.options(self.defaults).model_copy(update={"num_samples": body.n})
        if body.response_format:
            options = body.response_format.applied_to(options)
        with blaming("logit_bias"):
            check_bias(options.logit_bias, self.model.engine.arch.vocab_size)
        return options

    def _check_room(self, prompt: Prompt, param: str) -> None:
        if len(prompt.tokens) > self.capacity:
            message = f"The prompt has {len(prompt.tokens):,} tokens, but at most {self.capacity:,} fit."
            raise ApiError(400, message, param=param, code="context_length_exceeded")

    def _bounded(self, prompts: list[Prompt], options: SamplingConfig, param: str) -> SamplingConfig:
        """Cut `max_tokens` to what fits, since clients send a large one to mean "as many as fit"."""
        context = self.model.engine.arch.context
        bare = options.model_copy(update={"max_tokens": 0})
        room = self.capacity - max(capacity_for(prompt, bare, context) for prompt in prompts)
        can_slide = self.capacity == context  # along the context, in a slot that holds it all
        if not can_slide and room < min(options.max_tokens, 1):
            message = f"The prompt leaves no room for a reply in the {self.capacity:,} tokens that fit."
            raise ApiError(400, message, param=param, code="context_length_exceeded")
        wanted = math.inf if is_open_ended(prompts[0], options) else options.max_tokens
        if can_slide and wanted <= self.limits.max_tokens:
            return options
        share = self.limits.request_tokens // options.num_samples - len(prompts[0].tokens)
        longest = min(room, share if prompts[0].is_chat else self.limits.max_tokens)
        return options.model_copy(update={"max_tokens": min(wanted, max(longest, 1))})

    def _sequences(
        self, prompts: list[Prompt], param: str, options: SamplingConfig, **settings: Any
    ) -> list[Sequence]:
        options = self._bounded(prompts, options, param)
        total = options.num_samples * sum(len(prompt.tokens) + options.max_tokens for prompt in prompts)
        if total > self.limits.request_tokens:
            message = (
                f"Prompts and max_tokens come to {total:,} tokens over all choices, "
                f"but a request may have at most {self.limits.request_tokens:,}."
            )
            raise ApiError(400, message, param="n" if options.num_samples > 1 else param)
        decoder = self.model.decoder
        prompts = [
            self.worker.submit_call(partial(decoder.weigh, each)).result() if each.splits else each
            for each in prompts
        ]
        return list(decoder.sequences(prompts, options, **settings))

    def _fitting_slots(self) -> int:
        """The number of slots whose KV caches, when full, take a quarter of this model's share of memory."""
        arch = self.model.engine.arch
        slot_bytes = 4 * arch.cached_per_slot(self.capacity)
        return max(
            min(
                runtime.total_memory(self.model.device) // (4 * self.limits.sharing) // slot_bytes,
                _MOST_DEFAULT_SLOTS,
            ),
            1,
        )
