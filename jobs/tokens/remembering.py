"""What transformers makes of a folder's tokenizer. Reading one takes seconds, so planning keeps it for the import."""

import hashlib
import sys
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, cast

from ..inputs.child_process import ask_transformers
from ..inputs.hub_assets import file_digest, remembered
from .files import tokenizer_files


class SavedTokens(NamedTuple):
    """`reading.ModelTokens`, as JSON."""

    # The text of a tokenizer.json.
    tokenizer: str
    # The fields of a `ChatTemplate`.
    template: dict[str, Any]
    saved_template: str
    stop_ids: list[int]
    notes: list[str]


def saved_tokens(folder: Path, default_template: str | None = None) -> SavedTokens:
    """Reads the folder's tokenizer, unless files with the same content have been read, and prints its notes."""
    digests = [(str(path.relative_to(folder)), file_digest(path)) for path in tokenizer_files(folder)]
    defaults = [] if default_template is None else [default_template]
    ask = partial(ask_transformers, "tokens.reading.describe", str(folder), *defaults)
    tokens = SavedTokens(*cast(list[Any], remembered([reader_version(), digests, defaults], ask)))
    for note in tokens.notes:
        print(f"note: in {folder}, {note}", file=sys.stderr)
    return tokens


@cache
def reader_version() -> list[str]:
    code = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return ["tokenizer", hashlib.sha256(code).hexdigest(), version("transformers"), version("tokenizers")]
