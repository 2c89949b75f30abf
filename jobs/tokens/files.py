"""The files of a Hugging Face folder that decide its token ids."""

from pathlib import Path

from launcher.lane import LaneError

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt", "tekken.json")

TOKENIZER_FILES = (
    *_VOCABULARIES,
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.*",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer_config.json",
)


def tokenizer_files(folder: Path) -> list[Path]:
    return sorted(path for pattern in TOKENIZER_FILES for path in folder.glob(pattern) if path.is_file())


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _VOCABULARIES)


def download_tokenizer(pinned: str) -> Path:
    """The folder with these files of `owner/name@commit`."""
    import huggingface_hub  # The base install lacks it: see the note in inputs/models.py.

    repo, _, commit = pinned.partition("@")
    try:
        folder = huggingface_hub.snapshot_download(repo, revision=commit or None, allow_patterns=list(TOKENIZER_FILES))
    except OSError as error:
        raise LaneError(f"cannot download {repo}: {error}") from None
    return Path(folder)
