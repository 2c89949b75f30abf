"""The engines themselves load an export of each family, and give our token ids and our logits."""

import json
import subprocess
from functools import cache

import engines
import environments
import gguf
import jax
import numpy as np
import pytest
from families import CHAT, FAMILIES, TEMPLATE, TEXT, write_family

from launcher.lane import Context
from launcher_jobs.lanes.quantize.settings import LayerOverride
from launcher_jobs.model.forward import log_probabilities
from launcher_jobs.model.layers import layer_name, linear_layers, stored_weights
from launcher_jobs.model.loading import load_model
from launcher_jobs.model.placement import on_devices
from launcher_jobs.runtime.mesh import put_batch
from launcher_jobs.targets import GGUF_TYPES

# The largest difference in any log-probability. llama.cpp rounds the activations of each product to 8 bits.
TOLERANCES = {"llama.cpp": 0.06, "float32": 0.001}

MATRICES = [f"layers.{layer}.*.{kind}_projection" for layer in range(3) for kind in ("qkvg", "out", "up", "down")]


def each_matrix(*formats):
    """The Llama has twelve matrices. Those that are left over stay as they are."""
    entries = [LayerOverride(match=match, **fields) for match, fields in zip(MATRICES, formats, strict=False)]
    return {"layers": (*entries, *(LayerOverride(match=match, bits=16) for match in MATRICES[len(formats) :]))}


def each_part(*formats):
    parts = zip(("q", "k", "v", "up", "gate"), formats, strict=True)
    return {"layers": tuple(LayerOverride(match=f"*.{part}_proj", **fields) for part, fields in parts)}


EVERY_WIDTH = [
    {"bits": bits, "group_size": size} for bits, size in ((2, 32), (3, 64), (4, 128), (5, 32), (6, 64), (8, 32))
]
SETTINGS = {
    ("llama", "gguf"): each_matrix(*({"type": name} for name in GGUF_TYPES)) | {"embedding_bits": 8},
    ("llama", "mlx"): each_matrix(*EVERY_WIDTH) | {"embedding_bits": 8},
    ("llama", "compressed-tensors"): each_matrix(*EVERY_WIDTH, {"bits": 3, "symmetric": True}, {"symmetric": True}),
    ("qwen2", "gguf"): {"embedding_bits": 4},
    ("qwen2", "mlx"): {"embedding_bits": 4},
    # llama.cpp reorders the rows of a Mistral's q and k.
    ("mistral", "gguf"): each_part(*({"type": name} for name in ("q4_k", "q6_k", "q5_1", "q8_0", "q5_0"))),
    ("mistral", "mlx"): each_part(*EVERY_WIDTH[1:]),
}


@pytest.fixture(scope="module")
def exported(run_lane, tmp_path_factory):
    """Gives a family's model rounded for a target, its export, and the export's warnings."""
    original = cache(lambda family: write_family(tmp_path_factory.mktemp("families") / family, family))

    @cache
    def export(family, target):
        rounded_for, warnings = "lalamo" if target == "safetensors" else target, []
        rounded, _ = run_lane(
            "quantize", model=original(family), target=rounded_for, **SETTINGS.get((family, target), {})
        )
        asked = {"target": target} if target == "safetensors" else {}
        return rounded, run_lane("export", {"warn": warnings.append}, model=rounded, **asked)[0], warnings

    return export


def ours(rounded):
    """The model, its ids for the text, and its log-probabilities after each."""
    model = load_model(rounded)
    ids, network = model.token_codec.tokenizer.encode(TEXT).ids, on_devices(model, Context(output=rounded))
    tokens = put_batch(network.sharding, np.array([ids], np.int32), 1)
    expected = np.asarray(jax.jit(log_probabilities)(network.embeddings, network.hidden_states(tokens)))[0]
    assert expected.std() > 0.5
    return model, ids, expected


def normalized(logits):
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp(llama_cpp, exported, tmp_path, family):
    rounded, output, warnings = exported(family, "gguf")
    model, ids, expected = ours(rounded)
    exact = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", "--no-escape", "--threads", "1"]
    saving = ["--save-logits", "--logits-output-dir", tmp_path]
    command = [llama_cpp / "llama-debug", "--model", output / "model.gguf", "--prompt", TEXT, *exact, *saving]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    assert np.fromfile(tmp_path / "llamacpp-model-tokens.bin", np.int32).tolist() == ids
    logits = np.fromfile(tmp_path / "llamacpp-model.bin", np.float32)
    np.testing.assert_allclose(normalized(logits), expected[-1], rtol=0, atol=TOLERANCES["llama.cpp"])

    fields = {name: field.contents() for name, field in gguf.GGUFReader(output / "model.gguf").fields.items()}
    stops = {fields.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")} - {None}
    assert stops == set(model.config.generation_config.stop_token_ids) and len(stops) == 2
    assert fields["tokenizer.chat_template"] == TEMPLATE and fields["general.license.name"] == "tiny-licence"
    assert fields[f"{fields['general.architecture']}.context_length"] == (100 if family == "mistral" else 128)
    assert ["ignores the `sliding_window`" in warning for warning in warnings] == [True] * (family == "mistral")


def test_every_gguf_type_holds_our_values_at_its_size(exported):
    rounded, output, _ = exported("llama", "gguf")
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(output / "model.gguf").tensors}
    listing = json.loads((rounded / "layers.json").read_text())
    # The last rows of each of our matrices are a tensor whose rows llama.cpp does not reorder.
    names = [
        f"blk.{layer}.{kind}.weight" for layer in range(3) for kind in ("attn_v", "attn_output", "ffn_gate", "ffn_down")
    ]
    for (path, matrix), name, type in zip(
        linear_layers(load_model(rounded).decoder).items(), names, GGUF_TYPES, strict=False
    ):
        tensor = tensors[name]
        assert tensor.tensor_type.name.lower() == listing[layer_name(path)]["type"] == type
        assert 8 * tensor.n_bytes / tensor.n_elements == GGUF_TYPES[type].bits_per_weight
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        np.testing.assert_allclose(values, stored_weights(matrix)[-len(values) :], rtol=0, atol=2e-7)


@pytest.mark.parametrize(
    ("engine", "python", "cases"),
    [
        ("mlx", environments.mlx_lm, [(family, "mlx") for family in FAMILIES]),
        ("transformers", environments.transformers, [*((family, "compressed-tensors") for family in FAMILIES), ("gemma3_text", "safetensors")]),
    ],
    ids=["mlx-lm", "transformers"],
)  # fmt: skip
def test_an_engine_that_reads_hugging_face_folders(exported, engine, python, cases):
    request = {"folders": [str(exported(*case)[1] / "model") for case in cases], "text": TEXT, "chat": CHAT}
    printed = subprocess.check_output([python(), "-P", engines.__file__, engine, json.dumps(request)], text=True)
    for case, theirs in zip(cases, json.loads(printed.splitlines()[-1]), strict=True):
        model, ids, expected = ours(exported(*case)[0])
        assert theirs["ids"] == ids, case
        assert theirs["stops"] == sorted(model.config.generation_config.stop_token_ids), case
        assert theirs["prompt"] == f"<|turn|>user\n{TEXT}<|done|>\n<|turn|>assistant\n", case
        logits = normalized(np.array(theirs["logits"]))
        np.testing.assert_allclose(logits, expected, rtol=0, atol=TOLERANCES["float32"], err_msg=str(case))
