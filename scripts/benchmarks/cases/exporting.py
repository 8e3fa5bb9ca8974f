"""Each export, and what quantising costs."""

from functools import cache, partial
from pathlib import Path

from bench import KINDS, Bench
from measuring import GPTCLI, Figures, call, measure, whole
from peers import llama

FIGURES = ["seconds", "peak MB"]


def export(bench: Bench, model: object, form: str, *flags: object) -> Figures:
    out = bench.new(".gguf" * (form == "gguf"))
    return whole("export", "-m", model, "--format", form, *flags, "--out", out, cold=True)


def formats(bench: Bench) -> None:
    """A plain run, a published model and a LoRA run, written in each format."""
    model, converter = bench.model, "llama.cpp's converter"
    for what, source in (("a plain run", bench.plain_run()), ("the model", model)):
        folder = bench.made(f"{source}-hf", "export", "-m", source, "--format", "hf")
        peers = {"transformers": partial(call, "peers.huggingface:save", folder, bench.new())}
        bench.race(f"{what} as hf", FIGURES, peers, command=partial(export, bench, source, "hf"))
    in_f16 = cache(partial(llama.convert, folder, bench.new(".gguf"), "f16"))
    for form in ("gguf", "ollama"):
        bench.race(
            f"the model as {form}", FIGURES, {converter: in_f16}, command=partial(export, bench, model, form)
        )
    peers = {converter: partial(llama.convert, folder, bench.new(".gguf"), "q8_0")}
    bench.race(
        "the model as Q8_0",
        FIGURES,
        peers,
        command=partial(export, bench, model, "gguf", "--quantize", "int8"),
    )

    run = bench.made(
        f"{model}-lora", "train", bench.write(bench.examples(40)), "--from", model, "--lora", 8, "--steps", 2
    )
    adapter = bench.made(f"{model}-peft", "export", "-m", run, "--format", "peft")
    for form in ("peft", "hf"):
        peers = {
            "PEFT": partial(call, "peers.huggingface:save", model, bench.new(), adapter, merge=form == "hf")
        }
        bench.race(f"a LoRA run as {form}", FIGURES, peers, command=partial(export, bench, run, form))


def quantising(bench: Bench) -> None:
    """The first `--quantize`. The peer only rounds an F16 GGUF, while int4 also calibrates."""
    source = bench.gguf(bench.model, "unquantised")

    def peer(kind: str) -> Figures:
        return measure("llama-quantize", source, bench.new(".gguf"), kind).figures

    for kind, theirs in (("int8", "Q8_0"), ("int4", "Q4_K_M")):
        ours = partial(
            whole, "generate", "The", "-m", bench.model, "--max-tokens", 1, "--quantize", kind, cold=True
        )
        bench.race(
            f"the first --quantize {kind}",
            FIGURES,
            {f"llama-quantize {theirs}": partial(peer, theirs)},
            command=ours,
        )


def compare_losses(bench: Bench, name: str, text: str, kinds: dict[str, list[str]]) -> None:
    """Each kind of ours beside those of llama.cpp's quantiser, which has no importance matrix."""
    path = bench.write(text)

    def loss(model: object) -> float:
        flags = ["--context", llama.WINDOW, "--stride", llama.WINDOW, "--json"]
        return measure(*GPTCLI, "eval", path, "-m", model, *flags).json["loss"]

    def ours(kind: str) -> Figures:
        folder = Path(bench.stored(bench.model, kind))
        return {
            "nats lost": loss(folder) - exact,
            "MB": sum(file.stat().st_size for file in folder.iterdir()) / 1e6,
        }

    def peer(kind: str) -> Figures:
        gguf = bench.gguf(bench.model, kind)
        return {
            "nats lost": call("peers.llama:loss", gguf, path, bench.model)["loss"] - exact,
            "MB": gguf.stat().st_size / 1e6,
        }

    exact = loss(bench.model)
    for kind, theirs in kinds.items():
        peers = {f"llama.cpp's {each}": partial(peer, each) for each in theirs}
        bench.race(f"{kind} on {name}", ["nats lost", "MB"], peers, command=partial(ours, kind))


def int4_loss(bench: Bench) -> None:
    """The loss that int4 adds, and its size, on text that its mix of bits was not tuned on."""
    passages = bench.records("lambada_test.jsonl")[-bench.size(4, 60) :]
    compare_losses(
        bench, "LAMBADA's passages", "\n".join(each["text"] for each in passages), {"int4": ["Q4_K_M"]}
    )


def rounding_loss(bench: Bench) -> None:
    """The same for each format, on the first 100 lines of WikiText-2."""
    lines = bench.text("wikitext2_test.txt").splitlines(keepends=True)[: bench.size(5, 100)]
    compare_losses(
        bench, "WikiText-2", "".join(lines), {"int8": [KINDS["int8"]], "int4": ["Q4_K_M", KINDS["int4"]]}
    )


CASES, ON_REQUEST = [formats, quantising, int4_loss], [rounding_loss]
