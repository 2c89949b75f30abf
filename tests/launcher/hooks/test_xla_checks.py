"""XLA_FLAGS and the platform, checked by real jaxlibs before the start and in the child."""

import pytest
from workspaces import T4

ATOMICS = "-nvptx-allow-ftz-atomics"
COMPILE = "import jax; print(jax.jit(lambda x: x.at[0].add(2))(jax.numpy.ones(1))[0])"
PARSED = f"from jaxlib import xla_client; print(b'{ATOMICS}' in xla_client.CompileOptions().SerializeAsString())"


def test_scatter_atomics_are_applied_on_jaxlib_0_11_0(workspace, old_jax_python):
    result = workspace.launch("exec", "--gpu", "h100", "--", old_jax_python, "-c", f"{COMPILE}; {PARSED}")
    assert result.stdout.split() == ["3.0", "True"] and "scatter-atomics" in result.stderr


def test_scatter_atomics_are_left_out_on_the_current_jaxlib_where_they_are_fatal(workspace):
    workspace.fake_packages(jax_cuda13_plugin="0.12.1")
    assert workspace.launch("exec", "--gpu", "h100", "python", "-c", f"{COMPILE}; {PARSED}").stdout.split() == [
        "3.0",
        "False",
    ]
    workspace.env["XLA_FLAGS"] = f"--xla_backend_extra_options={ATOMICS}"
    message = workspace.launch("exec", "python", "-c", "", status=2).stderr
    assert f"Unknown command line argument '{ATOMICS}'" in message


def test_a_child_with_another_jax_than_was_planned_for_says_so(workspace, old_jax_python):
    message = workspace.launch("exec", "--python", old_jax_python, "python", "-c", COMPILE, status=1).stderr
    assert "planned for jax 0.11.0" in message


@pytest.mark.parametrize(
    ("inherited", "written", "parts"),
    [
        (
            None,
            "env: {XLA_FLAGS: --xla_gpu_graph_level=0}",
            ["spec.yaml:2: env.XLA_FLAGS", "Unknown flag", "xla_gpu_graph_level"],
        ),
        ("--xla_gpu_autotune_level=abc", "env: {XLA_FLAGS: --xla_gpu_ftz}", ["in the environment", "value abc"]),
        ("--xla_gpu_ftz", "env: {XLA_FLAGS: --xla_gpu_enable_command_buffer=NOPE}", ["spec.yaml:2", "NOPE"]),
        (None, "rules: {add: {mine: {why: x, xla_flags: --xla_nope=1}}}", ["the rule 'mine'", "xla_nope"]),
        (None, "env: {XLA_FLAGS: --xla_gpu_autotune_level 2}", ["spec.yaml:2", "'2' is not a flag"]),
    ],
)
def test_a_bad_flag_is_caught_before_anything_is_queued(workspace, inherited, written, parts):
    workspace.write("spec.yaml", "steps: {a: {command: [bash, -c, python a.py]}}\n" + written)
    workspace.env |= {"XLA_FLAGS": inherited, "TF_CPP_MIN_LOG_LEVEL": "3"} if inherited else {}
    message = workspace.launch("run", "spec.yaml", status=2).stderr
    assert [part for part in parts if part not in message] == [], message
    assert not (workspace.path / ".launch").exists()


def test_a_script_that_assigns_xla_flags_keeps_its_own_and_the_rules(workspace, old_jax_python):
    script = f"import os; os.environ['XLA_FLAGS'] = '--xla_force_host_platform_device_count=3'; import jax; print(len(jax.devices())); {PARSED}"
    result = workspace.launch("exec", old_jax_python, "-c", script)
    assert result.stdout.split() == ["3", "True"] and "put back" in result.stderr


def test_flags_that_came_too_late_fail_the_job(workspace):
    script = f"import os; os.environ['XLA_FLAGS'] = ''; {PARSED}; {COMPILE}"
    assert "did not take effect" in workspace.launch("exec", "--gpu", "t4", "python", "-c", script, status=1).stderr


def test_a_job_planned_for_a_gpu_does_not_run_on_cpu(workspace):
    # A mask that names no real card keeps this true on a machine that has one.
    workspace.fake_gpus(T4)
    workspace.env["CUDA_VISIBLE_DEVICES"] = "GPU-0abc"
    workspace.write("spec.yaml", f"steps: {{a: {{command: [python, -c, '{COMPILE}']}}}}")
    (task,) = workspace.json("run", "spec.yaml", "--gpu", "t4", status=1)["tasks"]
    assert task["diagnosis"]["id"] == "cpu-fallback"
    on_purpose = "import jax; jax.config.update('jax_platforms', 'cpu'); " + COMPILE
    assert workspace.launch("exec", "python", "-c", on_purpose).stdout == "3.0\n"
