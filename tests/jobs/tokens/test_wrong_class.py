import json
import shutil

import pytest

from launcher.lane import LaneError
from launcher_jobs.tokens.reading import read_tokens


def test_a_class_that_cannot_encode_with_the_vocabulary_is_refused_with_a_fix_that_works(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma2"}))
    with pytest.raises(LaneError, match="set `tokenizer_class`"):
        read_tokens(folder)
    settings = json.loads((path := folder / "tokenizer_config.json").read_text())
    path.write_text(json.dumps(settings | {"tokenizer_class": "PreTrainedTokenizerFast"}))
    assert read_tokens(folder).tokenizer.encode("the old river").ids
