"""Times `transformers.generate` on a file of prompts, in one batch, sampling from the top 64 and never stopping early.

It runs in the peer's own environment: generate.py MODEL PROMPTS.npy TOKENS. It begins when it is given a line of input,
and the last line of its output has the seconds of two calls.
"""

import sys
import time

import numpy as np
import torch
from transformers import AutoModelForCausalLM


def main(folder: str, prompts: str, tokens: str) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(device)
    model.generation_config.eos_token_id = None
    ids = torch.from_numpy(np.load(prompts)).long().to(device)

    def seconds() -> float:
        started = time.perf_counter()
        options = {"do_sample": True, "top_k": 64, "max_length": int(tokens), "pad_token_id": 0}
        rows = model.generate(ids, attention_mask=torch.ones_like(ids), **options).cpu()
        assert rows.shape == (len(ids), int(tokens))
        return time.perf_counter() - started

    print(seconds(), seconds())


if __name__ == "__main__":
    if sys.stdin.readline():
        main(*sys.argv[1:])
