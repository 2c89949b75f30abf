"""The rewrites, read back from real lalamo, PyTorch and Triton in unchanged programs."""

import json
import shutil

import pytest
from environments import UV
from workspaces import LAUNCH, ROOT, Workspace

LALAMO_REPORT = """
    import sys
    untouched = "jax" not in sys.modules and "lalamo" not in sys.modules
    import inspect, json
    from concurrent.futures import ThreadPoolExecutor
    import lalamo, jax, numpy
    from lalamo.modules import Decoder, DecoderForwardPassConfig
    from lalamo.utils.sharding import ShardingConfig

    def mesh():
        return dict(jax.sharding.get_abstract_mesh().shape)

    built_at_import = inspect.signature(Decoder.__call__).parameters["forward_pass_config"].default
    configs = [built_at_import, DecoderForwardPassConfig.for_inference(), DecoderForwardPassConfig.for_training()]
    older_thread = ThreadPoolExecutor(1)
    older_thread.submit(mesh).result()
    ShardingConfig.tensor_parallel()
    assert mesh() == older_thread.submit(mesh).result() == ThreadPoolExecutor(1).submit(mesh).result()
    print(json.dumps({
        "untouched": untouched,
        "dtypes": sorted({numpy.dtype(c.embedding_forward_pass_config.activation_dtype).name for c in configs}),
        "attention": [c.transformer_forward_pass_config.mixer_forward_pass_config.attention_implementation.value for c in configs],
        "mesh": mesh(),
    }))
"""
BATCHED_GENERATION = """
    import sys
    import lalamo, jax
    from lalamo.inference.batch_scheduler import BatchSchedulerConfig, ContinuousBatchScheduler
    from lalamo.utils.sharding import ShardingConfig

    model = lalamo.LanguageModel.load(sys.argv[1], ShardingConfig.replicated())
    config = BatchSchedulerConfig(max_output_length=4, padded_length=8, batch_size=2)
    with jax.set_mesh(model.sharding_config.mesh):
        print(len(list(ContinuousBatchScheduler(model).generate_tokens_many([[5, 6], [7], [8]], batch_scheduler_config=config))))
"""
TORCH_REPORT = """
    import importlib.util, json, sys, torch
    cuda = torch.backends.cuda
    assert importlib.util.find_spec("launcher") is None and not torch.cuda.is_initialized()
    # One write, as torchrun's processes share the pipe.
    sys.stdout.write(json.dumps({
        "matmul_tf32": cuda.matmul.allow_tf32,
        "cudnn_tf32": torch.backends.cudnn.allow_tf32,
        "fp16_reduction": cuda.matmul.allow_fp16_reduced_precision_reduction,
        "bf16_reduction": cuda.matmul.allow_bf16_reduced_precision_reduction,
        "math_attention_reduction": cuda.fp16_bf16_reduction_math_sdp_allowed(),
        "flash_attention": cuda.flash_sdp_enabled(),
        "memory_efficient_attention": cuda.mem_efficient_sdp_enabled(),
        "math_attention": cuda.math_sdp_enabled(),
        "cudnn_attention": cuda.cudnn_sdp_enabled(),
    }) + "\\n")
"""


@pytest.mark.parametrize(
    ("arguments", "dtype", "attention", "mesh"),
    [
        (["--gpu", "t4:2"], "float32", ["xla", "xla", "xla"], {"tensor": 2}),
        (["--gpu", "h100"], "bfloat16", ["pallas", "pallas", "xla"], {}),
        (["--gpu", "t4", "--set", "env.UZU_ATTENTION_IMPL=pallas"], "float32", ["pallas", "pallas", "xla"], {}),
    ],
)
def test_rewrites_reach_lalamo(workspace, arguments, dtype, attention, mesh):
    workspace.write("script.py", LALAMO_REPORT)
    seen = workspace.launch("exec", *arguments, "--", "bash", "-c", "python -W error::RuntimeWarning script.py").stdout
    assert json.loads(seen) == {"untouched": True, "dtypes": [dtype], "attention": attention, "mesh": mesh}


@pytest.fixture(scope="module")
def int4_model(tmp_path_factory, tiny_folder):
    with Workspace(tmp_path_factory.mktemp("int4")) as workspace:
        steps = {
            "import": {"lane": "model.import", "with": {"model": str(tiny_folder)}},
            "rtn": {"lane": "quantize", "with": {"model": "${output:import}", "method": "rtn"}},
        }
        return (
            workspace.json("run", workspace.write("spec.yaml", json.dumps({"steps": steps})))["tasks"][1]["output"]
            + "/model"
        )


def test_lalamo_chat_runs_in_float32_with_xla_attention(workspace, int4_model):
    """Read from the programs that JAX compiled. Without the rules they ask for what a T4 lacks."""

    def chat(*options):
        dump = workspace.path / f"dump{len(options)}"
        workspace.env["JAX_DUMP_IR_TO"] = str(dump)
        result = workspace.launch(
            "exec", *options, "--", "lalamo", "chat", int4_model, "--message", "Hi", "--max-tokens", "4"
        )
        asks_for_bf16 = any("lhs_precision_type = bf16" in path.read_text() for path in dump.glob("*.mlir"))
        return bool(result.stdout.strip()), asks_for_bf16, "Pallas" in result.stderr

    assert chat() == (True, True, True)
    assert chat("--gpu", "t4") == (True, False, False)


def test_the_batch_schedulers_cache_follows_the_activations(workspace, int4_model):
    workspace.write(
        "script.py",
        BATCHED_GENERATION.replace("    model = ", "    jax.set_mesh(ShardingConfig.replicated().mesh)\n    model = "),
    )
    assert workspace.launch("exec", "--gpu", "t4", "python", "script.py", int4_model).stdout == "3\n"


def test_pytorchs_settings_are_read_back_in_an_environment_without_the_launcher(workspace, torch_python):
    workspace.write("script.py", TORCH_REPORT)

    def report(settings, card, *command):
        spec = workspace.write("spec.yaml", json.dumps({"rewrites": {"torch": settings}}))
        return [
            json.loads(line)
            for line in workspace.launch(
                "exec", "--gpu", card, "--spec", spec, *command, "script.py"
            ).stdout.splitlines()
        ]

    (defaults,) = report({}, "h100", torch_python)
    flipped = {name: not value for name, value in defaults.items()} | {"math_attention": True}
    # Through a file, since a TCP store would listen beyond loopback.
    workspace.env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    meeting = [
        "--rdzv-backend=c10d",
        "--rdzv-conf=store_type=file",
        f"--rdzv-endpoint={workspace.path}/meeting",
        "--local-addr=127.0.0.1",
    ]
    torchrun = [torch_python.with_name("torchrun"), "--nproc-per-node=2", *meeting]
    assert report(flipped, "h100", *torchrun) == [flipped] * 2
    asked = {"matmul_tf32": True, "flash_attention": True, "math_attention": False, "blas": "cublaslt"}
    assert report(asked, "t4", torch_python) == [defaults | {"flash_attention": False, "math_attention": False}]


def test_tritons_allocator_is_there_in_every_thread_and_the_programs_own_wins(workspace, old_jax_python):
    script = """
        import triton
        from concurrent.futures import ThreadPoolExecutor
        from triton.runtime import _allocation
        print(ThreadPoolExecutor().submit(_allocation._allocator.get).result().__module__)
        triton.set_allocator(print)
        print(_allocation._allocator.get().__module__)
    """
    workspace.write("script.py", script)
    for card, module in (("h100", "triton.runtime._allocation"), ("b200", "_launch_hooks.for_triton")):
        assert workspace.launch("exec", "--gpu", card, old_jax_python, "script.py").stdout.split() == [
            module,
            "builtins",
        ]


def test_uv_run_gets_its_own_environments_plan_and_the_hooks(workspace, old_jax_python):
    workspace.write("pyproject.toml", "[project]\nname = 'mine'\nversion = '1'\nrequires-python = '>=3.12'\n")
    (workspace.path / ".venv").symlink_to(old_jax_python.parent.parent)
    workspace.env.pop("VIRTUAL_ENV", None)
    workspace.write(
        "script.py",
        "import os; os.environ['XLA_FLAGS'] = ''; import jax; jax.devices(); print(os.environ['XLA_FLAGS'])",
    )
    assert "-nvptx-allow-ftz-atomics" in workspace.launch("exec", UV, "run", "--no-sync", "script.py").stdout


def test_the_programs_own_sitecustomize_runs_once_also_under_two_launches(workspace):
    workspace.write("site/sitecustomize.py", "MINE = 'mine'")
    shutil.copytree(ROOT / "launcher/hooks", workspace.path / "other-hooks")
    workspace.env["PYTHONPATH"] = "other-hooks:site"
    script = "import sys; print(sys.modules['sitecustomize'].MINE, sum('_Finder' in repr(f) for f in sys.meta_path))"
    result = workspace.launch("exec", "--gpu", "t4", *LAUNCH, "exec", "--gpu", "t4", "python", "-c", script)
    assert result.stdout == "mine 1\n"


@pytest.mark.parametrize(
    ("modules", "problem"),
    [
        (["embedding", "decoder", "token_mixer"], "has no attribute"),
        (["decoder", "token_mixer"], "no module lalamo.modules.embedding"),
    ],
)
def test_a_missing_target_fails_the_job_even_behind_a_guarded_import(workspace, modules, problem):
    for name in ("__init__", "modules/__init__", *(f"modules/{module}" for module in modules)):
        workspace.write(f"lalamo/{name}.py", "")
    workspace.write("script.py", "try:\n    import lalamo.modules.embedding\nexcept BaseException:\n    pass")
    shown = workspace.launch("exec", "--gpu", "t4", "python", "script.py", status=1).stderr
    assert "cannot apply the rewrite lalamo.activation_dtype" in shown and problem in shown
