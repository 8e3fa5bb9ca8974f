"""Many clients at once, some with bad requests and some that hang up. Exits with 1 unless all is well.

All is well if every answer is right, the server ends healthy and idle with no connection left open,
and its memory is level: between the first quarter of the requests and the end, it grows by little.
A seeded text is right if it is the one that the request gets alone, and JSON if it fits its schema.
"""

import argparse
import asyncio
import json
import random
import sys
from collections import Counter

import jsonschema
from serve_client import Answer, Server, serving

PATH = "/v1/completions"
CHAT = "/v1/chat/completions"
SEEDS = 16
LONGEST = 320  # about the most tokens that a request here and its answer come to
KINDS = {"whole": 20, "streamed": 15, "schema": 15, "playground": 4, "bad": 15, "cut off": 15}  # and shares
CHAT_KINDS = {"tool call": 8, "response": 8}
BAD = [
    (b'{"prompt": "A', 400),
    ({"temperature": -1}, 400),
    ({"presence_penalty": 3}, 400),
    ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"uniqueItems": True}}}}, 400),
    ({"prompt": [10**9]}, 400),
    ({"prompt": [1] * 10_000}, 400),
    ({"user": "a" * 500_000, "n": 1000}, 400),  # large, so that holding on to bodies would show
    ({"model": "another"}, 404),
    (b" " * (2**20 + 1), 413),
]


def good(seed: int) -> dict:
    return {"prompt": f"{seed} boats", "seed": seed, "max_tokens": 4 + seed, "logprobs": 2, "echo": seed < 4}


def fresh_schema(rng: random.Random) -> dict:
    """No two are alike, so that holding on to grammars would show. Every value is short, so that it ends."""
    fields = {
        "name": {"type": "string", "maxLength": 8},
        "crew": {"type": "integer", "minimum": 0, "maximum": rng.randrange(10, 10**4)},
        "afloat": {"type": "boolean"},
        "sails": {"type": "array", "items": {"enum": ["red", "white"]}, "maxItems": 2},
    }
    chosen = {"id": {"const": rng.randrange(10**4)}} | dict(rng.sample(list(fields.items()), 2))
    return {"type": "object", "properties": chosen, "required": list(chosen), "additionalProperties": False}


def check_fit(text: str, schema: dict) -> None:
    try:
        jsonschema.validate(json.loads(text), schema)
    except (ValueError, jsonschema.ValidationError):
        sys.exit(f"{text!r} does not fit {schema}.")


async def answered(server: Server, path: str, request: dict) -> Answer:
    answer = await server.ask(path, request)
    needs_done = request.get("stream") and path in (PATH, CHAT)
    if answer.status != 200 or (needs_done and not answer.body.endswith(b"[DONE]\n\n")):
        sys.exit(f"{request} got {answer.status}: {answer.body[-300:]!r}")
    return answer


async def text_of(server: Server, request: dict) -> str:
    return "".join(each["choices"][0]["text"] for each in (await answered(server, PATH, request)).objects)


async def act_with_schema(server: Server, kind: str, rng: random.Random) -> None:
    schema, stream = fresh_schema(rng), rng.random() < 0.5
    common = {"seed": rng.randrange(10**6), "stream": stream}
    if kind == "schema":
        form = {"type": "json_schema", "json_schema": {"name": "boat", "schema": schema}}
        text = await text_of(server, common | {"prompt": "A boat, as JSON:", "response_format": form})
    elif kind == "tool call":
        tools = [{"type": "function", "function": {"name": "launch", "parameters": schema}}]
        request = common | {"messages": [{"role": "user", "content": "Launch a boat."}], "tools": tools}
        request |= {"tool_choice": "required", "parallel_tool_calls": False}
        choices = [each["choices"][0] for each in (await answered(server, CHAT, request)).objects]
        messages = [choice["delta" if stream else "message"] for choice in choices]
        calls = [call["function"] for message in messages for call in message.get("tool_calls", ())]
        if choices[-1]["finish_reason"] != "tool_calls" or calls[0]["name"] != "launch":
            sys.exit(f"{request} got no call: {choices[-1]}")
        text = "".join(call["arguments"] for call in calls)
    else:
        form = {"type": "json_schema", "name": "boat", "schema": schema}
        request = common | {"input": "Describe a boat.", "text": {"format": form}}
        last = (await answered(server, "/v1/responses", request)).objects[-1]
        text = (last["response"] if stream else last)["output"][-1]["content"][0]["text"]
    check_fit(text, schema)


async def act(server: Server, kind: str, rng: random.Random, alone: list[str]) -> None:
    seed = rng.randrange(SEEDS)
    if kind in ("whole", "streamed"):
        if await text_of(server, good(seed) | {"stream": kind == "streamed"}) != alone[seed]:
            sys.exit(f"{good(seed)} got another text in the crowd than alone.")
    elif kind == "schema" or kind in CHAT_KINDS:
        await act_with_schema(server, kind, rng)
    elif kind == "playground":
        if (await server.ask("/playground/next", {"prompt": good(seed)["prompt"]})).status != 200:
            sys.exit("The playground got no candidates.")
    elif kind == "bad":
        body, status = rng.choice(BAD)
        answer = await server.ask(PATH, body)
        if answer.status != status or "error" not in answer.objects[0]:
            sys.exit(f"{body!r:.80} got {answer.status}, not {status}.")
    else:
        # So long that a few of them would keep the server busy, if it went on with them.
        request = {
            "max_tokens": 4096,
            "ignore_eos": True,
            "stream": rng.random() < 0.5,
            "user": "a" * 500_000,
        }
        if rng.random() < 0.3:
            endless = {"type": "array", "items": fresh_schema(rng), "minItems": 200}
            form = {"type": "json_schema", "json_schema": {"schema": endless}}
            request |= {"response_format": form, "ignore_eos": False}
        reader, writer = await server.send(PATH, json.dumps(request).encode())
        if request["stream"] and rng.random() < 0.5:
            await reader.readuntil(b"data: ")
        else:
            await asyncio.sleep(rng.choice([0, 0.05, 0.3]))
        writer.transport.abort()


async def settle(server: Server) -> int:
    """The memory in use once the server is idle."""
    for _ in range(600):
        await asyncio.sleep(0.1)
        (health,) = (await server.ask("/health")).objects
        connections = len(server.process.net_connections())  # the listener, and perhaps the one just used
        if (health["status"], health["busy"], health["queued"]) == ("ok", 0, 0) and connections <= 2:
            return server.process.memory_info().rss
    sys.exit(f"With no client left, the server says {health} and has {connections} sockets.")


async def fill_slots(server: Server) -> None:
    """A slot's memory is taken only as it fills, which would look like a leak."""
    (health,) = (await server.ask("/health")).objects
    (settings,) = (await server.ask("/playground/settings")).objects
    prompt = [1] * min(LONGEST, settings["context"] - 1)
    await answered(server, PATH, {"prompt": prompt, "n": health["slots"], "max_tokens": 1})


async def check(server: Server, requests: int, clients: int, allowed_growth: float) -> None:
    alone = [await text_of(server, good(seed)) for seed in range(SEEDS)]
    await fill_slots(server)
    hello = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
    can_chat = b"no_chat_template" not in (await server.ask(CHAT, hello)).body
    if not can_chat:
        print("This model has no chat template, so it is sent no tools and no responses.")
    shares = KINDS | (CHAT_KINDS if can_chat else {})
    kinds = random.Random(0).choices(list(shares), list(shares.values()), k=requests)

    async def client(numbers) -> None:
        for number in numbers:
            await asyncio.wait_for(act(server, kinds[number], random.Random(number), alone), 120)

    memory = []
    for quarter in range(4):
        numbers = iter(range(quarter, requests, 4))
        await asyncio.gather(*(client(numbers) for _ in range(clients)))
        memory.append(await settle(server) / 1e6)
    print(f"{requests:,} requests from {clients} clients: {dict(Counter(kinds))}")
    print("MB in use after each quarter:", ", ".join(f"{each:.0f}" for each in memory))
    if (growth := memory[-1] - memory[0]) > allowed_growth:
        sys.exit(f"Memory grew by {growth:.0f} MB, more than {allowed_growth:g}.")
    print("Every answer was right, and the server is healthy and idle.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantize", default="int8", choices=["none", "int8", "int4"])
    parser.add_argument("--threads", type=int)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--allowed-growth", type=float, default=40, metavar="MB")
    options = parser.parse_args()
    with serving(options.model, options.quantize, options.threads) as server:
        asyncio.run(check(server, options.requests, options.clients, options.allowed_growth))


if __name__ == "__main__":
    main()
