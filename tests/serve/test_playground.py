import math
import re

import pytest
import torch

from gptcli import sampling
from gptcli.serve.service import TokenNames
from tests.rigged import feeds_of, next_logprobs
from tests.serve.serving import refusal, serving
from tests.support import tiny_checkpoint

NEXT = "/playground/next"


@pytest.mark.parametrize("settings", [{}, {"temperature": 0}, {"temperature": 0.7, "top_k": 6, "top_p": 0.8}])
def test_the_bars_are_the_samplers_own(served, settings):
    logprobs = next_logprobs(served.model.module, served.model.tokenizer.encode_prompt("The miller"))
    expected, likeliest = sampling.probabilities(logprobs, **settings), logprobs.topk(10).indices
    answer = served.complete(NEXT, prompt="The miller", **settings)
    tokens, own, final = zip(*(each.values() for each in answer["candidates"]), strict=True)
    assert list(tokens) == list(
        map(TokenNames(served.model._loaded.decoder.spelling).name, likeliest.tolist())
    )
    assert own == pytest.approx(logprobs[likeliest].exp().tolist(), abs=1e-4)
    assert final == pytest.approx(expected[likeliest].tolist(), abs=1e-4)
    assert sum(final) + answer["rest"]["sampler"] == pytest.approx(1, abs=1e-5)
    assert answer["kept"] == expected.count_nonzero()
    assert answer["entropy_bits"] == pytest.approx(-torch.nansum(expected * expected.log2()).item(), abs=1e-3)


def test_a_slider_reads_nothing_again_and_a_long_prompt_is_read_in_parts():
    with serving(tiny_checkpoint(context=400)) as served:
        feeds = feeds_of(served.model)
        for temperature in (1, 0.5, 0):
            best = served.complete(NEXT, prompt="#" * 300, temperature=temperature)["candidates"][0]
        served.complete(NEXT, prompt="#" * 301)
        assert [len(feed.tokens) for feed in feeds] == [128, 128, 44, 1]
        (choice,) = served.complete(prompt="#" * 300, temperature=0, logprobs=0)["choices"]
        assert choice["logprobs"]["tokens"][0] == best["token"]
        assert refusal(served.post(NEXT, prompt="#" * 401)) == (400, "prompt")


def test_the_bars_of_a_healed_prompt_hold_only_what_may_be_drawn():
    with serving(heal=True) as served:
        answer = served.complete(NEXT, prompt="The miller ")
    assert answer["unfinished"] == " " and {each["token"][0] for each in answer["candidates"]} == {" "}


def test_the_page_allows_nothing_from_elsewhere(served):
    page = served.http.get("/")
    assert "default-src 'none'" in page.headers["content-security-policy"]
    assert "unsafe" not in page.headers["content-security-policy"]
    linked = re.findall(r'(?:src|href)="([^"]*)"', page.text)
    assert linked and all(served.http.get(f"/{path}").status_code == 200 for path in linked)


def test_the_bars_of_a_chat_are_those_of_its_first_token(served):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Who?"}]
    bars = served.complete(NEXT, messages=messages)["candidates"][:5]
    (choice,) = served.complete("/v1/chat/completions", messages=messages, logprobs=True, top_logprobs=5)[
        "choices"
    ]
    top = choice["logprobs"]["content"][0]["top_logprobs"]
    assert [each["token"] for each in bars] == [each["token"] for each in top]
    assert [each["model"] for each in bars] == pytest.approx([math.exp(e["logprob"]) for e in top], abs=1e-4)
    assert served.post(NEXT, messages=messages, prompt="Who?").status_code == 400


def test_a_note_on_the_prompt_goes_to_the_page_and_not_to_the_terminal(served, caplog):
    (note,) = served.complete(NEXT, prompt="The miller ")["notes"]
    assert "space" in note and not caplog.text
    assert served.complete(NEXT, prompt="The miller")["notes"] == []


@pytest.mark.parametrize("given", [{"prompt": "The"}, {"messages": [{"role": "user", "content": "Who?"}]}])
def test_the_bars_under_a_schema_show_what_it_allows_and_what_it_rules_out(served, given):
    def ask(schema):
        response_format = {"type": "json_schema", "json_schema": {"schema": schema}}
        return served.post(NEXT, **given, response_format=response_format)

    free = served.complete(NEXT, **given)["candidates"]
    bars = ask({"enum": [1, 2]}).json()["candidates"]
    allowed, ruled_out = bars[:2], bars[2:]
    assert {each["token"] for each in allowed} == {"1", "2"}
    mass = sum(each["model"] for each in allowed)
    assert [each["sampler"] for each in allowed] == pytest.approx([each["model"] / mass for each in allowed])
    assert ruled_out == [each | {"sampler": 0} for each in free if each["token"] not in ("1", "2")][:8]

    forced = ask({"const": False}).json()
    assert (forced["kept"], forced["candidates"][0]["sampler"]) == (1, 1)
    assert refusal(ask({"type": "array", "uniqueItems": True})) == (400, "response_format")
