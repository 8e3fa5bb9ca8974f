"""One stream of text: `gptcli generate` and `Model.generate`."""

from functools import cache, partial

from bench import KINDS, Bench
from measuring import GPTCLI, Figures, call, measure, warm
from peers import llama
from python_api import sample_figures

PROMPT = "The old ferry crosses the river twice a day, and in the winter the people of"
PROMPT_TOKENS = 16
DECODE, PREFILL = "decode tokens/s", "prefill tokens/s"


def command(model: object, prompt: str, tokens: int, *flags: object) -> Figures:
    fixed = ["--max-tokens", tokens, "--ignore-eos", "--seed", 0, "--json"]
    done = measure(*GPTCLI, "generate", "-m", model, *fixed, *flags, "--", prompt)
    return done.figures | sample_figures(done.objects)


def both_interfaces(model: object, prompt: str, tokens: int) -> dict[str, partial[Figures]]:
    in_python = partial(warm, "generate", model, prompt, max_tokens=tokens, ignore_eos=True, seed=0)
    return {"command": partial(command, model, prompt, tokens), "Python": in_python}


def decode(bench: Bench) -> None:
    """One reply of 128 tokens from each kind of weights, and that whole process."""
    for kind in KINDS:
        ours = both_interfaces(bench.stored(bench.model, kind), PROMPT, 128)
        peers = llama.benches(bench.ik, bench.gguf(bench.model, kind), 0, 128)
        bench.race(f"128 tokens, {kind}", [DECODE, "seconds"], peers, 7, **ours)


def prefill(bench: Bench) -> None:
    """Reading a prompt of 512 tokens."""
    prompt = bench.prompt(512)
    for kind in KINDS:
        ours = both_interfaces(bench.stored(bench.model, kind), prompt, 1)
        peers = llama.benches(bench.ik, bench.gguf(bench.model, kind), 512, 0)
        bench.race(f"a prompt of 512, {kind}", [PREFILL], peers, 7, **ours)


def long_context(bench: Bench) -> None:
    """Decoding after 4,000 tokens."""
    length = bench.size(200, 4000)
    ours = partial(command, bench.stored(bench.model, "int8"), bench.prompt(length), 96)
    peers = llama.benches(bench.ik, bench.gguf(bench.model, "int8"), length, 96)
    bench.race(f"96 tokens after {length:,}, int8", [DECODE, "seconds"], peers, command=ours)


def first_token(bench: Bench) -> None:
    """A whole command that writes one token, from each way to name a model."""
    for what, kind, model, *flags in (
        ("unquantised", "unquantised", bench.model),
        ("stored int8", "int8", bench.stored(bench.model, "int8")),
        ("--quantize int8", "int8", bench.model, "--quantize", "int8"),
        ("a Q8_0 GGUF", "int8", bench.gguf(bench.model, "int8")),
    ):
        ours = partial(command, model, PROMPT, 1, *flags)
        ours()  # fills the caches
        peers = llama.benches(bench.ik, bench.gguf(bench.model, kind), PROMPT_TOKENS, 0)
        bench.race(f"the first token, {what}", ["seconds", "peak MB"], peers, 5, command=ours)


def large_model(bench: Bench) -> None:
    """The larger model with no flags: its first token, memory, decoding and prefill."""
    gguf = bench.gguf(bench.large, "unquantised")
    command(bench.large, PROMPT, 1)
    for what, figures, prompt, tokens, theirs in (
        ("the first token", ["seconds", "peak MB"], PROMPT, 1, (PROMPT_TOKENS, 0)),
        ("64 tokens", [DECODE], PROMPT, 64, (0, 64)),
        ("a prompt of 512", [PREFILL], bench.prompt(512), 1, (512, 0)),
    ):
        ours, peers = partial(command, bench.large, prompt, tokens), llama.benches(bench.ik, gguf, *theirs)
        bench.race(f"the larger model, {what}", figures, peers, 3, command=ours)


def tiny_model(bench: Bench) -> None:
    """Decoding the model of a plain `gptcli train`."""
    run = bench.plain_run()
    peers = {"baseline: its forward pass": partial(warm, "forward_passes", run)}
    bench.race("256 tokens of a plain run", [DECODE], peers, 5, **both_interfaces(run, "The", 256))


def drafts(bench: Bench) -> None:
    """Guessing ahead. Open-ended text is sampled, since any drafter is good at a greedy loop."""
    passage, small = bench.prompt(120), bench.stored(bench.model, "int8")
    copying = [f"{passage}\n\n{passage[:100]}", 80, "--temperature", 0]
    for what, model, given, draft in (
        ("lookup, on text that repeats its prompt", small, copying, "lookup"),
        ("lookup, on open-ended text", small, [PROMPT, 80], "lookup"),
        ("a small model for the larger", bench.large, [PROMPT, 48], small),
    ):
        plain = partial(command, model, *given)
        ours = partial(plain, "--draft", draft)
        bench.race(f"--draft: {what}", [DECODE], {"baseline: no draft": plain}, 2, command=ours)


def beams(bench: Bench) -> None:
    """Beam search, and `--joint` with as many beginnings."""
    peers = {
        "transformers": partial(call, "peers.huggingface:generate", bench.model, PROMPT, 32, num_beams=4)
    }
    ours = partial(warm, "generate", bench.model, PROMPT, max_tokens=32, ignore_eos=True)
    interfaces = {
        "command": partial(command, bench.model, PROMPT, 32, "--beams", 4),
        "Python": partial(ours, beams=4),
        "Python, --joint 2": partial(ours, joint=2, joint_width=4),
    }
    bench.race("32 tokens with 4 beams", ["tokens/s", "seconds"], peers, **interfaces)


def searches(bench: Bench) -> None:
    """How much likelier than greedy text that of `--joint` and `--beams` is, and what that costs."""
    openings = [each["text"][:100] for each in bench.records("lambada_test.jsonl", bench.size(2, 20))]
    model = bench.stored(bench.model, "int8")
    greedy = partial(warm, "generate", model, openings, temperature=0, max_tokens=30, ignore_eos=True)
    peers = {"baseline: greedy": cache(greedy)}
    for option, value in (("joint", 2), ("joint", 3), ("beams", 4), ("beams", 16)):
        ours = partial(greedy, **{option: value})
        bench.race(f"--{option} {value}", ["nats a token", "tokens/s"], peers, Python=ours)


CASES = [decode, prefill, long_context, first_token, large_model, tiny_model, drafts, beams]
ON_REQUEST = [searches]
