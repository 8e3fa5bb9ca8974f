"""tiktoken's own batch encoding."""

import time
from pathlib import Path

import tiktoken

import gptcli
from gptcli.runtime import default_threads

PASSAGE, BATCH = 2000, 4000  # characters, and passages


def encode(path: str, run: str) -> dict[str, float]:
    """With the run's vocabulary. The text is in memory already, and the ids are dropped."""
    tokenizer, text = gptcli.load(run).tokenizer, Path(path).read_text(encoding="utf-8")
    ranks = {piece: token for token, piece in enumerate(tokenizer.pieces) if piece}
    encoding = tiktoken.Encoding("peer", pat_str=tokenizer.pattern, mergeable_ranks=ranks, special_tokens={})
    passages = [text[start : start + PASSAGE] for start in range(0, len(text), PASSAGE)]
    begun = time.perf_counter()
    for start in range(0, len(passages), BATCH):
        encoding.encode_ordinary_batch(passages[start : start + BATCH], num_threads=default_threads())
    return {"MB/s": Path(path).stat().st_size / 1e6 / (time.perf_counter() - begun)}
