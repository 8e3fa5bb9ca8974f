import pytest

from tests.serve.serving import refusal, serving
from tests.support import tiny_classifier

PATH, TEXTS = "/v1/classify", ["The miller paints", "Nobody crosses the river"]


def test_a_classifier_is_served_and_writes_no_text():
    with serving(tiny_classifier(), api_key="key", limits={"texts": 400, "request_tokens": 5000}) as served:
        assert refusal(served.post(PATH, input="a"))[0] == 401
        served.http.headers["authorization"] = "Bearer key"
        texts = TEXTS * 150  # more than one call to the engine
        assert served.complete(PATH, input=texts)["data"] == list(map(vars, served.model.classify(texts)))
        assert served.complete(PATH, input=TEXTS[0])["data"] == [vars(served.model.classify(TEXTS)[0])]
        for bad in ([], [""], [3], None, ["a"] * 401, ["the river " * 20] * 400, "\ud800", [{"other": "a"}]):
            status, param = refusal(served.post(PATH, input=bad))
            assert status == 400 and param.startswith("input")
        assert refusal(served.post(PATH, input="a", choice=["a", "b"])) == (400, "choice")
        assert refusal(served.post(PATH, input="a", model="other")) == (404, "model")
        for path, body in {
            "/v1/completions": {"prompt": "a"},
            "/v1/chat/completions": {"messages": [{"role": "user", "content": "a"}]},
            "/v1/responses": {"input": "a"},
            "/playground/next": {"prompt": "a"},
        }.items():
            response = served.post(path, **body)
            assert refusal(response) == (400, "model") and PATH in response.text


def test_a_language_model_classifies_with_choices(served):
    found = served.complete(PATH, input=TEXTS, choice=["yes", "no"])["data"]
    expected = served.model.classify(TEXTS, choice=["yes", "no"])
    assert [each["probabilities"] for each in found] == [pytest.approx(e.probabilities) for e in expected]
    for choice in ([], ["a"], list(map(str, range(65)))):
        assert refusal(served.post(PATH, input=TEXTS, choice=choice)) == (400, "choice")
