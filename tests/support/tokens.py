"""A tiny language model whose last rows are new tokens."""

import torch
import transformers

TOKENS = torch.arange(11)


def moved_rows(weight, before):
    return (weight != before).any(1).nonzero().flatten().tolist()


def config():
    return transformers.GPT2Config(
        vocab_size=11, n_embd=8, n_layer=1, n_head=2, n_positions=16, bos_token_id=0, eos_token_id=0
    )
