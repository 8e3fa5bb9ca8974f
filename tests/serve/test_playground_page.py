"""The playground, in real Chromium."""

import dataclasses
import math
import re
from contextlib import ExitStack

import pytest

from gptcli.inspect.labels import label
from gptcli.tokenizer.chat import DEFAULT_TEMPLATE
from tests.browser import chromium, is_in_view, open_page
from tests.inspect.made_runs import EMOJI
from tests.rigged import loaded, reciting
from tests.serve.serving import Gate, serving, serving_models, several
from tests.support import prose, tiny_checkpoint, tiny_classifier

pytestmark = pytest.mark.slow

NEXT, CHAT = "/playground/next", "/v1/chat/completions"
DESKTOP = {"viewport": {"width": 1100, "height": 700}}
PHONE = {"viewport": {"width": 360, "height": 640}, "has_touch": True, "is_mobile": True}


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


def chatting(checkpoint):
    return dataclasses.replace(checkpoint, chat_template=DEFAULT_TEMPLATE)


def ready(page):
    page.wait_for_selector("#model:not(:empty)")


def shown(page, column):
    page.wait_for_selector('#candidates[aria-busy="false"]', state="attached")
    return page.locator(f"#candidates tr > :nth-child({column})").all_text_contents()


def finish(page):
    """The line under the last reply, once that has ended."""
    page.wait_for_selector("#stop:disabled")
    return page.locator(".ending:visible span").last.text_content()


def send(page, text=None):
    if text is not None:
        page.fill("#prompt", text)
    page.click("#generate")
    return finish(page)


def replies(page):
    return page.locator(".text:visible").all_text_contents()


def bodies_sent(page, path):
    """A list that gains the body of each request for the path."""
    bodies = []
    page.on("request", lambda request: request.url.endswith(path) and bodies.append(request.post_data_json))
    return bodies


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def test_by_keyboard_alone(browser):
    with serving() as served, open_page(browser, served.url) as page:
        page.wait_for_selector("#candidates tr")
        assert not page.is_visible("#modes")  # this model cannot chat
        page.keyboard.type("The miller")
        press(page, *["Tab"] * 6, *["ArrowRight"] * 3)  # top-k 3
        best = served.complete(NEXT, prompt="The miller", top_k=3)["candidates"][:3]
        assert shown(page, 4) == [f"{each['sampler']:.1%}" for each in best] + ["cut"] * 8

        press(page, *["Tab"] * 6, "4", "Enter")  # the seed
        assert finish(page) == "Reached the limit after 12 tokens."
        (choice,) = served.complete(prompt="The miller", top_k=3, seed=4, logprobs=8)["choices"]
        page.focus("#generate")
        press(page, "Tab", "End", "Enter")
        top = sorted(choice["logprobs"]["top_logprobs"][-1].values(), reverse=True)
        numbers = page.locator("#alternatives table:last-child td:last-child").all_text_contents()
        assert numbers == [f"{math.exp(logprob):.1%}" for logprob in top]
        press(page, "ArrowLeft")
        assert page.evaluate("document.activeElement.ariaPressed") == "true"
        assert page.evaluate("document.activeElement.nextElementSibling.ariaPressed") == "false"
        press(page, "Escape")
        assert not page.is_visible("#alternatives")


def test_a_chat_has_turns_a_system_prompt_and_probabilities(browser):
    with (
        serving(chatting(tiny_checkpoint(context=400)), max_tokens=5, ignore_eos=True) as served,
        open_page(browser, served.url) as page,
    ):
        ready(page)
        sent = bodies_sent(page, CHAT)
        page.fill("#system", "Be brief.")
        send(page, "Who?")
        page.keyboard.type("Why?\n")
        finish(page)
        first, second = (served.complete(CHAT, **body | {"stream": False})["choices"][0] for body in sent)
        assert sent[1]["messages"] == [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Who?"},
            {"role": "assistant", "content": first["message"]["content"]},
            {"role": "user", "content": "Why?"},
        ]
        page.locator("#turns .token").last.click()
        probability = math.exp(second["logprobs"]["content"][-1]["logprob"])
        assert page.locator("#alternatives .drawn td").last.text_content() == f"{probability:.1%}"

        page.click("#retry")
        finish(page)
        assert sent[2]["messages"] == sent[1]["messages"] and sent[2]["seed"] != sent[1]["seed"]
        page.locator(".seed").last.click()
        page.click("#retry")
        assert "The seed is the same" in finish(page) and sent[3] == sent[2]
        before = replies(page)
        page.reload()
        assert len(before) == 2 and replies(page) == before and page.input_value("#system") == "Be brief."
        page.click("#edit")
        assert (replies(page), page.input_value("#prompt")) == (before[:1], "Why?")
        page.click("#clear")
        assert replies(page) == []


def test_a_full_context_forgets_the_oldest_turns_and_says_so(browser, served):
    with open_page(browser, served.url, expected_errors=["400"]) as page:
        ready(page)
        sent = bodies_sent(page, CHAT)
        assert "forgotten" not in send(page, "#" * 40)
        assert "the oldest turn is forgotten" in send(page, "%" * 40)
        assert sent[-1]["messages"] == [{"role": "user", "content": "%" * 40}]
        assert "at most 96 fit" in send(page, "#" * 200)
        send(page, "Who?")
        assert "#" not in "".join(each["content"] for each in sent[-1]["messages"] if each["role"] == "user")
        assert page.locator(".left-out:visible").count() == 1


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_tokens_stay_text_in_a_narrow_window(browser, scheme):
    checkpoint = chatting(reciting([ord("!"), 1, 2, 3, *"中".encode(), 27, 256], context=256))
    markup = "<script>alert(1)</script><img src=x onerror=alert(1)>" * 2
    with serving(checkpoint) as served, open_page(browser, served.url, **PHONE, color_scheme=scheme) as page:
        ready(page)
        send(page, markup)
        assert page.text_content(".message") == markup
        served.model.tokenizer.pieces[1:4] = [markup.encode(), b" $x$", b"__proto__"]
        page.click("#modes >> text=Continue")
        page.fill("#prompt", "<b>!")
        assert shown(page, 1)[0] == markup.replace(" ", "␣")
        assert send(page) == "Ended after 8 tokens."
        page.reload()
        assert replies(page) == [f"<b>!{markup} $x$__proto__中\\x1b<|endoftext|>"]
        tokens = page.locator("#continuation .token")
        for place, drawn in [(3, [f"\\x{byte:x}" for byte in "中".encode()]), (2, ["__proto__"])]:
            tokens.nth(place).tap()
            assert page.locator("#alternatives .drawn th").all_text_contents() == drawn
        tokens.first.tap()
        assert page.locator("main script, main img, main b").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        red = int(re.findall(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])
        assert (red < 128) == (scheme == "dark")


def test_tokens_are_spelled_as_inspect_spells_them(browser, served):
    tokens = [
        " a",
        "·",
        "\n",
        "\\n",
        "\r\t",
        "\x1b",
        "\x85",
        "\xa0",
        "\u200b",
        "\u3000",
        "\U000e0041",
        "中🙂",
        "\u200d♂",
        "♂\u200d",
        "\ufe0f",
        "\U0001faff",
        *EMOJI,
    ]
    script = """async (tokens) => {
        const { spelled } = await import("/playground/drawing.js");
        return tokens.map((token) => spelled(token).textContent);
    }"""
    with open_page(browser, served.url) as page:
        assert page.evaluate(script, tokens) == [label(token.encode()) for token in tokens]


def test_a_schema_holds_replies_in_both_modes_and_its_faults_are_shown_under_it(browser):
    schema = """{"type": "object", "required": ["z", "2"],
        "properties": {"z": {"type": "boolean"}, "2": {"const": 1}}}"""
    with (
        serving(chatting(tiny_checkpoint(context=200)), max_tokens=40) as served,
        open_page(browser, served.url, expected_errors=["400"]) as page,
    ):
        ready(page)
        page.check("#constrain")
        for text, problem in [
            ("{", "not valid JSON"),
            ('{"type": "array", "uniqueItems": true}', "uniqueItems"),
        ]:
            page.fill("#schema", text)
            page.wait_for_selector(f"#schema-note:has-text('{problem}')")
        assert "uniqueItems" in send(page, "Who?")
        page.fill("#schema", schema)
        page.reload()
        for mode in ("Chat", "Continue"):
            page.click(f"#modes >> text={mode}")
            assert send(page, "Who?").startswith("Ended")
            assert re.fullmatch(r'(Who\?)?{"z": ?(true|false), ?"2": ?1}', replies(page)[-1])
        page.fill("#max_tokens", "2")
        assert "may not fit the schema" in send(page)
        page.uncheck("#constrain")
        assert "schema" not in send(page)


def test_a_long_reply_costs_the_same_for_each_token(browser):
    """A token is put in once, or twice at a seam, and the block that is laid out again stays small."""
    count_changes = """() => {
        window.changes = { added: 0, largest: 0 };
        new MutationObserver((records) => {
            for (const { target, addedNodes } of records) {
                changes.added += [...addedNodes].filter((node) => node.matches?.(".token")).length;
                changes.largest = Math.max(changes.largest, target.childElementCount);
            }
        }).observe(document.querySelector("#output"), { childList: true, subtree: true });
    }"""
    with (
        serving(reciting(b"!abc def!"), max_tokens=1024) as served,
        open_page(browser, served.url, **DESKTOP) as page,
    ):
        ready(page)
        page.evaluate(count_changes)
        assert send(page, "!") == "Reached the limit after 1,024 tokens."
        assert replies(page) == ["!" + "abc def!" * 128]
        changes = page.evaluate("changes")
        assert 1024 <= changes["added"] <= 2048 and changes["largest"] < 200


@pytest.mark.parametrize("device", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_the_reply_and_stop_stay_in_view_and_stop_frees_the_slot(browser, device):
    checkpoint = chatting(tiny_checkpoint(context=4096))
    with (
        serving(checkpoint, max_tokens=2000, ignore_eos=True) as served,
        open_page(browser, served.url, **device) as page,
    ):
        ready(page)
        Gate(served.model, delay=0.01).open()
        for mode in ("Chat", "Continue"):
            page.click(f"#modes >> text={mode}")
            page.fill("#prompt", "The miller\n" * 60 + prose(3))
            page.click("#generate")
            page.locator(".writing .token").nth(20).wait_for()
            assert is_in_view(page, "#stop") and is_in_view(page, ".writing .ending")
            assert page.evaluate("scrollY") == 0
            press(page, "Enter")  # the focus has moved to Stop
            assert finish(page).startswith("Stopped after")
            served.await_health(busy=0)


@pytest.mark.parametrize(("mode", "button"), [("Chat", "#retry"), ("Continue", "#generate")])
def test_a_failed_request_keeps_the_earlier_reply_and_its_error_goes_with_its_cause(
    browser, served, mode, button
):
    with open_page(browser, served.url, expected_errors=["net::"], **PHONE) as page:
        ready(page)
        page.click(f"#modes >> text={mode}")
        ending, earlier = send(page, "The miller"), replies(page)

        page.fill("#top_p", "7")
        page.click(button)
        assert finish(page).startswith("Top-p: ") and is_in_view(page, ".failed .ending")
        assert replies(page) == earlier
        page.fill("#top_p", "1")
        assert finish(page) == ending and page.locator(".failed").count() == 0

        page.context.set_offline(True)
        page.click(button)
        assert "does not answer" in finish(page) and replies(page) == earlier
        page.context.set_offline(False)
        page.wait_for_selector(".failed", state="detached")
        page.reload()
        assert (finish(page), replies(page)) == (ending, earlier)


@pytest.mark.parametrize(("mode", "button", "kept"), [("Chat", "#retry", 1), ("Continue", "#generate", 2)])
def test_a_reply_that_breaks_off_does_not_replace_a_whole_one(browser, served, mode, button, kept):
    def cut_short(route):
        events = route.fetch().text().split("\n\n")
        route.fulfill(body="\n\n".join([*events[: len(events) // 2], ""]), content_type="text/event-stream")

    with open_page(browser, served.url) as page:
        ready(page)
        page.click(f"#modes >> text={mode}")
        page.fill("#seed", "1")
        send(page, "The miller")
        (earlier,) = replies(page)
        page.route("**/v1/**", cut_short)
        page.click(button)
        assert "connection to the server was lost" in finish(page)
        assert (replies(page)[0], len(replies(page))) == (earlier, kept)
        page.unroute("**/v1/**")
        page.click(button)
        finish(page)
        assert replies(page) == [earlier]


def test_a_refusal_goes_when_the_prompt_is_shortened(browser):
    with serving() as served, open_page(browser, served.url, expected_errors=["400"], **PHONE) as page:
        ready(page)
        assert "40 tokens" in send(page, "#" * 40)
        assert replies(page) == [] and is_in_view(page, ".failed .ending")
        assert shown(page, 1) == [] and "40 tokens" in page.text_content("#summary")
        page.fill("#prompt", "#")
        assert shown(page, 1) and "40 tokens" not in page.inner_text("main")


def test_enter_in_a_setting_does_not_send_a_half_written_message(browser, served):
    with open_page(browser, served.url) as page:
        ready(page)
        page.fill("#prompt", "Who is")
        page.press("#temperature", "Enter")
        page.wait_for_selector("#stop:disabled")
        assert (page.input_value("#prompt"), page.locator(".turn").count()) == ("Who is", 0)


def test_a_click_on_a_line_break_opens_its_alternatives(browser):
    with serving(reciting(b"!a\nb!"), max_tokens=4) as served, open_page(browser, served.url) as page:
        ready(page)
        send(page, "!")
        page.click(".newline")
        assert page.locator("#alternatives .drawn th").all_text_contents() == ["\\n"]


@pytest.mark.parametrize("mode", ["Chat", "Continue"])
def test_the_tokens_of_one_emoji_are_drawn_as_one(browser, mode):
    checkpoint = chatting(reciting([ord("\n"), 1, 2, 3, 4, ord("!"), 256], context=256))
    with serving(checkpoint) as served, open_page(browser, served.url) as page:
        ready(page)
        Gate(served.model, delay=0.05).open()  # so that a part is drawn before the next one comes
        served.model.tokenizer.pieces[1:5] = [part.encode() for part in EMOJI[1]]
        page.click(f"#modes >> text={mode}")
        assert send(page, "Who?\n").startswith("Ended")
        tokens = page.locator(".text:visible .token")
        assert tokens.all_text_contents()[:2] == [EMOJI[1], "!"]
        tokens.first.click()
        assert page.locator("#alternatives table").count() == 4


@pytest.mark.parametrize("height", [480, 568])
def test_a_conversation_is_usable_at_320_pixels(browser, served, height):
    phone = PHONE | {"viewport": {"width": 320, "height": height}}
    with open_page(browser, served.url, expected_errors=["400"], **phone) as page:
        ready(page)
        send(page, "Who?")
        page.fill("#prompt", "A long message. " * 20)
        assert page.locator("#output").bounding_box()["height"] > height / 3
        assert all(is_in_view(page, part) for part in ("#turns .token", "#generate", "#edit", "#clear"))
        page.locator("#turns .token").last.tap()
        assert page.locator("#output").bounding_box()["height"] > height / 5
        assert is_in_view(page, "#turns .token") and is_in_view(page, "#close")
        assert page.evaluate("document.documentElement.scrollWidth") == 320


def test_a_server_with_no_limit_of_tokens_is_sent_none(browser, served):
    def without_a_limit(route):
        settings = route.fetch().json()
        route.fulfill(json=settings | {"defaults": settings["defaults"] | {"max_tokens": None}})

    with open_page(browser, served.url) as page:
        page.route("**/playground/settings", without_a_limit)
        page.reload()
        ready(page)
        sent = bodies_sent(page, CHAT)
        assert page.input_value("#max_tokens") == ""
        send(page, "Who?")
        assert len(sent) == 1 and "max_tokens" not in sent[0]


def test_the_controls_and_the_page_agree_after_back(browser, served):
    """The tab's storage has the latest state, and the browser would put an older one in the controls."""
    with open_page(browser, served.url) as page:
        ready(page)
        page.click("#modes >> text=Continue")
        page.check("#constrain")
        page.goto(f"{served.url}/?again")
        page.click("#modes >> text=Chat")
        page.uncheck("#constrain")
        page.go_back()
        ready(page)
        assert page.is_checked("[value=chat]") == page.is_visible("#system")
        assert page.is_checked("#constrain") == page.is_visible("#schema")


def test_it_recovers_when_the_server_comes_back_with_another_model(browser):
    old, new = (
        loaded(each, device="cpu", threads=1) for each in (None, chatting(tiny_checkpoint(context=64)))
    )
    Gate(old, delay=0.01).open()
    with ExitStack() as first:
        served = first.enter_context(serving(model=old, max_tokens=4000, ignore_eos=True))
        with open_page(browser, served.url, expected_errors=["net::", "503"], **PHONE) as page:
            ready(page)
            page.fill("#top_k", "7")
            page.fill("#prompt", "The miller")
            page.click("#generate")
            page.wait_for_selector(".writing .token")
            first.close()
            assert finish(page).startswith("Broke off after")
            page.wait_for_selector("#problem:has-text('does not answer')")
            assert is_in_view(page, "#problem") and is_in_view(page, ".failed .ending")
            assert shown(page, 1) == [] and page.text_content("#model") == ""

            with serving(model=new, port=served.address[1], temperature=0.5, ignore_eos=True):
                page.wait_for_selector("#candidates tr")
                assert page.text_content("#model").startswith(new.name) and page.is_visible("#modes")
                assert page.text_content("#problem") == ""
                assert finish(page).endswith(f"Written by {old.name}.")
                assert [page.input_value(box) for box in ("#top_k", "#temperature")] == ["7", "0.5"]
                assert send(page) == "Reached the limit after 12 tokens."


def test_stop_works_while_the_server_answers_nothing(browser):
    with serving(reciting(b"!a\nb!"), max_tokens=4) as served, open_page(browser, served.url) as page:
        ready(page)
        send(page, "!")
        page.route("**/playground/settings", lambda route: None)
        page.click("#generate")
        page.click("#stop")
        assert finish(page) == "Reached the limit after 4 tokens."
        page.locator("#continuation .text").select_text()
        assert page.evaluate("getSelection().toString()") == "!a\nb!"  # without the mark for the line's end


def test_it_asks_for_the_key_and_keeps_the_settings(browser):
    with (
        serving(api_key="sesame", top_k=9) as served,
        open_page(browser, served.url, expected_errors=["401"]) as page,
    ):
        page.wait_for_selector("#key:focus")
        assert page.locator("#problem:visible, .alarm:visible").count() == 0
        page.fill("#temperature", "0.3")
        page.fill("#prompt", "The miller")
        for key, awaited in [("wrong", "#key-note:has-text('wrong')"), ("sesame", "#candidates tr")]:
            page.fill("#key", key)
            press(page, "Enter")
            page.wait_for_selector(awaited)
        sent = bodies_sent(page, "/v1/completions")
        send(page)
        assert {"prompt": "The miller", "temperature": 0.3, "top_k": 9}.items() <= sent[0].items()
        assert "sesame" not in page.evaluate("JSON.stringify([sessionStorage, localStorage])")


def test_defaults_are_exact_a_random_seed_is_reusable_and_a_reload_keeps_all(browser):
    defaults = {"temperature": 2.345, "top_k": 250, "top_p": 0.925, "min_p": 0.004}
    with serving(**defaults, ignore_eos=True) as served, open_page(browser, served.url) as page:
        ready(page)
        sent = bodies_sent(page, "/v1/completions")
        send(page, "The miller ")
        assert defaults.items() <= sent[0].items()
        (note,) = served.complete(NEXT, prompt="The miller ")["notes"]
        page.wait_for_selector("#notes:not(:empty)")
        assert page.text_content("#notes") == note

        first = replies(page)
        page.click(f"text=Use seed {sent[0]['seed']}")
        page.reload()
        ready(page)
        assert replies(page) == first
        send(page)
        assert sent[1] == sent[0] and replies(page) == first


def test_the_bars_end_on_the_last_question_however_late_the_answers(browser):
    with serving() as served, open_page(browser, served.url) as page:
        page.wait_for_selector("#candidates tr")
        gate, asked = Gate(served.model), []
        page.on("request", lambda request: asked.append(request.post_data_json["prompt"]))
        page.keyboard.type("The ferry")
        gate.open()
        numbers = shown(page, 3)
        assert asked == ["T", "The ferry"]
        assert numbers[0] == f"{served.complete(NEXT, prompt='The ferry')['candidates'][0]['model']:.1%}"


def test_one_of_several_models_is_chosen_and_stays_so_after_a_reload(browser):
    models = several({"first": tiny_checkpoint(), "runs/second": tiny_checkpoint("gpt2")})
    with serving_models(models) as served, open_page(browser, served.url) as page:
        page.wait_for_selector("#candidates tr")
        sent = bodies_sent(page, "/v1/completions")
        send(page, "The")
        page.select_option("#models", "runs/second")
        send(page, "The")
        page.reload()
        ready(page)
        send(page, "The")
        assert [body["model"] for body in sent] == ["first", "runs/second", "runs/second"]
    with serving() as served, open_page(browser, served.url) as page:
        ready(page)
        assert page.is_hidden("#models")


@pytest.mark.parametrize("device", [DESKTOP, PHONE])
def test_a_classifier_has_a_box_for_each_column_and_shows_its_labels(browser, device):
    labels, row = ["<b>card</b>", *range(11)], {"subject": "The miller", "body": "went home"}
    model = loaded(tiny_classifier(labels, "{subject}: {body}"), device="cpu", threads=1)
    with (
        serving(model=model) as served,
        open_page(browser, served.url, expected_errors=["400"], **device) as page,
    ):
        page.get_by_label("subject").fill(row["subject"])
        page.wait_for_selector("#summary:has-text(\"The field 'body' is blank\")")
        page.get_by_label("body").fill(row["body"])
        page.keyboard.press("Control+Enter")
        page.reload()
        page.wait_for_selector("#candidates tr")
        shares = served.post("/v1/classify", input=row).json()["data"][0]["probabilities"]
        ranked = sorted(shares, key=shares.get, reverse=True)
        assert shown(page, 1) == [*ranked[:10], "all others"]
        assert shown(page, 3)[0] == f"{shares[ranked[0]]:.1%}" and is_in_view(page, "#candidates .drawn")
        assert not any(map(page.is_visible, ["#generate", "#prompt", "#temperature", "#modes"]))
