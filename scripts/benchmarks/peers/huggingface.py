"""transformers, PEFT and lm-evaluation-harness, in bf16 where the CPU has it."""

import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from measuring import Figures

HAS_BF16 = torch.cpu.get_capabilities().get("avx512_bf16", False)
FASTEST = torch.bfloat16 if HAS_BF16 else torch.float32
BATCH, CONTEXT = 4, 256


def load(name: str, dtype: torch.dtype = FASTEST, **options: Any) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, **options)


def encode(name: str, text: str) -> torch.Tensor:
    return transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids


def with_lora(model: Any) -> Any:
    """Rank 8. The adapters take the model's type, which is faster than PEFT's default of fp32."""
    import peft

    config = peft.LoraConfig(r=8, lora_alpha=8, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config, autocast_adapter_dtype=False)


def train(name: str, text: str, *, lora: bool, autocast: bool, teacher: str | None = None) -> Figures:
    """A plain loop: the median of two steps after the first. With `autocast`, the weights are fp32."""
    model = load(name, torch.float32 if autocast else FASTEST, use_cache=False)
    model, larger = (with_lora(model) if lora else model).train(), teacher and load(teacher, use_cache=False)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, times = torch.optim.AdamW(trained, lr=1e-4, fused=True), []
    ids = encode(name, Path(text).read_text(encoding="utf-8")[:50_000])
    for batch in ids[0, : 3 * BATCH * CONTEXT].view(3, BATCH, CONTEXT):
        begun = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast and HAS_BF16):
            if larger:
                with torch.no_grad():
                    targets = larger(batch).logits.flatten(0, 1).softmax(1)
                loss = torch.nn.functional.cross_entropy(model(batch).logits.flatten(0, 1), targets)
            else:
                loss = model(batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter() - begun)
    return {"tokens/s": BATCH * CONTEXT / statistics.median(times[1:])}


@torch.inference_mode()
def generate(name: str, prompt: str, tokens: int, **options: Any) -> Figures:
    model, ids = load(name), encode(name, prompt)
    begun = time.perf_counter()
    model.generate(ids, min_new_tokens=tokens, max_new_tokens=tokens, **options)
    return {"tokens/s": tokens / (time.perf_counter() - begun)}


@torch.inference_mode()
def score(name: str, path: str, context: int) -> Figures:
    """A text's loss in windows that overlap by half. Only the new half goes through the head."""
    model, ids = load(name, use_cache=False), encode(name, Path(path).read_text(encoding="utf-8"))[0]
    begun, done = time.perf_counter(), 1
    while done < len(ids):
        end = min(max(done + context // 2, context + 1), len(ids))
        logits = model(ids[None, max(end - 1 - context, 0) : end - 1], logits_to_keep=end - done).logits
        torch.nn.functional.cross_entropy(logits[0].float(), ids[done:end])
        done = end
    return {"seconds once loaded": time.perf_counter() - begun}


def run_task(name: str, path: str, fields: dict[str, Any]) -> Figures:
    """lm-evaluation-harness on a JSONL file, 8 requests at once. `fields` define the task."""
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    model, manager = (
        HFLM(name, device="cpu", dtype=FASTEST, batch_size=8),
        TaskManager(include_defaults=False),
    )
    with tempfile.TemporaryDirectory() as cache:
        source = {
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": path}, "cache_dir": cache},
        }
        task, begun = {"task": "timed", "test_split": "test"} | source | fields, time.perf_counter()
        lm_eval.simple_evaluate(model, tasks=[task], task_manager=manager, bootstrap_iters=0)
    return {"seconds once loaded": time.perf_counter() - begun}


@torch.inference_mode()
def look_inside(name: str, view: str, text: str) -> Figures:
    """The least that a script does to print what `gptcli inspect VIEW` shows."""
    if view == "data":
        chats = [json.loads(line)["messages"] for line in Path(text).read_bytes().splitlines()]
        print(transformers.AutoTokenizer.from_pretrained(name).apply_chat_template(chats)["input_ids"][:3])
    elif view == "model":
        print(load(name))
    elif view == "attention":
        print(load(name, attn_implementation="eager")(encode(name, text), output_attentions=True).attentions)
    else:
        logits = load(name)(encode(name, text), logits_to_keep=int(view == "sampling")).logits
        print(logits.softmax(-1).topk(10))
    return {}


def save(name: str, out: str, adapter: str | None = None, merge: bool = False) -> Figures:
    """Write a model in fp32, or its adapter, or both merged."""
    model = load(name, torch.float32)
    if adapter:
        import peft

        model = peft.PeftModel.from_pretrained(model, adapter)
    (model.merge_and_unload() if merge else model).save_pretrained(out)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(out)
    return {}
