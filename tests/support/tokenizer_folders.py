"""Hugging Face folders with tokenizers of several kinds, and chat templates in the styles that the hub has."""

import io
import json

import sentencepiece
from random_model import made_up_text
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

SPECIAL = ["<s>", "</s>", "<|turn|>", "<|done|>", "<pad>"]

TEMPLATES = {
    "turns": "{% for m in messages %}{{ '<|turn|>' + m.role + '\\n' + m.content + '<|done|>\\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<|turn|>assistant\\n' }}{% endif %}",
    "indented": """{{ bos_token }}
{# Only transformers trims around these tags. #}
{% for m in messages %}
    {% if m.role == 'system' and not loop.first %}
        {{ raise_exception('The system message comes first') }}
    {% endif %}
<|turn|>{{ m.role }} {
    {%+ if m.role == 'assistant' %}
        {% generation %}{{ m.content | trim }}<|done|>{% endgeneration %}
    {% else %}
{{ m.content }}{% raw %}{{ end }}{% endraw %}{{ pad_token }}
    {% endif %}
{% endfor %}
{% if add_generation_prompt %}
<|turn|>assistant {
{% else %}
{{ eos_token }}
{% endif %}
""",
    "tools": """{%- if tools is not none %}<|turn|>tools {{ tools | tojson(indent=2) }}<|done|>{% endif -%}
{%- set found = namespace(last_user=0) -%}
{%- for m in messages | reverse -%}
    {%- if m.role != 'user' %}{% continue %}{% endif -%}
    {%- set found.last_user = messages | length - loop.index -%}
    {%- break -%}
{%- endfor -%}
{%- for m in messages -%}
    {{- '<|turn|>' ~ m.role ~ '\\n' -}}
    {%- if m.thinking and loop.index0 > found.last_user %}<think>{{ m.thinking }}</think>{% endif -%}
    {%- if m.role == 'user' %}{{ '<' + {'text': m.content, 'at': [loop.index, none]} | tojson + '>' }}
    {%- elif m.content is string %}{{ m.content }}
    {%- elif m.content %}{{ m.content | map(attribute='text') | join(' ') }}{% endif -%}
    {%- for call in m.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor -%}
    {{- '<|done|>\\n' -}}
{%- endfor -%}
{%- if add_generation_prompt %}<|turn|>assistant
{% if enable_thinking is not defined or enable_thinking %}<think>{% endif %}{% endif -%}""",
}


def _byte_level():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=330, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([made_up_text(0, 500)], trainer)
    return tokenizer


def _as_token(content):
    flags = dict.fromkeys(("lstrip", "rstrip", "single_word", "normalized"), False)
    return {"content": content, "special": True, **flags}


def write_tokenizer(folder, kind="json", template=TEMPLATES["turns"], training=None, **settings):
    """Replaces the folder's tokenizer. `training` has options for SentencePiece's trainer."""
    (folder / "tokenizer.json").unlink(missing_ok=True)
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    config = {"chat_template": template, **special}
    if kind == "sentencepiece":
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(made_up_text(seed, 20) for seed in range(30)),
            model_writer=model,
            model_type="bpe",
            vocab_size=330,
            byte_fallback=True,
            minloglevel=2,
            **training or {},
        )
        (folder / "tokenizer.model").write_bytes(model.getvalue())
        config |= {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "additional_special_tokens": SPECIAL[2:]}
    elif kind == "merges":
        _byte_level().model.save(str(folder))
        added = {str(index): _as_token(name) for index, name in enumerate(SPECIAL)}
        config = {"chat_template": template, "tokenizer_class": "GPT2Tokenizer", "added_tokens_decoder": added}
        config |= {name: {"__type": "AddedToken", **_as_token(token)} for name, token in special.items()}
    else:
        tokenizer = _byte_level()
        if kind == "left from training":
            tokenizer.enable_truncation(8)
            tokenizer.enable_padding(length=200, pad_id=4, pad_token="<pad>")
            tokenizer.model.dropout = 0.5
            config = {"chat_template": template}
            (folder / "special_tokens_map.json").write_text(json.dumps({k: _as_token(v) for k, v in special.items()}))
        tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config | settings))
    return folder
