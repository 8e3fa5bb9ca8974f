"""gptcli's Python API, as `measuring.call` times it: on a model that is loaded and warm."""

import contextlib
import signal
import statistics
import time
from typing import Any

from measuring import Figures

import gptcli


def sample_figures(samples: list[dict[str, Any]]) -> Figures:
    """The speeds that samples report of themselves. The prefill gives each its first token."""
    steps, first = sum(len(sample["token_ids"]) - 1 for sample in samples), samples[0]
    return {
        "nats a token": -statistics.fmean(each for sample in samples for each in sample["logprobs"]),
        "prefill tokens/s": first["prompt_tokens"] / first["prefill_seconds"],
        "decode tokens/s": steps and steps / max(sample["decode_seconds"] for sample in samples),
    }


def opening(model: str, text: str, tokens: int) -> dict[str, str]:
    tokenizer = gptcli.load(model).tokenizer
    return {"text": tokenizer.decode(tokenizer.encode(" ".join(text.split()))[:tokens])}


def generate(model: str, prompt: str | list[str], **options: Any) -> Figures:
    loaded = gptcli.load(model)
    loaded.generate("Warm up", **options | {"max_tokens": 32})
    begun = time.perf_counter()
    samples = loaded.generate(prompt, **options)
    speed = sum(len(sample.token_ids) for sample in samples) / (time.perf_counter() - begun)
    return sample_figures([vars(sample) for sample in samples]) | {"tokens/s": speed}


def forward_passes(model: str) -> Figures:
    """The engine alone, with no sampler and no text: the limit of decoding."""
    from gptcli.checkpoint.locating import load_model
    from gptcli.engines.base import Feed
    from gptcli.engines.native_engine import NativeEngine
    from gptcli.runtime import default_threads

    checkpoint = load_model(model)
    engine, steps = NativeEngine(checkpoint, default_threads()), min(256, checkpoint.arch.context)
    for _ in range(2):  # the first warms up
        cache, begun = engine.new_cache(1, steps), time.perf_counter()
        for position in range(steps):
            engine.forward(cache, [Feed(0, position, [0])])
    return {"decode tokens/s": steps / (time.perf_counter() - begun)}


def evaluate(model: str, data: str, **options: Any) -> Figures:
    loaded = gptcli.load(model)
    begun = time.perf_counter()
    loaded.evaluate(data, **options)
    return {"seconds once loaded": time.perf_counter() - begun}


def classify(model: str, rows: list[Any], quantize: str | None = None, **options: Any) -> Figures:
    loaded = gptcli.load(model, quantize=quantize)
    loaded.classify(rows[:1], **options)
    begun = time.perf_counter()
    loaded.classify(rows, **options)
    return {"rows/s once loaded": len(rows) / (time.perf_counter() - begun)}


def train(data: str, **options: Any) -> Figures:
    return {"tokens/s": gptcli.train(data, **options).tokens_per_second}


def interrupt(data: str, **options: Any) -> Figures:
    """Leave a run that Ctrl-C stopped after its first step."""

    def stop(event: object) -> None:
        if isinstance(event, gptcli.Stepped) and event.step == 1:
            signal.raise_signal(signal.SIGINT)

    with contextlib.suppress(gptcli.Interrupted):
        gptcli.train(data, on_event=stop, **options)
        raise RuntimeError("The run was not interrupted.")
    return {}


def prepare_data(path: str, run: str) -> Figures:
    """All that `train` does to its data, from hashing the file to checksumming the tokens' store."""
    from gptcli.config.schema import DataConfig
    from gptcli.data.corpus import read_corpus
    from gptcli.data.dataset import tokenize
    from gptcli.runtime import default_threads

    tokenizer, begun = gptcli.load(run).tokenizer, time.perf_counter()
    corpus = read_corpus(DataConfig(path=[path]))
    tokenize(corpus, tokenizer, None, default_threads())
    return {"MB/s": (corpus.train_bytes + corpus.val_bytes) / 1e6 / (time.perf_counter() - begun)}
