"""The total tokens/s of several streaming clients against that of one, in paired turns on one server.

Every request has a prompt of its own, so none gains from another's cache. Reading it is in the time.
"""

import argparse
import asyncio
import itertools
import statistics
import sys
import time

from serve_client import Server, serving

_numbers = itertools.count(1)


async def tokens_per_second(server: Server, clients: int, tokens: int) -> float:
    def request(number: int) -> dict:
        prompt = f"{number} people stood on the bridge that morning, and"
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        return {"prompt": prompt, "seed": number, "max_tokens": tokens, "ignore_eos": True} | streaming

    requests = [request(next(_numbers)) for _ in range(clients)]
    begun = time.perf_counter()
    answers = await asyncio.gather(*(server.ask("/v1/completions", each) for each in requests))
    seconds = time.perf_counter() - begun
    return sum(answer.objects[-1]["usage"]["completion_tokens"] for answer in answers) / seconds


async def compare(server: Server, clients: int, tokens: int, turns: int) -> None:
    await tokens_per_second(server, clients, 8)  # to warm up
    pairs = []
    for turn in range(turns):
        order = (1, clients) if turn % 2 else (clients, 1)
        speeds = {count: await tokens_per_second(server, count, tokens) for count in order}
        pairs.append((speeds[1], speeds[clients]))
        print(f"turn {turn + 1}: {speeds[1]:.0f} alone, {speeds[clients]:.0f} together", file=sys.stderr)
    ratios = [together / alone for alone, together in pairs]
    alone, together = map(statistics.median, zip(*pairs, strict=True))
    print(f"1 client: {alone:.0f} tokens/s. {clients} clients: {together:.0f} tokens/s in all.")
    print(f"Ratio: {statistics.median(ratios):.2f}, from {min(ratios):.2f} to {max(ratios):.2f}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--quantize", default="int8", choices=["none", "int8", "int4"])
    parser.add_argument("--threads", type=int)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--turns", type=int, default=9)
    options = parser.parse_args()
    with serving(options.model, options.quantize, options.threads) as server:
        asyncio.run(compare(server, options.clients, options.tokens, options.turns))


if __name__ == "__main__":
    main()
