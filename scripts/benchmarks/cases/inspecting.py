"""`gptcli inspect`, and the commands that only look."""

import sys
from functools import cache, partial

from bench import Bench
from measuring import call, measure, whole

from cases.generation import PROMPT


def views(bench: Bench) -> None:
    """Each view of a model or of data, beside the shortest script over transformers that prints as much."""
    inputs = [(view, "a sentence", PROMPT) for view in ("sampling", "attention", "tokens")]
    if not bench.quick:
        inputs += [
            (view, f"{length} tokens", bench.prompt(length))
            for view, length in (("attention", 200), ("tokens", 1000))
        ]
    for view, what, given in (
        *inputs,
        ("model", "its parts", ""),
        ("data", "175 chats", bench.data / "chats.jsonl"),
    ):
        model = bench.chat_model if view == "data" else bench.model
        peers = {"transformers": partial(call, "peers.huggingface:look_inside", model, view, given)}
        ours = partial(whole, "inspect", view, "-m", model, "--", *[given] * bool(given))
        bench.race(f"inspect {view}, {what}", ["seconds"], peers, command=ours)


def reports(bench: Bench) -> None:
    """Commands that have no peer, beside the import of torch that a program of this kind begins with."""
    run = bench.plain_run()
    peers = {"baseline: import torch": cache(lambda: measure(sys.executable, "-c", "import torch").figures)}
    for what, arguments in {
        "--help": ["--help"],
        "runs": ["runs", run],
        "inspect run": ["inspect", "run", run],
        "inspect run, as a page": ["inspect", "run", run, "--out", bench.new(".html")],
        "eval of a plain run": ["eval", "-m", run],
    }.items():
        bench.race(what, ["seconds"], peers, command=partial(whole, *arguments))


def long_chats(bench: Bench) -> None:
    """Reading 2 conversations of 1,000 exchanges, beside as many exchanges in conversations of 10."""

    def read(exchanges: int) -> dict[str, float]:
        messages = [
            {"role": role, "content": content}
            for n in range(bench.size(200, 2000))
            for role, content in (("user", f"What follows {n}?"), ("assistant", f"After {n} comes {n + 1}."))
        ]
        chats = (
            {"messages": messages[at : at + 2 * exchanges]} for at in range(0, len(messages), 2 * exchanges)
        )
        return whole("inspect", "data", bench.write(chats), "-m", bench.chat_model)

    peers = {"baseline: short conversations": partial(read, 10)}
    bench.race(
        "inspect data, long conversations", ["seconds"], peers, command=partial(read, bench.size(100, 1000))
    )


CASES = [views, reports, long_chats]
