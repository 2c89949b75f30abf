"""The rewrites, read back from real lalamo in a real child."""

import json

import pytest

REPORT = """
    import sys
    untouched = "jax" not in sys.modules and "lalamo" not in sys.modules
    import inspect, json
    import lalamo, jax, numpy
    from lalamo.modules import Decoder, DecoderForwardPassConfig
    from lalamo.utils.sharding import ShardingConfig

    built_at_import = inspect.signature(Decoder.__call__).parameters["forward_pass_config"].default
    configs = [built_at_import, DecoderForwardPassConfig.for_inference(), DecoderForwardPassConfig.for_training()]
    ShardingConfig.tensor_parallel()
    print(json.dumps({
        "untouched": untouched,
        "dtypes": sorted({numpy.dtype(c.embedding_forward_pass_config.activation_dtype).name for c in configs}),
        "attention": [c.transformer_forward_pass_config.mixer_forward_pass_config.attention_implementation.value for c in configs],
        "mesh": dict(jax.sharding.get_abstract_mesh().shape),
    }))
"""
SPEC = "resources: {cpu_fallback: true}\nsteps: {a: {command: [bash, -c, 'python -W error::RuntimeWarning script.py']}}"


@pytest.mark.parametrize(
    ("arguments", "dtype", "attention", "mesh"),
    [
        (["--gpu", "t4:2"], "float32", ["xla", "xla", "xla"], {"tensor": 2}),
        (["--gpu", "h100"], "bfloat16", ["pallas", "pallas", "xla"], {}),
        (["--gpu", "t4", "env.UZU_ATTENTION_IMPL=pallas"], "float32", ["pallas", "pallas", "xla"], {}),
    ],
)
def test_rewrites_reach_lalamo(workspace, arguments, dtype, attention, mesh):
    workspace.write("script.py", REPORT)
    workspace.write("spec.yaml", SPEC)
    workspace.launch("run", "spec.yaml", *arguments)
    seen = json.loads(workspace.launch("logs").stdout)
    assert seen == {"untouched": True, "dtypes": [dtype], "attention": attention, "mesh": mesh}


def test_the_programs_own_sitecustomize_still_runs(workspace):
    workspace.write("site/sitecustomize.py", "MINE = 'mine'")
    workspace.write("script.py", "import sys; print(sys.modules['sitecustomize'].MINE)")
    workspace.write("spec.yaml", SPEC)
    workspace.launch("run", "spec.yaml", "--gpu", "t4", "env.PYTHONPATH=site")
    assert workspace.launch("logs").stdout == "mine\n"


def test_a_lalamo_without_the_field_fails_the_job(workspace):
    workspace.write("lalamo/__init__.py", "")
    workspace.write("lalamo/modules/__init__.py", "")
    workspace.write("lalamo/modules/embedding.py", "")
    workspace.write("script.py", "import lalamo.modules.embedding")
    workspace.write("spec.yaml", SPEC)
    shown = workspace.launch("run", "spec.yaml", "--gpu", "t4", status=1).stderr
    assert "cannot apply the rewrite lalamo.activation_dtype" in shown
