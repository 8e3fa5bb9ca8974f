from concurrent.futures import ThreadPoolExecutor

from tests.rigged import loaded
from tests.serve.serving import serving
from tests.support import prose, tiny_checkpoint

GREEDY = {"temperature": 0, "max_tokens": 6}


def test_clients_that_share_an_opening_get_a_recurrent_models_plain_text(placement):
    model = loaded(tiny_checkpoint("qwen3_5", context=512), **placement)
    prompts = [f"{prose(12)[:400]} {prose(3)[:length]}" for length in (3, 60, 9, 60, 30, 3)]
    expected = [model.generate(prompt, heal=False, **GREEDY)[0].text for prompt in prompts]
    with serving(model=model) as server, ThreadPoolExecutor(3) as clients:
        answers = list(clients.map(lambda prompt: server.complete(prompt=prompt, **GREEDY), prompts))
    assert [answer["choices"][0]["text"] for answer in answers] == expected
    assert len(set(expected)) > 1
    assert answers[-1]["usage"]["prompt_tokens_details"]["cached_tokens"] > 128
