"""llm-compressor's GPTQ as a user runs it, from a Hugging Face folder to a saved int4 model in groups of 32.

It runs in the peer's own environment: gptq.py MODEL TEXT SAMPLES TOKENS OUTPUT. OUTPUT/peaks.txt gets its peak host and
device memory in MiB.
"""

import resource
import sys
from pathlib import Path

import torch
from quantize import gptq, windows_of
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast


def main(folder: str, text: str, samples: str, tokens: str, output: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    end = "<|end|>"
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=f"{folder}/tokenizer.json", eos_token=end, pad_token=end)
    gptq(model, tokenizer, windows_of(Path(text), tokenizer, int(samples), int(tokens)), bits=4)
    model.save_pretrained(output, save_compressed=True)
    host_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    device_mib = torch.cuda.max_memory_allocated() // 2**20 if torch.cuda.is_available() else 0
    Path(output, "peaks.txt").write_text(f"{host_mib} {device_mib}")


if __name__ == "__main__":
    main(*sys.argv[1:])
