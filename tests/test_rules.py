from dataclasses import replace

import pytest

from launcher.errors import LaunchError
from launcher.hardware.device import Device
from launcher.hardware.target import Target
from launcher.rules.builtin import RULES
from launcher.rules.engine import make_plan, plan_here
from launcher.spec.schema import Options
from launcher.typed import structure

NO_TRITON = "--xla_gpu_enable_triton_gemm=false"


def target(*archs):
    cards = tuple(Device(name=f"card {arch}", arch=arch, memory_mib=1) for arch in archs)
    return Target(cards=cards, device_count=len(cards), on_gpu=True)


def plan(*archs, inherited=None, **options):
    return make_plan(structure(Options, options), target(*archs), inherited or {})


@pytest.mark.parametrize(
    ("arch", "attention", "dtype", "flags"),
    [
        ("6.0", "xla", "float32", NO_TRITON),
        ("7.5", "xla", "float32", NO_TRITON),
        ("8.0", None, None, None),
        ("9.0", None, None, None),
        ("10.3", None, None, None),
        ("12.0", "xla", None, None),
        ("12.1", "xla", None, None),
        ("13.0", None, None, None),
    ],
)
def test_by_capability(arch, attention, dtype, flags):
    made = plan(arch)
    assert made.rewrites.get("lalamo.attention") == attention
    assert made.rewrites.get("lalamo.activation_dtype") == dtype
    assert made.env.get("XLA_FLAGS") == flags


def test_the_weakest_card_decides():
    assert plan("9.0", "7.5").rewrites["lalamo.activation_dtype"] == "float32"


@pytest.mark.parametrize(
    ("arch", "asked", "attention"),
    [("7.5", " Pallas ", "pallas"), ("9.0", "XLA", "xla"), ("7.5", "flash", "xla"), ("9.0", "flash", None)],
)
def test_uzu_attention_impl(arch, asked, attention):
    for made in (plan(arch, inherited={"UZU_ATTENTION_IMPL": asked}), plan(arch, env={"UZU_ATTENTION_IMPL": asked})):
        assert made.rewrites.get("lalamo.attention") == attention


def test_explicit_bfloat16_is_refused_below_ampere_only():
    options = {"rewrites": {"lalamo": {"activation_dtype": "bfloat16"}}}
    (refusal,) = plan("7.5", **options).refusals
    assert "changing attention does not help" in refusal.why
    assert plan("8.0", **options).refusals == ()


def test_the_users_settings_win():
    own = "--xla_gpu_enable_triton_gemm=true"
    made = plan("7.5", env={"XLA_FLAGS": own, "JAX_PLATFORMS": "cuda"}, rewrites={"lalamo": {"attention": "pallas"}})
    assert (made.env["XLA_FLAGS"], made.env["JAX_PLATFORMS"], made.rewrites["lalamo.attention"]) == (
        own,
        "cuda",
        "pallas",
    )
    assert plan("7.5", inherited={"XLA_FLAGS": own}).env["XLA_FLAGS"] == own


def test_flags_from_the_rule_the_environment_and_the_spec_all_survive(tmp_path):
    (tmp_path / "flags").write_text("--xla_a=1\n--xla_b=1\n")
    options = structure(Options, {"env": {"XLA_FLAGS": "--xla_b=2"}})
    made = plan_here(options, target("7.5"), {"XLA_FLAGS": str(tmp_path / "flags")})
    assert made.env["XLA_FLAGS"] == f"{NO_TRITON} --xla_a=1 --xla_b=2"


def test_a_stray_word_in_inherited_flags_blames_the_environment():
    with pytest.raises(LaunchError, match="XLA_FLAGS in the environment: 'oops'"):
        plan("9.0", inherited={"XLA_FLAGS": "--xla_a oops"})


def test_the_mesh_needs_more_than_one_device():
    assert "jax.mesh" not in plan("9.0", resources={"parallel": "tensor"}).rewrites
    assert plan("9.0", "9.0", resources={"parallel": "tensor"}).rewrites == {"jax.mesh": "tensor"}


@pytest.mark.parametrize("rule", RULES)
def test_every_rule_can_be_turned_off(rule):
    on_cpu = replace(target("7.5", "7.5"), on_gpu=False, cpu_fallback=True)
    everything, without = (
        make_plan(structure(Options, {"rules": {"disable": off}}), on_cpu, {}) for off in ([], [rule])
    )
    assert [reason.id for reason in without.rules] == [other for other in RULES if other != rule]
    assert len(without.env) + len(without.rewrites) < len(everything.env) + len(everything.rewrites)
