"""The message for an unknown config key, with the key that was most likely meant."""

import difflib

from gptcli.config.schema import KEYS, SECTIONS

# Our keys' names in nanoGPT, litgpt and transformers.
_OTHER_NAMES = {
    "model.layers": ("n_layer", "n_layers", "num_layers", "num_hidden_layers", "depth"),
    "model.heads": ("n_head", "n_heads", "num_heads", "num_attention_heads"),
    "model.kv_heads": ("n_kv_head", "n_kv_heads", "n_query_groups", "num_key_value_heads"),
    "model.width": ("n_embd", "d_model", "dim", "hidden_size"),
    "model.mlp_width": ("intermediate_size", "d_ff", "n_inner"),
    "model.context": ("block_size", "seq_len", "max_seq_length", "context_length", "n_ctx", "n_positions"),
    "model.tied_head": ("tie_word_embeddings", "tie_embeddings"),
    "train.steps": ("max_iters", "max_steps", "iters", "epochs"),
    "train.lr": ("learning_rate",),
    "train.eval_every": ("eval_interval", "eval_steps"),
    "train.save_every": ("save_interval", "save_steps"),
    "train.micro_batch_size": ("gradient_accumulation_steps",),
    "train.clip": ("grad_clip", "max_grad_norm"),
    "train.warmup": ("warmup_iters", "warmup_steps", "warmup_ratio"),
    "train.cooldown": ("lr_decay_iters", "decay_lr"),
    "train.precision": ("dtype",),
    "train.from": ("init_from",),
    "data.path": ("dataset", "data_dir"),
    "generate.max_tokens": ("max_new_tokens",),
    "generate.prompt": ("start",),
}


def unknown_key_message(key: str) -> str:
    section, _, name = key.rpartition(".")
    name = name.lower().replace("-", "_")
    if name in ("out", "out_dir", "output_dir"):
        return f"unknown key {key}. Name the run's folder with --out."
    meant = _closest(section, name)
    if meant:
        return f"unknown key {key}. Did you mean {meant}?"
    if section in SECTIONS:
        known = ", ".join(other.partition(".")[2] for other in KEYS if other.startswith(f"{section}."))
        return f"unknown key {key}. The keys of {section} are {known}."
    return f"unknown key {key}. The sections are {', '.join(SECTIONS)}."


def _closest(section: str, name: str) -> str | None:
    spellings = {other: key for key, others in _OTHER_NAMES.items() for other in others}
    if not section:
        spellings |= {known: known for known in SECTIONS}
    # Where several sections have a name, the user's own section wins, and then the earliest.
    own = [key for key in KEYS if key.startswith(f"{section}.")]
    spellings |= {key.partition(".")[2]: key for key in [*reversed(KEYS), *own]}
    matches = difflib.get_close_matches(name, spellings, n=1, cutoff=0.7)
    return spellings[matches[0]] if matches else None
