"""Quantizes a model with a peer, and saves its dequantized float32 weights as a Hugging Face folder.

It runs in the peer's own environment: quantize.py gptq|autoround MODEL TEXT SAMPLES TOKENS OUTPUT [BITS]. Every decoder
linear layer becomes asymmetric integers in groups of 32, from the first SAMPLES windows of TOKENS tokens of TEXT.
"""

import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer


def windows_of(text: Path, tokenizer: Any, samples: int, tokens: int) -> torch.Tensor:
    ids = tokenizer(text.read_text(encoding="utf-8"), add_special_tokens=False)["input_ids"]
    return torch.tensor(ids[: samples * tokens]).reshape(samples, tokens)


def gptq(model: Any, tokenizer: Any, windows: torch.Tensor, bits: int) -> None:
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier

    weights = {"num_bits": bits, "type": "int", "symmetric": False, "strategy": "group", "group_size": 32}
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=Dataset.from_dict({"input_ids": windows.tolist(), "attention_mask": torch.ones_like(windows).tolist()}),
        max_seq_length=windows.shape[1],
        num_calibration_samples=len(windows),
        recipe=GPTQModifier(ignore=["lm_head"], config_groups={"all": {"targets": ["Linear"], "weights": weights}}),
    )


def autoround(model: Any, tokenizer: Any, windows: torch.Tensor, bits: int) -> None:
    from auto_round import AutoRound

    # Its own default batch of 8 takes four times as long.
    sizes = {"nsamples": len(windows), "seqlen": windows.shape[1], "iters": 200, "batch_size": 2}
    dataset = [window[None] for window in windows]
    AutoRound(
        model,
        tokenizer,
        scheme=f"W{bits}A16",
        group_size=32,
        sym=False,
        dataset=dataset,
        device_map="cpu",
        amp=False,
        **sizes,
    ).quantize()


def main(method: str, name: str, text: str, samples: str, tokens: str, output: str, bits: str = "4") -> None:
    source = Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors"], ignore_patterns=["*/*"]))
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(source)
    names = [name for name, _ in model.named_parameters()]
    windows = windows_of(Path(text), tokenizer, int(samples), int(tokens))
    {"gptq": gptq, "autoround": autoround}[method](model, tokenizer, windows, int(bits))

    weights = {name: model.get_parameter(name).detach().float().contiguous() for name in names}
    for name, matrix in weights.items():
        if name.endswith("_proj.weight"):
            levels = (matrix.reshape(-1, 32).sort().values.diff() != 0).sum(1).max() + 1
            assert levels <= 2 ** int(bits), f"{name} is not quantized: one of its groups has {levels} values"
    partial = Path(tempfile.mkdtemp(dir=Path(output).parent))
    for path in source.glob("*.json"):
        shutil.copyfile(path, partial / path.name)
    config = partial / "config.json"
    config.write_text(config.read_text().replace('"bfloat16"', '"float32"'))
    save_file(weights, partial / "model.safetensors")
    partial.rename(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
