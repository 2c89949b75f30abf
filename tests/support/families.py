"""A tiny model of each family that can be exported, 256 wide for GGUF's K types, with that family's kind of tokenizer."""

import json

import ml_dtypes
import numpy as np
import tokenizer_folders
from oracle_models import GEMMA3_ROPE, YARN, rope
from random_model import made_up_text
from safetensors.numpy import save_file
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from launcher_jobs.inputs.library import transformers
from launcher_jobs.inputs.suitability import architecture_of
from launcher_jobs.inputs.tensors import HEAD, needed_tensors

# Splitting it in another family's way gives other tokens.
TEXT = "The bird's 12345 stones,  IT'S camelCase/\n\n\tcafé 猫 🙂 walks    slowly over 10 red."
CHAT = [{"role": "user", "content": TEXT}]
TEMPLATE = tokenizer_folders.TEMPLATES["turns"]

SIZES = {
    "vocab_size": 512, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": 128, "dtype": "bfloat16", "tie_word_embeddings": False,
}  # fmt: skip
FAMILIES = {
    "llama": {**rope("llama3", **YARN, low_freq_factor=1.0, high_freq_factor=4.0), "num_hidden_layers": 3, "head_dim": 128, "attention_bias": True, "mlp_bias": True},
    "mistral": {**rope("linear", factor=3.0), "sliding_window": 100, "dtype": "float16"},
    "qwen2": {**rope("default"), "tie_word_embeddings": True},
    "qwen3": {**rope("yarn", **YARN), "head_dim": 128},
    "gemma3_text": {"rope_parameters": GEMMA3_ROPE, "num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5, "head_dim": 64, "query_pre_attn_scalar": 24, "tie_word_embeddings": True},
}  # fmt: skip

_CORPUS = [made_up_text(0, 300), *[TEXT] * 30]
_AS_MISTRAL = {
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "user_defined_symbols": ["<|x|>"],
}
_SPECIAL = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}


def write_family(folder, model_type, **changes):
    folder.mkdir(parents=True)
    config = {"model_type": model_type, **SIZES, **FAMILIES.get(model_type, {}), **changes}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "README.md").write_text("---\nlicense: other\nlicense_name: tiny-licence\n---\nA model.")
    (folder / "LICENSE").write_text("The terms.")
    _TOKENIZERS.get(model_type, _llama3)(folder)
    generator, model = np.random.default_rng(0), architecture_of(folder)

    def tensor(name, shape):
        values = generator.standard_normal(shape, np.float32)
        if len(shape) == 2:
            # Uneven columns, as trained models have.
            return values * np.exp(0.3 * generator.standard_normal(shape[1])) / np.sqrt(shape[1])
        return 0.3 * values + (name.endswith(".weight") and not model.norm.offset)

    shapes = {name: shape for name, shape in needed_tensors(model, ()).items() if not (model.tied and name == HEAD)}
    dtype = ml_dtypes.bfloat16 if config["dtype"] == "bfloat16" else config["dtype"]
    save_file({name: tensor(name, shape).astype(dtype) for name, shape in shapes.items()}, folder / "model.safetensors")
    return folder


def _trained(tokenizer, **options):
    special = [*tokenizer_folders.SPECIAL, "<unk>"]
    trainer = trainers.BpeTrainer(special_tokens=special, show_progress=False, **options)
    tokenizer.train_from_iterator(_CORPUS, trainer)
    return tokenizer


def _save(folder, tokenizer, adds_bos):
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE, **_SPECIAL}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def _byte_level(folder, splitting, normalizer=None, adds_bos=False):
    """It is trained on unsplit lines, so that it has tokens across every place where text may be split."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = whole = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    _trained(tokenizer, vocab_size=500, initial_alphabet=whole.alphabet(), max_token_length=6)
    tokenizer.pre_tokenizer, tokenizer.normalizer, tokenizer.decoder = splitting, normalizer, decoders.ByteLevel()
    _save(folder, tokenizer, adds_bos)


def _split_by(pattern):
    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), bytes_only])


def _llama3(folder):
    transformers()
    from transformers.convert_slow_tokenizer import TikTokenConverter

    _byte_level(folder, _split_by(TikTokenConverter().pattern), adds_bos=True)


def _qwen(folder):
    _byte_level(folder, transformers().Qwen2Tokenizer().backend_tokenizer.pre_tokenizer, normalizers.NFC())


def _tekken(folder):
    """Mistral's newer models split so. Qwen3 stands in for them here."""
    lead, upper, lower = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    others = r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    _byte_level(folder, _split_by(f"{lead}{upper}*{lower}+|{lead}{upper}+{lower}*|{others}"))


def _gemma(folder):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    # The rarest characters are left to the byte tokens.
    trained = json.loads(_trained(tokenizer, vocab_size=200, max_token_length=5).to_str())["model"]
    texts = [text for text in trained["vocab"] if "猫" not in text] + [f"<0x{byte:02X}>" for byte in range(256)]
    vocabulary = {text: row for row, text in enumerate(texts)}
    merges = transformers().tokenization_utils_base.generate_merges(vocabulary)
    gemma = transformers().GemmaTokenizer(vocabulary, merges, **_SPECIAL)
    tokenizer = Tokenizer.from_str(gemma.backend_tokenizer.to_str())
    tokenizer.add_special_tokens(tokenizer_folders.SPECIAL)
    tokenizer.add_tokens(["\n\n", "▁▁", AddedToken("ver▁", normalized=False)])
    _save(folder, tokenizer, adds_bos=True)


_TOKENIZERS = {
    "mistral": lambda folder: tokenizer_folders.write_tokenizer(folder, "sentencepiece", training=_AS_MISTRAL),
    "qwen2": _qwen,
    "qwen3": _tekken,
    "gemma3_text": _gemma,
}
