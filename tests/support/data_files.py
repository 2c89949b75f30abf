"""Reading a data source as the lanes do, without a tokenizer."""

import json

import pytest

from launcher_jobs.inputs.data import WeightedSource
from launcher_jobs.inputs.data_checks import resolve
from launcher_jobs.inputs.reader import SourceReader
from launcher_jobs.inputs.records import PlainText


def read(source, warn=pytest.fail, tokens=512, **options):
    reader = SourceReader(resolve(WeightedSource(source=source, **options)), warn, tokens)
    contents = (document.content for document in reader.documents())
    records = ["".join(each.pieces) if isinstance(each, PlainText) else each for each in contents]
    reader.report()
    return records


def write_lines(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder
