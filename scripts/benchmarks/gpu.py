"""Training, fine-tuning and decoding on a GPU beside transformers, and the score of a short run.

The models have the shapes of GPT-2 124M and of SmolLM2-135M, and random weights, so no network is needed.
Without transformers or TRL, ours is measured alone. `--device cpu --tiny` only shows that this script works.
"""

import argparse
import ast
import contextlib
import gc
import itertools
import json
import random
import statistics
import string
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from measuring import GPTCLI, measure

import gptcli
from gptcli import runtime
from gptcli.checkpoint.contents import Checkpoint
from gptcli.checkpoint.format import save_checkpoint
from gptcli.export.huggingface import export_huggingface
from gptcli.model.architecture import FAMILIES, Architecture
from gptcli.model.transformer import Transformer
from gptcli.tokenizer.bpe import BpeTokenizer

MEASURES = ("decoding", "fine-tuning", "training")
SHAPES = {
    "GPT-2": ("gpt2", (50_257, 12, 768, 3072, 12, 12, 64)),
    "SmolLM2": ("llama", (49_152, 30, 576, 1536, 9, 3, 64)),
}
BATCH, LR, RANK = 16, 1e-4, 8
UNTIMED_STEPS, TIMED_STEPS = 10, 50
PROMPT = "Once upon a time"
# The device narrows a draw in one way with a filter, and in another without. transformers' own top_k is 50.
SAMPLINGS = {"with no filter": {"top_k": 0}, "with top-p": {"temperature": 0.8, "top_p": 0.9, "top_k": 0}}


def architecture(name: str, tiny: bool) -> Architecture:
    family, sizes = SHAPES[name]
    keys = ("vocab_size", "layers", "width", "mlp_width", "heads", "kv_heads", "head_dim")
    shape = dict(zip(keys, (401, 1, 16, 64, 2, 2, 8) if tiny else sizes, strict=True))
    return Architecture(**FAMILIES[family] | shape | {"tied_head": True}, context=256 if tiny else 1024)


def save_models(arch: Architecture, scratch: Path) -> BpeTokenizer:
    module = Transformer(arch)
    for name, weight in module.named_parameters():
        if weight.ndim == 2:  # not `initialize`: a GPU multiplies its zeros faster than real numbers
            weight.data.normal_(std=0.02)
        elif name.endswith("bias"):
            weight.data.zero_()
        elif name == "norm.weight":  # peaked logits, like a trained model's: flat ones cannot be narrowed
            weight.data.fill_(6)
    pairs = itertools.islice(map(bytes, itertools.product(range(256), repeat=2)), arch.vocab_size - 257)
    tokenizer = BpeTokenizer.from_merged("bpe", pairs)
    checkpoint = Checkpoint("random", arch, module.state_dict(), tokenizer)
    save_checkpoint(scratch / "model", checkpoint)
    export_huggingface(checkpoint, scratch / "peer")
    return tokenizer


def peer(scratch: Path, dtype: torch.dtype = torch.float32) -> Any:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(scratch / "peer", dtype=dtype)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model


def our_training_seconds(arch: Architecture, device: torch.device, scratch: Path) -> float:
    """The product's own loop, with its data and its log. A step is reported once the device has done it."""
    text = scratch / "letters.txt"
    text.write_text("".join(random.choices(string.ascii_letters + " " * 10, k=200 * arch.context)))
    reported = {}

    def note(event: object) -> None:
        if isinstance(event, gptcli.Stepped):
            reported[event.step] = time.perf_counter()

    steps = UNTIMED_STEPS + TIMED_STEPS
    train = {"steps": steps, "eval_every": steps, "batch_size": BATCH, "optimizer": "adamw", "lr": LR}
    train |= {
        "from": scratch / "model",
        "average": 0,
        "device": str(device),
        "compile": device.type == "cuda",
    }
    train |= {"token_splitting": 0, "token_noise": 0}
    config = {"train": train, "model": {"context": arch.context, "dropout": 0}}
    gptcli.train(text, config=config, out=scratch / "speed", on_event=note)
    return reported[steps] - reported[UNTIMED_STEPS]


def peer_training_seconds(arch: Architecture, device: torch.device, scratch: Path) -> float:
    model = peer(scratch).to(device).train()
    on_gpu = device.type == "cuda"
    compiled = torch.compile(model) if on_gpu else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR, fused=True)

    def run(steps: int) -> float:
        begun = time.perf_counter()
        for _ in range(steps):
            ids = torch.randint(arch.vocab_size, (BATCH, arch.context), device=device)
            with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
                loss = compiled(input_ids=ids, labels=ids, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        loss.item()  # waits for the device
        return time.perf_counter() - begun

    run(UNTIMED_STEPS)
    return run(TIMED_STEPS)


def documented_functions() -> Iterator[dict[str, str]]:
    """Real examples that every machine has: from a docstring in Python's own library to its function."""
    library = Path(ast.__file__).parent
    for path in [*sorted(library.glob("*.py")), *sorted(library.glob("*/*.py"))]:
        if path.parent.name in ("test", "site-packages"):
            continue
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef) and (docstring := ast.get_docstring(node)):
                del node.body[0]
                yield {"prompt": docstring + "\n", "completion": ast.unparse(node)}


def fine_tuning_speeds(
    arch: Architecture, device: torch.device, scratch: Path, tokenizer: BpeTokenizer, count: int
) -> tuple[float, float | None]:
    """One epoch of LoRA, from loading to saving, so that each side pays for every new shape of batch."""
    examples, encoded = [], []
    for example in documented_functions():
        prompt, completion = map(tokenizer.encode, example.values())
        if len(prompt) + len(completion) < arch.context - 2 and example not in examples:
            examples.append(example)
            encoded.append(([*prompt, *completion], [0] * len(prompt) + [1] * len(completion)))
        if len(examples) == count + BATCH:
            break
    for name, part in (("val", examples[:BATCH]), ("train", examples[BATCH:])):
        (scratch / f"{name}.jsonl").write_text("".join(json.dumps(example) + "\n" for example in part))
    encoded = encoded[BATCH:]
    tokens = sum(len(ids) for ids, _ in encoded)

    begun = time.perf_counter()
    train = {"from": scratch / "model", "lora": RANK, "epochs": 1, "lr": LR, "device": str(device)}
    train["batch_size"] = BATCH
    gptcli.train(
        scratch / "train.jsonl", val=scratch / "val.jsonl", config={"train": train}, out=scratch / "lora"
    )
    ours = tokens / (time.perf_counter() - begun)
    if not find_spec("trl"):
        return ours, None
    return ours, tokens / peer_fine_tuning_seconds(arch, device, scratch, encoded)


def peer_fine_tuning_seconds(
    arch: Architecture, device: torch.device, scratch: Path, encoded: list[tuple[list[int], list[int]]]
) -> float:
    """TRL in bf16, with examples of like length in a batch so that it pads little. It gets our token ids."""
    import datasets
    import peft
    import tokenizers
    import transformers
    import trl

    pad_only = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0}, unk_token="<pad>"))
    padder = transformers.PreTrainedTokenizerFast(tokenizer_object=pad_only, eos_token="<pad>")
    rows = [{"input_ids": ids, "completion_mask": scored} for ids, scored in encoded]

    begun, on_gpu = time.perf_counter(), device.type == "cuda"
    dtype = torch.bfloat16 if on_gpu else torch.float32
    base = peer(scratch, dtype)
    config = peft.LoraConfig(r=RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    arguments = trl.SFTConfig(
        output_dir=str(scratch / "peer-lora"),
        num_train_epochs=1,
        per_device_train_batch_size=BATCH,
        learning_rate=LR,
        max_length=arch.context,
        completion_only_loss=True,
        use_cpu=not on_gpu,
        bf16=on_gpu,
        gradient_checkpointing=False,
        train_sampling_strategy="group_by_length",
        report_to=[],
        disable_tqdm=True,
    )
    model = peft.get_peft_model(base, config, autocast_adapter_dtype=False)
    data = datasets.Dataset.from_list(rows)
    with contextlib.redirect_stdout(sys.stderr):  # its logs would break the table
        trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=padder).train()  # and saves
    return time.perf_counter() - begun


def median_seconds(work: Callable[[], object]) -> float:
    seconds = []
    for _ in range(4):
        begun = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - begun)
    return statistics.median(seconds[1:])


def decoding_speeds(
    arch: Architecture, device: torch.device, scratch: Path, sampling: dict[str, Any]
) -> tuple[float, float | None]:
    """Whole calls, so ours pays for capturing its graphs. The peer has the better of its two types."""
    count = arch.context // 4
    ours = gptcli.load(scratch / "model", device=str(device))
    our_seconds = median_seconds(lambda: ours.generate(PROMPT, max_tokens=count, ignore_eos=True, **sampling))
    if not find_spec("transformers"):
        return count / our_seconds, None
    ids = torch.tensor([ours.tokenizer.encode(PROMPT)], device=device)
    options = {"do_sample": True, "min_new_tokens": count, "max_new_tokens": count, "pad_token_id": 0}

    def peer_seconds(dtype: torch.dtype) -> float:
        model = peer(scratch, dtype).to(device).eval()
        mask = torch.ones_like(ids)
        return median_seconds(
            lambda: model.generate(ids, attention_mask=mask, **options, **sampling).tolist()
        )

    return count / our_seconds, count / min(map(peer_seconds, (torch.float32, torch.bfloat16)))


def row(label: str, result: str) -> None:
    print(f"| {label} | {result} |", flush=True)


def compare(label: str, ours: float, theirs: float | None) -> None:
    if theirs is None:
        row(label, f"{ours:,.0f} tokens/s; the peer is not installed")
    else:
        row(label, f"{ours / theirs:.2f} times: {ours:,.0f} tokens/s against {theirs:,.0f}")


def main(
    text: Path | None, device: torch.device, tiny: bool, shapes: list[str], measures: list[str], scratch: Path
) -> None:
    name = runtime.describe_device(device, runtime.default_threads())
    peers = (f"{package} {version(package)}" for package in ("transformers", "trl") if find_spec(package))
    print(name, f"torch {torch.__version__}", *peers, sep="; ")
    print("\n| measure | result |\n|---|---|")
    if text is not None:  # first, while this process holds nothing on the card
        seconds = 4 if tiny else 20
        command = [
            "train",
            text,
            "--time",
            seconds - 1,
            "--device",
            device,
            "--out",
            scratch / "run",
            "--json",
        ]
        run = measure(*GPTCLI, *command)
        score = run.json["val_bits_per_byte"]
        result = f"{score:.3f} bits/byte in {run.seconds:.1f} s"
        row(f"`train {text.name}`", result)

    for name in shapes:
        compare_at_shape(name, device, tiny, measures, scratch / name)


def compare_at_shape(name: str, device: torch.device, tiny: bool, measures: list[str], scratch: Path) -> None:
    arch = architecture(name, tiny)
    scratch.mkdir()
    tokenizer = save_models(arch, scratch)
    if "decoding" in measures:
        for label, sampling in SAMPLINGS.items():
            speeds = decoding_speeds(arch, device, scratch, sampling)
            compare(f"{name}, decoding {label}, against `generate`", *speeds)
    if "fine-tuning" in measures:
        speeds = fine_tuning_speeds(arch, device, scratch, tokenizer, 64 if tiny else 2048)
        compare(f"{name}, LoRA on uneven examples, against TRL", *speeds)
    if "training" in measures:
        tokens = TIMED_STEPS * BATCH * arch.context
        ours = tokens / our_training_seconds(arch, device, scratch)
        gc.collect()
        theirs = tokens / peer_training_seconds(arch, device, scratch) if find_spec("transformers") else None
        compare(f"{name}, training, against a compiled loop", ours, theirs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, nargs="?", help="Tiny Shakespeare, to score a short run on")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--only", action="append", choices=MEASURES, help="may be given more than once")
    parser.add_argument("--shape", action="append", choices=SHAPES, help="the same; by default GPT-2")
    options = parser.parse_args()
    device = runtime.pick_device(options.device)
    with tempfile.TemporaryDirectory() as folder:
        main(
            options.text,
            device,
            options.tiny,
            options.shape or ["GPT-2"],
            options.only or list(MEASURES),
            Path(folder),
        )
