"""A real server on a free port of this machine, in a thread of the test's own process."""

import json
import socket
import threading
import time
from contextlib import contextmanager

import pytest

from gptcli.config.loading import load_section
from gptcli.config.schema import SamplingConfig
from tests.rigged import loaded

pytest.importorskip("fastapi", reason="the extra `serve` is not installed")
httpx = pytest.importorskip("httpx")

from gptcli.serve.address import listen  # noqa: E402
from gptcli.serve.app import create_app  # noqa: E402
from gptcli.serve.limits import Limits  # noqa: E402
from gptcli.serve.models import Models  # noqa: E402
from gptcli.serve.server import Server  # noqa: E402
from gptcli.serve.service import Service  # noqa: E402


class Served:
    def __init__(self, model, address, http):
        self.model, self.address, self.url, self.http = model, address, str(http.base_url), http
        self._clients = {}

    def post(self, path="/v1/completions", headers=None, **body):
        headers = {"content-type": "application/json"} | (headers or {})
        return self.http.post(path, content=json.dumps(body), headers=headers)

    def complete(self, path="/v1/completions", **body):
        response = self.post(path, **body)
        assert response.status_code == 200, response.text
        return json.loads(response.text, parse_constant=pytest.fail)

    def client(self, api_key="unused"):
        openai = pytest.importorskip("openai")
        if api_key not in self._clients:  # each takes a while to load its certificates
            self._clients[api_key] = openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0)
        return self._clients[api_key]

    def connect(self):
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(60)
        connection.connect(self.address)
        return connection

    def begin(self, **body):
        """A connection that has sent a request, and read nothing."""
        content = json.dumps(body).encode()
        connection = self.connect()
        connection.sendall(head(f"Content-Length: {len(content)}") + content)
        return connection

    def await_health(self, **wanted):
        until(lambda: wanted.items() <= self.http.get("/health").json().items())


def head(*lines):
    start = ["POST /v1/completions HTTP/1.1", "Host: localhost", "Content-Type: application/json"]
    return "\r\n".join([*start, *lines, "", ""]).encode()


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)


def refusal(response):
    """The status and the parameter at fault, of an answer that must have OpenAI's shape."""
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"} and error["message"]
    return response.status_code, error["param"]


@contextmanager
def serving(checkpoint=None, *, model=None, api_key=None, limits=None, port=0, **defaults):
    model = model or loaded(checkpoint, device="cpu", threads=1)
    options = load_section(SamplingConfig, "generate", {"max_tokens": 12} | defaults)
    models = Models.of(Service(model._loaded, options, Limits(**limits or {})))
    with serving_models(models, api_key, port) as served:
        served.model = model
        yield served


def several(checkpoints, before_load=lambda name: None):
    """Models that are not loaded yet, from checkpoints by name."""

    def load(name):
        before_load(name)
        model = loaded(checkpoints[name], device="cpu", threads=1)._loaded
        model.trained_as = name
        return Service(model, SamplingConfig(max_tokens=12), Limits())

    return Models(list(checkpoints), load, Limits())


@contextmanager
def serving_models(models, api_key=None, port=0):
    ready = threading.Event()
    with listen("127.0.0.1", port) as listener:
        address = listener.getsockname()
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 15)  # so that little fills it
        app = create_app(models, local_name="127.0.0.1", api_key=api_key)
        server = Server(app, models, ready.set)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            assert ready.wait(60)
            url = f"http://127.0.0.1:{address[1]}"
            with httpx.Client(base_url=url, timeout=60, trust_env=False, verify=False) as http:
                yield Served(None, address, http)
        finally:
            server.should_exit = True
            thread.join()


class Gate:
    """Holds a model's forward passes until it is opened, and notes how many sequences each was for."""

    def __init__(self, model, delay=0.0):
        self.batches = []
        self._opened = threading.Event()
        self.open = self._opened.set
        forward = model._loaded.engine.forward

        def gated(cache, feeds):
            assert self._opened.wait(60)
            time.sleep(delay)
            self.batches.append(len(feeds))
            return forward(cache, feeds)

        model._loaded.engine.forward = gated


def uncached(usage):
    """The token counts, but for those that depend on earlier requests."""
    return usage.model_dump(exclude={"prompt_tokens_details", "input_tokens_details"})
