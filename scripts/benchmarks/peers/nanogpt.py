"""nanoGPT's published CPU recipe in plain PyTorch.

Characters, GPT-2 blocks without biases, 4 layers, 4 heads, width 128, context 64, batch 12, and
2,000 AdamW steps, with a 20-batch estimate of each split's loss every 250.
"""

import math
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LAYERS, HEADS, WIDTH, CONTEXT, BATCH = 4, 4, 128, 64, 12
STEPS, WARMUP, PEAK_RATE, LAST_RATE = 2000, 100, 1e-3, 1e-4


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH, bias=False) for _ in range(2))
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.attention_out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.mlp_out = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.norms[0](x)).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.attention_out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp_out(F.gelu(self.up(self.norms[1](x))))


class CharModel(nn.Module):
    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH, bias=False))
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=0.02 / math.sqrt(2 * LAYERS if "_out" in name else 1))

    def forward(self, windows: Tensor) -> Tensor:
        """The loss of each character after the first of its window."""
        logits = self.blocks(self.tokens(windows[:, :-1]) + self.positions.weight) @ self.tokens.weight.T
        losses = F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten(), reduction="none")
        return losses.view(len(windows), CONTEXT)


def read_splits(path: str) -> tuple[int, Tensor, Tensor, int]:
    """The alphabet's size, both splits, and the bytes of the second."""
    text = Path(path).read_text(encoding="utf-8")
    ids = {character: index for index, character in enumerate(sorted(set(text)))}
    tokens, cut = torch.tensor([ids[character] for character in text]), int(0.9 * len(text))
    return len(ids), tokens[:cut], tokens[cut:], len(text[cut:].encode())


def random_windows(tokens: Tensor) -> Tensor:
    return tokens.unfold(0, CONTEXT + 1, 1)[torch.randint(len(tokens) - CONTEXT, (BATCH,))]


def rate_at(step: int) -> float:
    if step < WARMUP:
        return PEAK_RATE * (step + 1) / (WARMUP + 1)
    return (
        LAST_RATE + (PEAK_RATE - LAST_RATE) * math.cos(math.pi / 2 * (step - WARMUP) / (STEPS - WARMUP)) ** 2
    )


def train(path: str, weights: str, steps: int = STEPS) -> dict[str, float]:
    torch.manual_seed(1337)
    vocab_size, *splits, _ = read_splits(path)
    model = CharModel(vocab_size)
    groups = [
        {"params": [weight for weight in model.parameters() if weight.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((2, 0.1), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99))
    step_seconds = 0.0
    for step in range(steps + 1):
        if step % 250 == 0:
            with torch.no_grad():
                losses = [
                    sum(model(random_windows(split)).mean() for _ in range(20)) / 20 for split in splits
                ]
            print(f"step {step}: train {losses[0]:.3f}, validation {losses[1]:.3f}", file=sys.stderr)
            torch.save(model.state_dict(), weights)
        if step == steps:
            break
        begun = time.perf_counter()
        for group in optimizer.param_groups:
            group["lr"] = rate_at(step)
        model(random_windows(splits[0])).mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        step_seconds += time.perf_counter() - begun
    return {"tokens/s": steps * BATCH * CONTEXT / step_seconds}


@torch.no_grad()
def score(path: str, weights: str) -> dict[str, float]:
    """With windows that overlap by half, as `gptcli eval` scores. The benchmark does not time this."""
    vocab_size, _, val, val_bytes = read_splits(path)
    model = CharModel(vocab_size)
    model.load_state_dict(torch.load(weights, weights_only=True))
    windows = val.unfold(0, CONTEXT + 1, CONTEXT // 2)
    loss = torch.cat([model(batch)[:, CONTEXT // 2 :] for batch in windows.split(64)]).mean().item()
    return {"bits/byte": loss / math.log(2) * len(val) / val_bytes}
