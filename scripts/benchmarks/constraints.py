"""Constrained decoding: whether every sample fits its schema, and its speed beside free text's.

    python scripts/benchmarks/constraints.py [--part valid] [--part speed] [--run RUN]

`valid` draws samples at temperature 1 under each schema of schemas.json, from the model and from a tiny
run, and checks the completed ones with the jsonschema package. `speed` lets a constrained sample and a free
one of as many tokens take turns. Exits with 1 if a sample is invalid or too few are completed.
"""

import argparse
import json
import logging
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import jsonschema

import gptcli

Schema = dict[str, Any]

PARTS = ["valid", "speed"]
MOST_TOKENS = 100
MOST_ROUNDS = 60  # of drawing again for the samples that were cut short, as most are under recursion


def record(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties)}


def story(**lengths: int) -> Schema:
    text = {"type": "string"} | lengths
    return record(start=text, middle=text, end=text)


FLAG = {"type": "boolean"}
STORY = "Write a story about a ship as JSON, with a long paragraph each for its start, middle and end."
# The prompt, the schema and the sampler's settings. The stories have a least length,
# or the forced keys would make up for the cost of the rest.
SPEEDS = {
    "free-text fields": (STORY, story(minLength=300), {}),
    "the same, with top-p": (STORY, story(minLength=300), {"temperature": 0.8, "top_p": 0.9}),
    "long keys, short values": (
        "Fill in the inspection form for a small ferry, as JSON.",
        record(
            hull_was_inspected_this_year=FLAG,
            number_of_lifeboats_on_board={"type": "integer", "minimum": 0, "maximum": 9},
            condition_of_the_main_engine={"enum": ["good", "worn", "broken"]},
            navigation_lights_are_working=FLAG,
            crew_members_with_first_aid_training={"type": "integer", "minimum": 0, "maximum": 9},
            approved_for_carrying_passengers=FLAG,
        ),
        {},
    ),
}


def fits(text: str, schema: Schema) -> bool:
    try:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
    except (ValueError, jsonschema.ValidationError):
        print(f"Invalid: {text!r}", file=sys.stderr)
        return False
    return True


def check_validity(label: str, model: gptcli.Model, chat: bool, samples: int) -> bool:
    schemas = json.loads(Path(__file__).with_name("schemas.json").read_bytes())
    each = -(-samples // len(schemas))
    completed = valid = drawn = 0
    for name, schema in schemas.items():
        texts: list[str] = []
        for _ in range(MOST_ROUNDS):
            if len(texts) < each:
                found = model.generate(
                    f"Give an example of JSON: {name}.",
                    chat=chat,
                    json_schema=schema,
                    num_samples=each - len(texts),
                    max_tokens=MOST_TOKENS,
                    seed=drawn,
                )
                drawn += len(found)
                texts += [sample.text for sample in found if sample.finish_reason == "eos"]
        completed += len(texts)
        valid += sum(fits(text, schema) for text in texts)
    print(f"| {label} | {len(schemas)} | {completed:,} | {valid:,} | {drawn - completed:,} |", flush=True)
    return valid == completed >= samples


def compare_speeds(model: gptcli.Model, tokens: int, rounds: int) -> None:
    print("| schema | tokens/s | unconstrained | ratio | tokens a pass |\n" + "|---" * 5 + "|")
    for label, (prompt, schema, sampler) in SPEEDS.items():
        generate = partial(model.generate, prompt, chat=True, **sampler)
        generate(json_schema=schema, max_tokens=tokens, seed=0)  # compiles it
        turns = []
        for seed in range(1, rounds + 1):
            (kept,) = generate(json_schema=schema, max_tokens=tokens, seed=seed)
            count = len(kept.token_ids)
            (free,) = generate(ignore_eos=True, max_tokens=count, seed=seed)
            # The first forced tokens are fed with the prompt, so what they add to the prefill counts.
            seconds = kept.decode_seconds + max(kept.prefill_seconds - free.prefill_seconds, 0)
            turns.append(((count - 1) / seconds, (count - 1) / free.decode_seconds, kept.tokens_per_pass))
        ratios = [constrained / plain for constrained, plain, _ in turns]
        constrained, plain, per_pass = map(statistics.median, zip(*turns, strict=True))
        ratio = statistics.median(ratios)
        print(
            f"| {label} | {constrained:.0f} | {plain:.0f} "
            f"| {ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f}) | {per_pass:.2f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--part", action="append", choices=PARTS, help="repeatable; default: all")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a chat model")
    parser.add_argument("--run", help="a tiny run; default: train one for 100 steps")
    parser.add_argument("--samples", type=int, default=1000, help="completed ones, from each model")
    parser.add_argument("--tokens", type=int, default=200, help="the most in a timed sample")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    parts = args.part or PARTS
    logging.getLogger("gptcli").setLevel(logging.ERROR)  # samples that are cut short are counted here

    model = gptcli.load(args.model, quantize="int8", threads=args.threads)
    if "speed" in parts:
        compare_speeds(model, args.tokens, args.rounds)
    if "valid" in parts:
        with tempfile.TemporaryDirectory() as folder:
            run = args.run or gptcli.train(out=Path(folder, "run"), steps=100, threads=args.threads).run
            print("\n| model | schemas | completed | valid | cut short |\n" + "|---" * 5 + "|")
            passed = [
                check_validity("a tiny run", gptcli.load(run, threads=args.threads), False, args.samples),
                check_validity(args.model, model, True, args.samples),
            ]
        sys.exit(not all(passed))


if __name__ == "__main__":
    main()
