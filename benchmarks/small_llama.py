"""Trains a small Llama and its tokenizer on one text, and saves them as a Hugging Face folder in bfloat16.

small_llama.py TEXT OUTPUT SHAPE SECONDS, where SHAPE is JSON. It needs PyTorch, and uses a card if there is one. The
text is small enough to be memorized, so its end is held out, and the weights that do best there are the ones saved.
"""

import json
import math
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from shapes import random_model
from tokenizers import Tokenizer
from torch.nn import functional

ROWS, TOKENS = 8, 256
HELD_OUT_ROWS = 64
LEARNING_RATE, WEIGHT_DECAY, DROPOUT = 1e-3, 0.3, 0.2
WARMUP_UPDATES, UPDATES_BETWEEN_VALIDATIONS = 50, 100
MOST_EPOCHS = 20
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Llama:
    """It is written out here, as importing transformers' would take about as long as the training."""

    def __init__(self, folder: Path, shape: dict[str, int]) -> None:
        self._config = config = json.loads((folder / "config.json").read_text())
        self.weights = {
            name: (torch.ones(size) if len(size) == 1 else 0.02 * torch.randn(size)).to(DEVICE).requires_grad_()
            for name, size in random_model.tensor_shapes(**shape).items()
        }
        self._head_width = width = shape["hidden"] // shape["heads"]
        angles = torch.outer(torch.arange(TOKENS), config["rope_theta"] ** (-torch.arange(0, width, 2) / width))
        self._cosines, self._sines = (wave(angles).repeat(1, 2).to(DEVICE) for wave in (torch.cos, torch.sin))

    def loss(self, tokens: torch.Tensor, dropout: float = 0) -> torch.Tensor:
        embedding = self.weights["model.embed_tokens.weight"]
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=DEVICE.type == "cuda"):
            hidden = functional.dropout(functional.embedding(tokens, embedding), dropout)
            for index in range(self._config["num_hidden_layers"]):
                layer = f"model.layers.{index}"
                attended = self._attention(self._norm(hidden, f"{layer}.input_layernorm"), f"{layer}.self_attn")
                hidden = hidden + functional.dropout(attended, dropout)
                mixed = self._mlp(self._norm(hidden, f"{layer}.post_attention_layernorm"), f"{layer}.mlp")
                hidden = hidden + functional.dropout(mixed, dropout)
            logits = functional.linear(self._norm(hidden, "model.norm"), embedding)
        return functional.cross_entropy(logits[:, :-1].flatten(0, 1).float(), tokens[:, 1:].flatten())

    def _norm(self, hidden: torch.Tensor, name: str) -> torch.Tensor:
        gains = self.weights[f"{name}.weight"]
        return functional.rms_norm(hidden, gains.shape, gains, self._config["rms_norm_eps"])

    def _linear(self, inputs: torch.Tensor, name: str) -> torch.Tensor:
        return functional.linear(inputs, self.weights[f"{name}_proj.weight"])

    def _mlp(self, inputs: torch.Tensor, name: str) -> torch.Tensor:
        gates = functional.silu(self._linear(inputs, f"{name}.gate"))
        return self._linear(gates * self._linear(inputs, f"{name}.up"), f"{name}.down")

    def _attention(self, inputs: torch.Tensor, name: str) -> torch.Tensor:
        queries, keys, values = (
            self._linear(inputs, f"{name}.{part}").unflatten(-1, (-1, self._head_width)).transpose(1, 2)
            for part in "qkv"
        )
        heads = functional.scaled_dot_product_attention(
            self._rotated(queries), self._rotated(keys), values, is_causal=True, enable_gqa=True
        )
        return self._linear(heads.transpose(1, 2).flatten(2), f"{name}.o")

    def _rotated(self, heads: torch.Tensor) -> torch.Tensor:
        first, second = heads.chunk(2, -1)
        return (heads * self._cosines + torch.cat([-second, first], -1) * self._sines).to(heads.dtype)


def train(model: Llama, tokens: torch.Tensor, seconds: float) -> dict[str, torch.Tensor]:
    """The rate falls to zero as the time or the epochs run out, whichever is first."""
    tokens, held_out = tokens[: -HELD_OUT_ROWS * TOKENS], tokens[-HELD_OUT_ROWS * TOKENS :].view(-1, TOKENS)
    windows, updates_per_epoch = tokens.unfold(0, TOKENS, 1), len(tokens) / (ROWS * TOKENS)
    groups = [
        {"params": [each for each in model.weights.values() if each.ndim == axes], "weight_decay": decay}
        for axes, decay in ((1, 0), (2, WEIGHT_DECAY))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
    best, best_loss, best_update = {}, math.inf, 0
    update, progress, started = 0, 0.0, time.monotonic()
    while progress < 1:
        update += 1
        for group in optimizer.param_groups:
            group["lr"] = LEARNING_RATE * min(update / WARMUP_UPDATES, 1 - progress)
        model.loss(windows[torch.randint(len(windows), (ROWS,), device=DEVICE)], DROPOUT).backward()
        torch.nn.utils.clip_grad_norm_(model.weights.values(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        progress = max((time.monotonic() - started) / seconds, update / updates_per_epoch / MOST_EPOCHS)
        if update % UPDATES_BETWEEN_VALIDATIONS == 0 or progress >= 1:
            with torch.no_grad():
                if (loss := model.loss(held_out).item()) < best_loss:
                    best = {name: each.to(torch.bfloat16) for name, each in model.weights.items()}
                    best_loss, best_update = loss, update
                    seen_loss = model.loss(tokens[: held_out.numel()].view_as(held_out)).item()
    if not best:
        sys.exit("The training diverged: no held-out loss was finite.")
    print(
        f"Trained for {update} updates ({update / updates_per_epoch:.1f} epochs) in {time.monotonic() - started:.0f} s "
        f"on {DEVICE}. Kept update {best_update}: perplexity {math.exp(best_loss):.1f} on held-out text, and "
        f"{math.exp(seen_loss):.1f} on training text."
    )
    return best


def main(text_file: str, output: str, shape_json: str, seconds: str) -> None:
    shape, text = json.loads(shape_json), Path(text_file).read_text(encoding="utf-8")
    folder = random_model.write_config(Path(output), **shape)
    random_model.write_tokenizer(folder, shape["vocabulary"], text)
    tokens = torch.tensor(Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids, device=DEVICE)
    torch.manual_seed(0)
    save_file(train(Llama(folder, shape), tokens, float(seconds)), folder / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    main(*sys.argv[1:])
