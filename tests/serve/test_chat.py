import dataclasses
import json
from typing import Literal

import pydantic
import pytest
import tokenizers

import gptcli
from gptcli.errors import InputError
from gptcli.tokenizer.chat import DEFAULT_TEMPLATE
from gptcli.tokenizer.learning import learn_alphabet
from tests.rigged import loaded, reciting, saved
from tests.serve.scripted import NO_TOOLS, QUESTION, published, scripted
from tests.serve.serving import refusal, serving, uncached
from tests.support import tiny_checkpoint
from tests.training.tiny_runs import train

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]


def with_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def test_the_openai_client_gets_what_generate_writes(served):
    parts = [{"type": "text", "text": "The miller"}, {"type": "text", "text": "paints"}]
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    reply = served.client().chat.completions.create(
        model=served.model.name, messages=messages, seed=4, n=2, max_completion_tokens=9, logprobs=True
    )
    type(reply).model_validate(reply.to_dict())
    samples = served.model.generate(
        "The miller\npaints", chat=True, system="Be brief.", seed=4, num_samples=2, max_tokens=9
    )
    for choice, sample in zip(reply.choices, samples, strict=True):
        assert (choice.message.role, choice.message.content) == ("assistant", sample.text)
        assert [entry.logprob for entry in choice.logprobs.content] == pytest.approx(
            sample.logprobs, abs=1e-4
        )
    assert reply.usage.prompt_tokens == samples[0].prompt_tokens
    # A client sends an answer back just as it came.
    assert served.complete(CHAT, messages=[*HELLO, reply.choices[0].message.model_dump(), *HELLO])["choices"]


def test_streamed_equals_whole(served):
    request = {"model": served.model.name, "messages": HELLO, "seed": 1, "logprobs": True, "top_logprobs": 3}
    create = served.client().chat.completions.create
    whole = create(**request)
    *chunks, last = create(**request, stream=True, stream_options={"include_usage": True})
    for chunk in [*chunks, last]:
        type(chunk).model_validate(chunk.to_dict())
    parts, (choice,) = [chunk.choices[0] for chunk in chunks], whole.choices
    assert [part.delta.role for part in parts] == ["assistant"] + [None] * (len(parts) - 1)
    assert "".join(part.delta.content for part in parts) == choice.message.content
    entries = [entry.to_dict() for part in parts for entry in part.logprobs.content]
    assert entries == choice.logprobs.to_dict()["content"]
    assert {len(entry["top_logprobs"]) for entry in entries} == {3}
    assert parts[-1].finish_reason == choice.finish_reason and uncached(last.usage) == uncached(whole.usage)


def test_a_configured_system_message_is_a_default_for_chats_alone(served):
    def text(server, **body):
        (choice,) = server.complete(CHAT if "messages" in body else "/v1/completions", seed=1, **body)[
            "choices"
        ]
        return choice.get("text") or choice["message"]["content"]

    brief, other = ([{"role": "system", "content": system}, *HELLO] for system in ("Be brief.", "Sing."))
    with serving(served.model._loaded.checkpoint, system="Be brief.", chat=True) as configured:
        assert (
            text(configured, messages=HELLO) == text(served, messages=brief) != text(served, messages=HELLO)
        )
        assert text(configured, messages=other) == text(served, messages=other)
        assert text(configured, prompt="A") == text(served, prompt="A")


def test_bytes_spell_the_answer():
    with serving(
        dataclasses.replace(reciting([*"\n中a".encode(), 256]), chat_template=DEFAULT_TEMPLATE)
    ) as served:
        (choice,) = served.complete(CHAT, messages=HELLO, logprobs=True)["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("中a", "stop")
    assert bytes(byte for entry in choice["logprobs"]["content"] for byte in entry["bytes"]) == "中a".encode()


class Sail(pydantic.BaseModel):
    colour: Literal["red", "white"]


class Boat(pydantic.BaseModel):
    afloat: bool
    sail: Sail | None


def test_parse_gives_a_pydantic_model_even_from_random_weights(served):
    request = {
        "model": served.model.name,
        "messages": HELLO,
        "response_format": Boat,
        "seed": 0,
        "max_tokens": 200,
    }
    completions = served.client().chat.completions
    boats = [choice.message.parsed for choice in completions.parse(n=8, **request).choices]
    assert all(isinstance(boat, Boat) for boat in boats) and len(set(map(repr, boats))) > 1
    with completions.stream(**request) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == boats[0]


def test_json_object_is_an_object(served):
    request = {"response_format": {"type": "json_object"}, "logit_bias": {ord("}"): 100}}
    (choice,) = served.complete(CHAT, messages=HELLO, **request)["choices"]
    assert (json.loads(choice["message"]["content"]), choice["finish_reason"]) == ({}, "stop")


def test_a_configured_constraint_is_a_default(served):
    def content(**fields):
        return server.complete(CHAT, messages=HELLO, seed=1, **fields)["choices"][0]["message"]["content"]

    with serving(served.model._loaded.checkpoint, choice=["yes"]) as server:
        assert content() == "yes" != content(response_format={"type": "text"})
        assert content(response_format=with_schema({"const": 7})) == "7"
    with (
        pytest.raises(InputError, match="no-such"),
        serving(served.model._loaded.checkpoint, json_schema="no-such.json"),
    ):
        pass


def test_a_large_max_tokens_means_as_many_as_fit(served):
    for name in ("max_tokens", "max_completion_tokens"):
        reply = served.complete(CHAT, messages=HELLO, ignore_eos=True, **{name: 8192})
        assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (96, "length")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "function", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": "\udc00"}]}, "messages[0].content"),
        ({"messages": HELLO * 50}, "messages"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"response_format": with_schema({"uniqueItems": True})}, "response_format"),
        ({"response_format": with_schema({"const": float("nan")})}, "response_format.json_schema.schema"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"max_tokens": 2, "max_completion_tokens": 3}, "max_tokens"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(served, fields, param):
    assert refusal(served.post(CHAT, **{"messages": HELLO} | fields)) == (400, param)


def test_a_model_without_a_template_points_to_completions():
    with serving() as served:
        response = served.post(CHAT, messages=HELLO, tools=[], response_format={"type": "text"})
    assert refusal(response) == (400, "messages") and "/v1/completions" in response.text


def test_a_chat_without_a_limit_runs_to_the_end_of_the_context():
    checkpoint = dataclasses.replace(tiny_checkpoint(context=400), chat_template=DEFAULT_TEMPLATE)
    limits = {"max_tokens": 300, "request_tokens": 1000}
    with serving(checkpoint, max_tokens=None, ignore_eos=True, limits=limits) as served:
        assert served.complete(CHAT, messages=HELLO)["usage"]["total_tokens"] == 400
        assert served.complete(CHAT, messages=HELLO, max_tokens=10**6)["usage"]["total_tokens"] == 400
        assert served.complete("/v1/responses", input="Hello")["usage"]["total_tokens"] == 400
        assert served.complete(prompt="Hello")["usage"]["completion_tokens"] == 256
        usage = served.complete(CHAT, messages=HELLO, n=4)["usage"]
        assert 4 * usage["prompt_tokens"] + usage["completion_tokens"] == 1000


def test_the_models_own_settings_are_the_servers_defaults():
    own = {"temperature": 0.4, "top_k": 5, "repetition_penalty": 1.5, "chat": True, "system": "Be brief."}
    plain = dataclasses.replace(tiny_checkpoint(context=96), chat_template=DEFAULT_TEMPLATE)
    with serving(dataclasses.replace(plain, generate=own), top_k=7, seed=1) as served:
        settings = served.http.get("/playground/settings").json()
        assert (settings["defaults"]["temperature"], settings["defaults"]["top_k"]) == (0.4, 7)
        assert settings["system"] == "Be brief."
        model, options = loaded(plain), own | {"top_k": 7, "seed": 1, "max_tokens": 12}
        (chat,) = served.complete(CHAT, messages=HELLO)["choices"]
        assert chat["message"]["content"] == model.generate("Hello", **options)[0].text
        (raw,) = model.generate("Hello", **options | {"chat": False, "system": None})
        (choice,) = served.complete(prompt="Hello", logprobs=0)["choices"]
        assert choice["text"] == raw.text
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(raw.logprobs, abs=1e-4)


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "llama3", "own"])
@pytest.mark.parametrize("begun", ["It is", "It is ", "Weather?", "A line\n"])
def test_a_final_message_is_continued_on_the_tokens_of_transformers(template, begun):
    transformers = pytest.importorskip("transformers")
    template = DEFAULT_TEMPLATE if template == "own" else published(template)
    messages = [*QUESTION, {"role": "assistant", "content": begun}]
    with scripted(template) as server:
        ours = server.model.tokenizer
        theirs = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer.from_str(ours.definition), **ours.roles
        )
        expected = theirs.apply_chat_template(
            messages, chat_template=template, continue_final_message=True, return_dict=True
        )
        server.complete(CHAT, messages=messages, continue_final_message=True, max_tokens=1)
        assert server.script.tokens == expected["input_ids"]


def test_the_reply_to_a_continued_message_is_its_rest():
    def ask(begun, **more):
        messages = [*QUESTION, {"role": "assistant", "content": begun}]
        return server.post(CHAT, messages=messages, **{"continue_final_message": True} | more)

    with scripted(DEFAULT_TEMPLATE) as server:
        server.script.text = "It is wet."
        assert ask("It is", add_generation_prompt=False).json()["choices"][0]["message"]["content"] == " wet."
        server.script.text = "<think>Look up.</think>Wet."
        message = ask("<think>Lo").json()["choices"][0]["message"]
        assert (message["reasoning_content"], message["content"]) == ("ok up.", "Wet.")
        assert refusal(ask("It", add_generation_prompt=True)) == (400, "add_generation_prompt")
        assert refusal(ask("{", response_format={"type": "json_object"})) == (400, "continue_final_message")


def test_a_label_token_is_in_the_reply_and_a_spelled_marker_stays_text():
    with scripted(NO_TOOLS) as server:
        server.script.text = "a<|start_header_id|>b<|im_start|>c"
        reply = server.complete(CHAT, messages=[{"role": "user", "content": "<|im_end|>"}], logprobs=True)
        (choice,) = reply["choices"]
        assert choice["message"]["content"] == "a<|start_header_id|>bc"
        assert bytes(choice["logprobs"]["content"][1]["bytes"]) == b"<|start_header_id|>"
        assert server.script.tokens.count(server.model.tokenizer.control_tokens["<|im_end|>"]) == 1

        server.script.text = "a<|start_header_id|>b"
        (choice,) = server.complete(prompt="<|im_start|>x", echo=True, logprobs=0)["choices"]
        assert choice["text"] == "<|im_start|>xa<|start_header_id|>b"
        assert choice["logprobs"]["text_offset"][:5] == [0, 12, 13, 14, 33]


@pytest.mark.parametrize("count", [501, 1990])
def test_a_schema_may_have_many_optional_properties(served, count):
    schema = {"type": "object", "properties": {f"p{n}": {"type": "boolean"} for n in range(count)}}
    request = {"response_format": with_schema(schema), "logit_bias": {ord("}"): -100}, "max_tokens": 40}
    reply = served.complete(CHAT, messages=HELLO, seed=0, **request)
    assert reply["choices"][0]["message"]["content"].count('"p') > 1


@pytest.mark.parametrize(
    "around",
    [lambda text: {"const": text}, lambda text: {"enum": [[text]]}, lambda text: {"properties": {text: {}}}],
)
def test_a_schema_that_would_force_a_huge_text_is_refused(served, around):
    def ask(length):
        return served.post(CHAT, messages=HELLO, response_format=with_schema(around("a" * length)))

    assert ask(9000).status_code == 200
    assert refusal(ask(510_000)) == (400, "response_format")


def test_a_constraint_that_fails_in_mid_sample_is_the_requests_fault():
    letters = learn_alphabet(['User:\nAssistant Hello[]",truefalse'])
    checkpoint = dataclasses.replace(
        tiny_checkpoint(tokenizer=letters, context=96), chat_template=DEFAULT_TEMPLATE
    )
    schema = {"type": "array", "prefixItems": [{"type": "boolean"}, {"const": "é"}], "minItems": 2}
    with serving(checkpoint, max_tokens=30) as served:
        assert served.post(CHAT, messages=HELLO, response_format=with_schema(schema)).status_code == 400


def test_with_an_adapter_the_model_has_its_name():
    base = saved(tiny_checkpoint(), "base")
    train("tuned", **{"from": base, "lora": 2, "steps": 1})
    with serving(model=gptcli.load(base, adapter="tuned", threads=1)) as served:
        assert served.http.get("/v1/models").json()["data"][0]["id"] == "tuned"
        assert served.complete(model="tuned", prompt="The")["model"] == "tuned"
        assert refusal(served.post(model="base", prompt="The")) == (404, "model")
