"""Batches, chats and schemas, through each interface, beside llama.cpp's server."""

import json
import os
import pty
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from bench import Bench
from measuring import GPTCLI, Figures, measure, warm
from peers import llama
from python_api import sample_figures
from serve_client import Server, serving

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
TURNS = 20
WHOLE = "with the start, "
SPEEDS = ["tokens/s", WHOLE + "tokens/s"]
FIRST_TOKEN = "seconds to the first token"


def record(**properties: dict[str, Any]) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


FLAG, DIGIT = {"type": "boolean"}, {"type": "integer", "minimum": 0, "maximum": 9}
PARAGRAPH = {"type": "string", "minLength": 300}  # or the forced keys would make up for the rest
SCHEMAS = {
    "long keys and short values": record(
        hull_was_inspected_this_year=FLAG,
        number_of_lifeboats_on_board=DIGIT,
        condition_of_the_main_engine={"enum": ["good", "worn", "broken"]},
        navigation_lights_are_working=FLAG,
    ),
    "free-text fields": record(start=PARAGRAPH, middle=PARAGRAPH, end=PARAGRAPH),
}


def on_servers(
    bench: Bench, model: str, kind: str, work: Callable[[Server], Figures], slots: int = 1
) -> tuple[dict[str, partial[Figures]], partial[Figures]]:
    """The peers and our contender, each of which starts a server, warms it up, and gives it the work."""

    def run(start: Callable[..., AbstractContextManager[Server]], *arguments: object) -> Figures:
        begun = time.perf_counter()
        with start(*arguments) as server:
            starting = time.perf_counter() - begun
            server.timed(COMPLETIONS, [{"prompt": "Warm up", "max_tokens": 8}])
            figures = work(server)
        if start is llama.serving:  # it is also the peer of whole commands
            share = figures["seconds"] / (figures["seconds"] + starting)
            figures |= {WHOLE + name: share * each for name, each in figures.items() if name.endswith("/s")}
        return figures

    peer = partial(run, llama.serving, bench.gguf(model, kind), slots)
    return {llama.SERVER: peer}, partial(run, serving, bench.stored(model, kind))


def throughput(path: str, requests: list[dict[str, Any]], clients: int, server: Server) -> Figures:
    seconds, answers = server.timed(path, requests, clients)
    tokens = sum(answer["usage"]["completion_tokens"] for answer in answers)
    return {"tokens/s": tokens / seconds, "rows/s": len(answers) / seconds, "seconds": seconds}


def generated(*arguments: object) -> Figures:
    done = measure(*GPTCLI, "generate", *arguments, "--seed", 0, "--json")
    tokens = sum(len(sample["token_ids"]) for sample in done.objects)
    return sample_figures(done.objects) | {WHOLE + "tokens/s": tokens / done.seconds}


def batches(bench: Bench) -> None:
    """1, 8 and 32 prompts at once, for 64 tokens each. Over HTTP they are streaming clients."""
    options = {"max_tokens": 64, "ignore_eos": True, "seed": 0}
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    for kind, count in bench.size(
        [("int8", 8)], [("int8", 1), ("int8", 8), ("int8", 32), ("unquantised", 8)]
    ):
        prompts = [f"{number} people stood on the bridge that morning, and" for number in range(count)]
        requests = [{"prompt": prompt} | options | streaming for prompt in prompts]
        work, model = partial(throughput, COMPLETIONS, requests, count), bench.stored(bench.model, kind)
        peers, http = on_servers(bench, bench.model, kind, work, slots=count)
        flags = [
            "-m",
            model,
            "--prompts",
            bench.write("\n".join(prompts)),
            "--max-tokens",
            64,
            "--ignore-eos",
        ]
        others = {
            "command": partial(generated, *flags),
            "Python": partial(warm, "generate", model, prompts, **options),
        }
        bench.race(f"{count} at once, {kind}", SPEEDS, peers, 2, HTTP=http, **others if count > 1 else {})


def chat(bench: Bench) -> None:
    """Turn 20 of a conversation with greedy replies of up to 32 tokens, and all of it."""
    questions = [" ".join(example["prompt"].split()) for example in bench.examples(TURNS)]

    def over_http(server: Server) -> Figures:
        messages, total, tokens = [], 0.0, 0
        for turn, question in enumerate(questions, 1):
            messages.append({"role": "user", "content": question})
            request = {"messages": messages, "temperature": 0, "max_tokens": 32 if turn < TURNS else 1}
            seconds, (answer,) = server.timed(CHAT, [request])
            messages.append({"role": "assistant", "content": answer["choices"][0]["message"]["content"]})
            total, tokens = total + seconds, tokens + answer["usage"]["completion_tokens"]
        return {FIRST_TOKEN: seconds, "tokens/s": tokens / total, "seconds": total}

    def on_a_terminal() -> Figures:
        keyboard, terminal = pty.openpty()
        with os.fdopen(keyboard, "wb", 0) as keys, os.fdopen(terminal) as stdin:
            keys.write("\n".join([*questions, "/exit\n"]).encode())
            flags = ["--chat", "--temperature", 0, "--max-tokens", 32, "--json"]
            done = measure(
                *GPTCLI, "generate", "-m", bench.stored(bench.chat_model, "int8"), *flags, stdin=stdin
            )
        tokens = sum(len(sample["token_ids"]) for sample in done.objects)
        return {FIRST_TOKEN: done.json["prefill_seconds"], WHOLE + "tokens/s": tokens / done.seconds}

    peers, http = on_servers(bench, bench.chat_model, "int8", over_http)
    bench.race(
        f"a chat at turn {TURNS}, int8", [FIRST_TOKEN, *SPEEDS], peers, 2, HTTP=http, command=on_a_terminal
    )


def schemas(bench: Bench) -> None:
    """A reply of up to 128 tokens under a JSON schema, with the time to compile that."""
    model, prompt = bench.stored(bench.chat_model, "int8"), "Describe a small ferry as JSON."
    free = {"chat": True, "max_tokens": 128, "seed": 0}
    for name, schema in SCHEMAS.items():
        form = {"type": "json_schema", "json_schema": {"name": "ferry", "schema": schema}}
        request = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 128, "seed": 0}
        work = partial(throughput, CHAT, [request | {"response_format": form}], 1)
        peers, http = on_servers(bench, bench.chat_model, "int8", work)
        bench.race(f"a schema of {name}", ["tokens/s"], peers, 3, HTTP=http)
        flags = [prompt, "-m", model, "--chat", "--max-tokens", 128]
        ours = {
            "command": partial(generated, *flags, "--json-schema", bench.write(json.dumps(schema), ".json")),
            "Python": partial(warm, "generate", model, prompt, json_schema=schema, **free),
        }
        baseline = {"baseline: no schema": partial(warm, "generate", model, prompt, ignore_eos=True, **free)}
        bench.race(f"a schema of {name}", ["decode tokens/s"], baseline, 3, **ours)


CASES = [batches, chat, schemas]
