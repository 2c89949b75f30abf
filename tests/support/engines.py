"""Run in an engine's own Python: `engines.py mlx|transformers REQUEST`. It prints what the engine makes of each export.

REQUEST is JSON with `folders`, a `text` and a `chat`. Both engines compute in float32.
"""

import json
import sys


def with_mlx(folder):
    import mlx.core
    import mlx_lm

    model, tokenizer = mlx_lm.load(folder)
    model.set_dtype(mlx.core.float32)
    return tokenizer, tokenizer.eos_token_ids, lambda ids: model(mlx.core.array([ids]))[0].tolist()


def with_transformers(folder):
    import torch
    import transformers

    torch.set_grad_enabled(False)
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype="float32", output_loading_info=True
    )
    assert not any(loading.values()), loading
    stops, tokenizer = model.generation_config.eos_token_id, transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer, stops, lambda ids: model(torch.tensor([ids])).logits[0].tolist()


def answer(load, folder, text, chat):
    tokenizer, stops, logits = load(folder)
    prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    return {"ids": (ids := tokenizer.encode(text)), "logits": logits(ids), "prompt": prompt, "stops": sorted(stops)}


if __name__ == "__main__":
    load, request = {"mlx": with_mlx, "transformers": with_transformers}[sys.argv[1]], json.loads(sys.argv[2])
    print(json.dumps([answer(load, folder, request["text"], request["chat"]) for folder in request["folders"]]))
