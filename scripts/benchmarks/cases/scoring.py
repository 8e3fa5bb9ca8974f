"""`gptcli eval` and `Model.evaluate`, on text and on each task."""

from functools import partial

from bench import CHECKERS, Bench
from measuring import call, warm, whole

FIGURES = ["seconds", "seconds once loaded"]
CONTEXT = 2048  # gptcli's default for a model that has as much
ANSWER_TOKENS = 16

# Each task, as lm-evaluation-harness defines it.
LAST_WORD = {
    "output_type": "loglikelihood",
    "doc_to_text": "{{ text.rpartition(' ')[0] }}",
    "doc_to_target": "{{ ' ' + text.rpartition(' ')[2] }}",
}
CHOICE = {
    "output_type": "multiple_choice",
    "doc_to_text": "query",
    "doc_to_choice": "choices",
    "doc_to_target": "gold",
}
PREFERENCE = CHOICE | {
    "doc_to_text": "prompt",
    "doc_to_choice": "{{ [chosen, rejected] }}",
    "doc_to_target": 0,
}
ANSWER = {
    "output_type": "generate_until",
    "doc_to_text": "prompt",
    "doc_to_target": "completion",
    "generation_kwargs": {"until": [], "max_gen_toks": ANSWER_TOKENS},
}


def both_interfaces(model: str, path: object, **options: object) -> dict[str, partial]:
    flags = [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value)]
    command = partial(whole, "eval", path, "-m", model, *flags)
    return {"command": command, "Python": partial(warm, "evaluate", model, path, **options)}


def text(bench: Bench) -> None:
    """A text's loss, beside a transformers loop over the same windows."""
    for characters in bench.sizes(2000, 16_000):
        path = bench.write(bench.text("shakespeare.txt", characters))
        peers = {"transformers": partial(call, "peers.huggingface:score", bench.model, path, CONTEXT)}
        ours = both_interfaces(bench.model, path)
        bench.race(f"{characters // 1000} kB of text", [*FIGURES, "peak MB"], peers, **ours)


def tasks(bench: Bench) -> None:
    """Each `--task`, and a checker, beside lm-evaluation-harness."""
    written = {"max_tokens": ANSWER_TOKENS}
    for task, records, sizes, fields, options in (
        ("last-word", partial(bench.records, "lambada_test.jsonl"), bench.sizes(8, 96), LAST_WORD, {}),
        ("choice", partial(bench.records, "hellaswag_val_1000.jsonl"), bench.sizes(8, 64), CHOICE, {}),
        ("preference", bench.pairs, [bench.size(8, 64)], PREFERENCE, {}),
        ("answer", bench.examples, [bench.size(8, 64)], ANSWER, written),
    ):
        for count in sizes:
            path = bench.write(records(count))
            peers = {
                "lm-evaluation-harness": partial(
                    call, "peers.huggingface:run_task", bench.model, path, fields
                )
            }
            ours = both_interfaces(bench.model, path, task=task, **options)
            if task == "answer":
                flags = ["--reward", f"{CHECKERS}:always_differs", "--max-tokens", ANSWER_TOKENS]
                ours["command, --reward"] = partial(whole, "eval", path, "-m", bench.model, *flags)
            bench.race(f"--task {task}, {count} examples", FIGURES, peers, **ours)


CASES = [text, tasks]
