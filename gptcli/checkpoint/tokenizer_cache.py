"""Caching a large pretrained tokenizer's tables, so that later starts need not build and check it."""

import functools
from collections.abc import Iterable
from hashlib import sha256

import tokenizers

from gptcli.storage.cache import remembered
from gptcli.tokenizer.huggingface import HubTokenizer
from gptcli.tokenizer.quick import TABLES_VERSION, QuickTokenizer, make_tables

SMALLEST_CACHED = 1 << 18  # characters; a shorter definition is built in a few milliseconds


def cached_tokenizer(definition: str, roles: dict[str, str], stop_ids: Iterable[int]) -> HubTokenizer:
    """A tokenizer that behaves as `HubTokenizer(definition, roles, stop_ids)`, and starts sooner."""
    stop_ids = list(stop_ids)
    build = functools.cache(lambda: HubTokenizer(definition, roles, stop_ids))
    if len(definition) < SMALLEST_CACHED:
        return build()
    key = (TABLES_VERSION, tokenizers.__version__, roles, sha256(definition.encode()).hexdigest())
    tables = remembered("tokenizers", key, lambda: make_tables(build()))
    return QuickTokenizer(definition, roles, stop_ids, tables) if tables else build()
