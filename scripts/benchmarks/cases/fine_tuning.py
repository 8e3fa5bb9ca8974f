"""Each method of training a pretrained model, beside transformers with PEFT, or TRL."""

from functools import partial

from bench import CHECKERS, Bench
from measuring import Figures, call

from cases.training import train

LORA, STEP = ["--lora", 8], "seconds a step"


def plain_loop(bench: Bench, model: str, **options: object) -> partial[Figures]:
    return partial(call, "peers.huggingface:train", model, bench.data / "tinystories.txt", **options)


def on_text(bench: Bench, model: str, steps: int, *flags: object) -> Figures:
    """Steps of 4 sequences of 256 tokens, as in the peer's loop."""
    stories = bench.text("tinystories.txt", 200_000)
    text, held_out = bench.write(stories[4000:]), bench.write(stories[:4000])
    shape = ["--steps", bench.size(2, steps), "--batch-size", 4, "--context", 256]
    return train(bench, text, "--val", held_out, "--from", model, *shape, *flags)


def trl(method: str, model: str, records: list[dict], steps: int, batch: int, **more: object) -> dict:
    more["per_device_train_batch_size"] = batch
    return {"TRL": partial(call, "peers.trainers:train", method, model, records, steps, **more)}


def on_records(
    bench: Bench, model: str, records: list[dict], steps: int, batch: int, *flags: object
) -> Figures:
    """LoRA. Four more records are the validation data, which the peer does without."""
    files = [bench.write(records[4:]), "--val", bench.write(records[:4])]
    return train(bench, *files, "--from", model, *LORA, "--steps", steps, "--batch-size", batch, *flags)


def lora(bench: Bench) -> None:
    """The tokens/s that a run of 16 steps reports, also with `--quantize int8`."""
    peers = {
        "PEFT with autocast": plain_loop(bench, bench.model, lora=True, autocast=True),
        "PEFT with no fp32 copy": plain_loop(bench, bench.model, lora=True, autocast=False),
    }
    ours = partial(on_text, bench, bench.model, 16, *LORA)
    interfaces = {"command": ours, "command, --quantize int8": partial(ours, "--quantize", "int8")}
    bench.race("--lora 8", ["tokens/s", "peak MB"], peers, 3, **interfaces)


def all_weights(bench: Bench) -> None:
    """Training every weight, which both sides keep in fp32."""
    peers = {"transformers": plain_loop(bench, bench.model, lora=False, autocast=True)}
    bench.race("all weights", ["tokens/s", "peak MB"], peers, command=partial(on_text, bench, bench.model, 6))


def large_lora(bench: Bench) -> None:
    """LoRA on the larger model, and with that model as the teacher."""
    for what, model, teacher in (
        ("of the larger model", bench.large, None),
        ("with a teacher", bench.model, bench.large),
    ):
        peers = {"PEFT": plain_loop(bench, model, lora=True, autocast=False, teacher=teacher)}
        ours = partial(on_text, bench, model, 4, *LORA, *["--teacher", teacher] * bool(teacher))
        bench.race(f"LoRA {what}", ["tokens/s", "peak MB"], peers, command=ours)


def examples(bench: Bench) -> None:
    """A whole command that learns from short examples for one epoch, 16 to a step."""
    for steps in bench.sizes(2, 16):
        records = bench.examples(16 * steps + 4)
        peers = trl("SFT", bench.model, records[4:], steps, 16, train_sampling_strategy="group_by_length")
        ours = partial(on_records, bench, bench.model, records, steps, 16)
        bench.race(f"LoRA on {16 * steps} examples", ["seconds", STEP], peers, command=ours)


def system_prompt(bench: Bench) -> None:
    """Steps of 8 short examples that all begin with the same 300 tokens."""
    records = bench.examples(100, before=bench.prompt(bench.size(30, 300)) + "\n\n")
    ours = partial(on_records, bench, bench.model, records, bench.size(2, 4), 8)
    bench.race("LoRA under one system prompt", [STEP], trl("SFT", bench.model, records, 2, 8), command=ours)


def preferences(bench: Bench) -> None:
    """DPO, with 8 pairs to a step."""
    records = bench.pairs(68)
    ours = partial(on_records, bench, bench.model, records, bench.size(2, 8), 8)
    bench.race("DPO", [STEP, "peak MB"], trl("DPO", bench.model, records, 3, 8), command=ours)


def on_prompts(bench: Bench) -> None:
    """A step on replies of up to 32 tokens: 8 to each of 4 prompts for a reward, or 8 in all for a teacher.

    The rate is low on both sides, so that the replies stay as long.
    """
    records = [
        {"prompt": [{"role": "user", "content": each["prompt"].strip()}]} for each in bench.examples(68)
    ]
    model, tokens = bench.chat_model, bench.size(4, 32)
    run = partial(on_records, bench, model, records, bench.size(2, 5))
    flags, config = ["--set", f"train.max_tokens={tokens}", "--lr", 1e-5], {"max_completion_length": tokens}
    ours = partial(run, 4, *flags, "--reward", f"{CHECKERS}:always_differs")
    peers = trl("GRPO", model, records, 2, 32, num_generations=8, **config)
    bench.race("GRPO", [STEP, "peak MB"], peers, command=ours)
    ours = partial(run, 8, *flags, "--teacher", bench.large)
    peers = trl("Distillation", model, records, 2, 8, teacher=bench.large, **config)
    bench.race("a teacher on prompts", [STEP, "peak MB"], peers, command=ours)


CASES = [lora, all_weights, large_lora, examples, system_prompt, preferences, on_prompts]
