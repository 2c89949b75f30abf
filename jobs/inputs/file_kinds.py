"""Telling from a file's name how it is read, and whether it is data at all."""

import re
from pathlib import PurePath
from typing import Literal

from .text import is_compressed

type Kind = Literal["text", "code", "json", "csv", "parquet", "arrow", "packed"]

_SUFFIXES: dict[Kind, str] = {
    "text": "txt text raw md",
    "json": "jsonl ndjson json",
    "csv": "csv tsv",
    "parquet": "parquet",
    "arrow": "arrow feather ipc",
    "code": (
        "asm bash bat c cc cfg cjs clj cmake cpp cs css cu cuh cxx dart el erl ex exs f90 fish fs go gradle groovy h "
        "hh hpp hs htm html ini java jl js jsx kt kts lean lisp lua m markdown mdx metal mjs ml mm nim nix php pl "
        "proto ps1 py pyi pyx r rb rs rst scala scm scss sh sol sql sv svelte swift tex tf toml ts tsx v vhd vue xml "
        "yaml yml zig zsh"
    ),
    "packed": "zst zstd lz4 zip tar tgz 7z rar xls xlsx ods doc docx pdf",
}
_KINDS = {f".{suffix}": kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_CODE_NAMES = ("Makefile", "Dockerfile")
# README.md, license.txt and LICENSE-MIT are about the data. readme_corpus.txt and license_plates.txt are data.
_ABOUT_THE_DATA = re.compile(r"(?i:readme|licen[cs]e|copying)(\..*)?|(README|LICEN[CS]E)[-_].*")
_LIBRARY_RECORDS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")

DATA_SUFFIXES = [suffix for suffix, kind in _KINDS.items() if kind not in ("code", "packed")]


def file_kind(path: PurePath) -> Kind | None:
    """Goes by the suffix, after any for compression. None if it is not one that we know."""
    if path.name in _CODE_NAMES:
        return "code"
    return _KINDS.get((path.with_suffix("") if is_compressed(path) else path).suffix.lower())


def is_plain_text(path: PurePath) -> bool:
    """Whether the file, once chosen, is read as one text. A file of an unknown kind is."""
    return file_kind(path) in ("text", "code", None)


def is_about_the_data(path: PurePath) -> bool:
    is_prose = file_kind(path) in ("text", None) or path.suffix in (".rst", ".html", ".markdown")
    return path.name in _LIBRARY_RECORDS or (is_prose and bool(_ABOUT_THE_DATA.fullmatch(path.name)))
