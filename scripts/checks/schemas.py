"""Every completed sample under each schema of schemas.json fits it, by the jsonschema package.

    python scripts/checks/schemas.py [--model CHAT_MODEL] [--samples N]

The samples are drawn at temperature 1, from the model and from a tiny run. Exits with 1 if one is invalid
or too few are completed.
"""

import argparse
import json
import logging
import sys
import tempfile
from pathlib import Path
from typing import Any

import jsonschema

import gptcli

MOST_TOKENS = 100
MOST_ROUNDS = 60  # of drawing again for the samples that were cut short, as most are under recursion


def fits(text: str, schema: dict[str, Any]) -> bool:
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--samples", type=int, default=1000, help="completed ones, from each model")
    options = parser.parse_args()
    logging.getLogger("gptcli").setLevel(logging.ERROR)  # samples that are cut short are counted here
    print("| model | schemas | completed | valid | cut short |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        tiny = gptcli.load(gptcli.train(out=Path(folder, "run"), steps=100).run)
        passed = check_validity("a tiny run", tiny, False, options.samples)
    passed &= check_validity(
        options.model, gptcli.load(options.model, quantize="int8"), True, options.samples
    )
    sys.exit(not passed)
