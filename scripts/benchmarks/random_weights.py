"""Write a transformers model with a published model's shape and random weights, to time it without the Hub.

Give the folder to another benchmark as its `--model`. The tokenizer is SmolLM2's, so it leaves ids unused.
"""

import argparse
from pathlib import Path

import torch
import transformers

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPES = {
    "tiny": transformers.LlamaConfig(  # for `--quick`
        vocab_size=49_152,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=1,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    ),
    "LFM2-350M": transformers.Lfm2Config(
        vocab_size=65_536,
        hidden_size=1024,
        intermediate_size=4608,
        block_auto_adjust_ff_dim=False,
        num_hidden_layers=16,
        num_attention_heads=16,
        num_key_value_heads=8,
        full_attn_idxs=[2, 5, 8, 10, 12, 14],
        tie_word_embeddings=True,
    ),
    "Qwen3.5-0.8B": transformers.Qwen3_5TextConfig(
        vocab_size=248_320,
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=24,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=256,
        linear_num_key_heads=16,
        linear_num_value_heads=16,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        tie_word_embeddings=True,
    ),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    config, tokenizer = SHAPES[options.shape], transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    config.bos_token_id, config.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(
        options.folder
    )
    tokenizer.save_pretrained(options.folder)
