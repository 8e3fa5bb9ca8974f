"""Training from scratch, resuming, and preparing data."""

import itertools
import random
from collections.abc import Iterator
from functools import partial

from bench import Bench
from measuring import GPTCLI, Figures, call, measure, warm, whole

NANOGPT_SETTINGS = (
    "tokenizer.kind=char model.family=gpt2 model.bias=false model.layers=4 model.heads=4 model.width=128 "
    "model.mlp_width=512 model.context=64 model.dropout=0 train.batch_size=12 train.optimizer=adamw "
    "train.lr=1e-3 train.average=0 train.token_noise=0"
)


def train(bench: Bench, *arguments: object) -> Figures:
    """A whole `gptcli train`, with the figures that its summary gives."""
    done = measure(*GPTCLI, "train", *arguments, "--out", bench.new(), "--json")
    summary = done.json
    return done.figures | {
        "tokens/s": summary["tokens_per_second"],
        "bits/byte": summary["val_bits_per_byte"],
        "seconds a step": summary.get("seconds_per_step")
        or summary["tokens"] / summary["tokens_per_second"] / summary["steps"],
    }


def shakespeare(bench: Bench) -> None:
    """Tiny Shakespeare in a tenth of the time of nanoGPT's CPU recipe: the median of three seeds."""
    text, weights, seeds = bench.data / "shakespeare.txt", bench.new(".pt"), itertools.count()
    trained = call("peers.nanogpt:train", text, weights, *bench.size([5], []))
    baseline = call("peers.nanogpt:score", text, weights) | trained
    budget = bench.size("5", f"{baseline['seconds'] / 10:.1f}")
    bench.race(
        "Tiny Shakespeare in a tenth of the time",
        ["bits/byte", "seconds", "peak MB"],
        {"nanoGPT's recipe": lambda: baseline},
        3,
        command=lambda: train(bench, text, "--time", budget, "--seed", next(seeds)),
    )


def same_shape(bench: Bench) -> None:
    """Steps with the shape, the batch and the optimizer of nanoGPT's CPU recipe."""
    text, steps = bench.data / "shakespeare.txt", bench.size(5, 150)
    flags = [word for setting in NANOGPT_SETTINGS.split() for word in ("--set", setting)]
    peers = {"nanoGPT's recipe": partial(call, "peers.nanogpt:train", text, bench.new(".pt"), steps)}
    ours = partial(train, bench, text, "--steps", steps, *flags)
    bench.race(f"{steps} steps of nanoGPT's shape", ["tokens/s", "seconds"], peers, command=ours)


def variants(bench: Bench) -> None:
    """Each other way to train a small model, beside the same run in plain PyTorch."""
    text, steps = bench.write(bench.text("tinystories.txt", 200_000)), bench.size(2, 30)
    for what, flags in {
        "the default": [],
        "--family modern": ["--family", "modern"],
        "future-token heads": ["--set", "model.future_tokens=2"],
        "--teacher": ["--teacher", bench.plain_run()],
    }.items():
        ours = {"command": partial(train, bench, text, "--steps", steps, *flags)}
        peers = {"baseline: --engine torch": partial(ours["command"], "--engine", "torch")}
        if not flags:
            ours["Python"] = partial(warm, "train", text, steps=steps, out=bench.new())
        bench.race(f"{steps} steps from scratch, {what}", ["tokens/s"], peers, **ours)


def resume(bench: Bench) -> None:
    """Finishing a run of three steps that was stopped after one, beside the unbroken run."""
    lora = {"start_from": bench.model, "lora": 8}, ["--from", bench.model, "--lora", 8]
    for what, data, (options, flags) in (
        ("from scratch", bench.data / "names.txt", ({}, [])),
        ("LoRA", bench.write(bench.examples(100)), lora),
    ):
        warm("interrupt", data, steps=3, out=(run := bench.new()), **options)
        peers = {"baseline: the unbroken run": partial(train, bench, data, "--steps", 3, *flags)}
        bench.race(f"--resume, {what}", ["seconds"], peers, command=partial(whole, "train", "--resume", run))


def passages(text: str, megabytes: int) -> Iterator[dict[str, str]]:
    """Of 200 to 4,000 characters. The number keeps any two from being copies."""
    rng = random.Random(megabytes)
    for number in range(megabytes * 10**6 // 2100):
        start = rng.randrange(len(text))
        yield {"text": f"{number} {text[start : start + rng.randint(200, 4000)]}"}


def data(bench: Bench) -> None:
    """Reading, shuffling, tokenizing and storing a corpus, beside tiktoken's encoding alone."""
    text, run = bench.text("tinystories.txt").replace("<|endoftext|>", ""), bench.plain_run()
    for megabytes in bench.sizes(2, 100):
        corpus = bench.write(passages(text, megabytes))
        peers = {"tiktoken": partial(call, "peers.encoding:encode", corpus, run)}
        bench.race(
            f"{megabytes} MB of JSONL", ["MB/s"], peers, Python=partial(warm, "prepare_data", corpus, run)
        )


CASES = [shakespeare, same_shape, variants, resume, data]
