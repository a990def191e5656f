"""Save a checkpoint of Qwen3-0.6B's shape, with random weights: python benchmarks/random_qwen3.py FOLDER

The sizes are those of its published config.json. The tokenizer only lets GenAI's builder finish.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3Config

CONFIG = Qwen3Config(
    vocab_size=151_936,
    hidden_size=1024,
    intermediate_size=3072,
    num_hidden_layers=28,
    num_attention_heads=16,
    num_key_value_heads=8,
    head_dim=128,
    max_position_embeddings=40_960,
    tie_word_embeddings=True,
    bos_token_id=151_643,
    eos_token_id=151_645,
)

if __name__ == "__main__":
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16).save_pretrained(sys.argv[1])
    AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(sys.argv[1])
