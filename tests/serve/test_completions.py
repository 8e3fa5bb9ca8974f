import dataclasses

import numpy as np
import pytest

from gptcli.tokenizer.learning import byte_tokenizer
from tests.rigged import next_logprobs, reciting
from tests.serve.serving import refusal, serving, serving_models, several, uncached
from tests.support import tiny_checkpoint
from tests.tokenizer.superwords import superwords

END = 256


def test_the_openai_client_gets_what_generate_writes(served):
    settings = {"seed": 5, "temperature": 0.8, "top_p": 0.9, "max_tokens": 120}  # more than the context
    extensions = {"top_k": 40, "min_p": 0.01, "repetition_penalty": 1.2}
    prompts = ["The miller", ""]
    reply = served.client().completions.create(
        model=served.model.name, prompt=prompts, n=2, extra_body=extensions, **settings
    )
    type(reply).model_validate(reply.to_dict())
    samples = served.model.generate(prompts, num_samples=2, **settings, **extensions)
    assert [(choice.index, choice.text) for choice in reply.choices] == [(s.index, s.text) for s in samples]
    assert reply.usage.prompt_tokens == samples[0].prompt_tokens + samples[2].prompt_tokens
    assert reply.usage.completion_tokens == sum(len(sample.token_ids) for sample in samples)
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + reply.usage.completion_tokens


@pytest.mark.parametrize("more", [{}, {"echo": True}, {"logprobs": 2}, {"echo": True, "logprobs": 0}])
def test_streamed_equals_whole(served, more):
    request = {"model": served.model.name, "prompt": "A grey", "n": 2, "seed": 1, "stop": ["e ", "zz"]} | more
    create = served.client().completions.create
    whole = create(**request)
    *chunks, last = create(**request, stream=True, stream_options={"include_usage": True})
    assert last.choices == [] and uncached(last.usage) == uncached(whole.usage)
    assert len({chunk.id for chunk in chunks}) == 1 and all(chunk.usage is None for chunk in chunks)
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert choice.text.startswith("A grey") == ("echo" in more)
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        for key, column in (choice.logprobs.to_dict() if "logprobs" in more else {}).items():
            assert [item for part in parts for item in getattr(part.logprobs, key)] == column


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_every_token_of_each_prompt(served, max_tokens):
    prompts = [[5, 300, 41, 7, 280], [9], list(range(96))]
    reply = served.complete(prompt=prompts, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0)
    for prompt, choice in zip(prompts, reply["choices"], strict=True):
        scores = choice["logprobs"]
        assert {len(column) for column in scores.values()} == {len(prompt) + max_tokens}
        assert scores["token_logprobs"][0] is None and scores["top_logprobs"][0] is None
        for place in range(1, min(len(prompt), 5)):
            expected, top = next_logprobs(served.model.module, prompt[:place]), scores["top_logprobs"][place]
            assert scores["token_logprobs"][place] == pytest.approx(expected[prompt[place]].item(), abs=1e-3)
            assert max(top.values()) == pytest.approx(expected.max().item(), abs=1e-3)
            assert top[scores["tokens"][place]] == scores["token_logprobs"][place]


def test_token_ids_equal_their_text(served):
    ids = served.model.tokenizer.encode_prompt("The old ferry")
    replies = [served.complete(prompt=prompt, seed=3, echo=True) for prompt in ("The old ferry", ids, [ids])]
    assert replies[0]["choices"] == replies[1]["choices"] == replies[2]["choices"]


def test_endings_offsets_and_split_characters():
    with serving(reciting([*">a中b".encode(), END])) as served:
        (choice,) = served.complete(prompt="é>", logprobs=0)["choices"]
        assert (choice["text"], choice["finish_reason"]) == ("a中b", "stop")
        halves = [f"bytes:\\x{byte:x}" for byte in "中".encode()]
        assert choice["logprobs"]["tokens"] == ["a", *halves, "b", "<|endoftext|>"]
        assert choice["logprobs"]["text_offset"] == [2, 3, 3, 3, 4, 5]
        for more, text, reason in [({"stop": "中b"}, "a", "stop"), ({"max_tokens": 1}, "a", "length")]:
            (choice,) = served.complete(prompt=">", **more)["choices"]
            assert (choice["text"], choice["finish_reason"], choice["logprobs"]) == (text, reason, None)
        assert served.complete(prompt=">", ignore_eos=True)["usage"]["completion_tokens"] == 12


def test_tokens_that_spell_the_same_text_stay_apart():
    with serving(tiny_checkpoint(tokenizer=byte_tokenizer())) as served:
        served.model.tokenizer.pieces[:END] = [b"a"] * END
        scores = served.complete(prompt=[1], logprobs=5, temperature=0, max_tokens=1)["choices"][0][
            "logprobs"
        ]
    (top,) = scores["top_logprobs"]
    assert len(top) == 5 and top["a"] == max(top.values()) == scores["token_logprobs"][0]


@pytest.mark.parametrize("superword", [False, True])
def test_healing_is_as_in_generate_but_spares_scored_prompts_and_token_ids(superword):
    checkpoint = tiny_checkpoint(tokenizer=superwords() if superword else None)
    with serving(checkpoint, heal=None if superword else True, seed=2) as served:
        text, model = "The miller wat", served.model
        ids = model.tokenizer.encode_prompt(text)
        healed, plain = (model.generate(text, heal=heal, seed=2, max_tokens=12)[0] for heal in (True, False))
        assert healed.text != plain.text
        assert served.complete(prompt=text, echo=True)["choices"][0]["text"] == text + healed.text
        assert served.complete(prompt=ids)["choices"][0]["text"] == plain.text
        (scored,) = served.complete(prompt=text, echo=True, logprobs=0)["choices"]
        assert scored["text"] == text + plain.text
        assert "".join(scored["logprobs"]["tokens"][: len(ids)]) == text
        reply = served.complete(prompt=text, logprobs=0)
        assert reply["usage"]["completion_tokens"] == 12
        assert reply["usage"]["total_tokens"] == healed.prompt_tokens + len(healed.token_ids)
        (choice,) = reply["choices"]
        offset, first = choice["logprobs"]["text_offset"][0], choice["logprobs"]["tokens"][0]
        assert offset < len(text) and (text + choice["text"])[offset:].startswith(first)


def test_a_token_of_no_chance_is_still_json():
    with serving() as served:
        engine, forward = served.model._loaded.engine, served.model._loaded.engine.forward
        engine.forward = lambda *given: forward(*given) - np.where(np.arange(320) == 7, np.inf, 0)
        (choice,) = served.complete(prompt=[1, 7], echo=True, logprobs=1, max_tokens=0)["choices"]
    assert choice["logprobs"]["token_logprobs"] == [None, -9999]


@pytest.mark.parametrize(
    ("fields", "settings"),
    [
        ({"top_p": 0}, {"temperature": 0}),
        ({"top_k": -1, "stop": ""}, {}),
        ({"stop": ["", "e"]}, {"stop": ["e"]}),
        ({"presence_penalty": -2}, {"presence_penalty": -2}),
        ({"frequency_penalty": -1.5}, {"frequency_penalty": -1.5}),
        ({"logit_bias": {"97": 9}}, {"logit_bias": {97: 9}}),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "array"}}}},
            {"json_schema": {"type": "array"}},
        ),
    ],
)
def test_settings_mean_what_they_do_in_generate(served, fields, settings):
    common = {"seed": 3, "max_tokens": 60}
    (sample,), (plain,) = (served.model.generate("A", **common, **each) for each in (settings, {}))
    assert served.complete(prompt="A", **common, **fields)["choices"][0]["text"] == sample.text
    assert (sample.text != plain.text) == bool(settings)


def test_neutral_values_change_nothing(served):
    neutral = {
        "presence_penalty": 0,
        "frequency_penalty": 0.0,
        "logit_bias": {},
        "suffix": None,
        "stop": None,
    }
    neutral |= {"best_of": 1, "user": "me", "n": None, "stream": False, "top_k": 0, "logprobs": None}
    plain = served.complete(prompt="A", seed=-1)
    assert served.complete(prompt="A", seed=-1, **neutral)["choices"] == plain["choices"]


@pytest.mark.parametrize(
    ("param", "value"),
    [
        ("presence_penalty", 2.5),
        ("logit_bias", {"5": 101}),
        ("logit_bias", {"the": 1}),
        ("logit_bias", {"320": 1}),
        ("suffix", "end"),
        ("best_of", 3),
        ("temprature", 1),
        ("temperature", -1),
        ("temperature", float("nan")),
        ("temperature", 10**400),
        ("temperature", "hot"),
        ("top_p", -0.1),
        ("top_k", -2),
        ("min_p", 2),
        ("repetition_penalty", 1e-40),
        ("max_tokens", -1),
        ("max_tokens", True),
        ("n", 0),
        ("n", 10**30),
        ("logprobs", 21),
        ("stop", ["a"] * 17),
        ("prompt", []),
        ("prompt", [[]]),
        ("prompt", ["a", [1]]),
        ("prompt", [320]),
        ("prompt", [-1]),
        ("prompt", [1] * 97),
        ("prompt", "\ud83d"),
        ("prompt", ["a"] * 65),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_what_cannot_be_honoured_is_refused_by_name(served, param, value):
    assert refusal(served.post(**{param: value})) == (400, param)


def test_odd_bodies_and_routes(served):
    for content in (b"", b"{", b"[]", b"\xff", b"[" * 100_000, b'{"\\ud800": 1}', b'{"stop": ["\\ud800"]}'):
        response = served.http.post(
            "/v1/completions", content=content, headers={"content-type": "application/json"}
        )
        assert refusal(response)[0] == 400
    assert refusal(served.post(n=64, max_tokens=4096)) == (400, "n")
    assert served.post(prompt=[1] * 97).json()["error"]["code"] == "context_length_exceeded"
    assert refusal(served.post("/v1/embeddings")) == (404, None)
    response = served.http.get("/v1/completions")
    assert refusal(response) == (405, None) and response.headers["allow"] == "POST"


def test_refusals_speak_of_routes_and_json(served):
    assert "/v1/chat/completions" in served.post(messages=[]).json()["error"]["message"]
    error = served.post("/v1/chat/completions", messages=["Hello"]).json()["error"]
    assert error["message"] == "messages[0] should be a JSON object."


def test_a_slot_may_be_smaller_than_the_context():
    with serving(limits={"context": 16}) as served:
        assert served.post(prompt=[1] * 8, max_tokens=8).status_code == 200
        assert served.complete(prompt=[1] * 8, max_tokens=9, ignore_eos=True)["usage"]["total_tokens"] == 16
        assert refusal(served.post(prompt=[1] * 16, max_tokens=9)) == (400, "prompt")


def test_the_limit_on_max_tokens_bounds_a_reply():
    with serving(limits={"max_tokens": 5}) as served:
        assert (
            served.complete(prompt="A", max_tokens=10**9, ignore_eos=True)["usage"]["completion_tokens"] == 5
        )


def test_the_model_is_listed_and_no_other_is_served():
    openai = pytest.importorskip("openai")
    with serving_models(several({"runs/my bard": tiny_checkpoint()})) as served:
        client = served.client()
        (card,) = client.models.list()
        assert card.id == "runs/my bard" and client.models.retrieve(card.id) == card
        assert served.complete(model="my bard")["model"] == card.id
        with pytest.raises(openai.NotFoundError, match="runs/my bard"):
            client.completions.create(model="another", prompt="A")
        assert refusal(served.http.get("/v1/models/another")) == (404, "model")


def test_a_model_of_lines_is_healed_as_generate_heals_it():
    with serving(dataclasses.replace(tiny_checkpoint(), documents="line")) as served:
        choices = served.complete(prompt="The miller", n=24, seed=0, max_tokens=2, logprobs=1)["choices"]
        samples = served.model.generate("The miller", num_samples=24, seed=0, max_tokens=2)
    assert [choice["text"] for choice in choices] == [sample.text for sample in samples]


def test_usage_says_how_much_of_a_prompt_was_cached(served):
    def cached(prompt):
        return served.complete(prompt=prompt, max_tokens=1)["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached([201] * 20 + ending) for ending in ([1, 2], [3, 4], [3, 4])] == [0, 20, 21]
