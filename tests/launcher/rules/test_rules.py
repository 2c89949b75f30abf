"""Each rule on both sides of its boundary, and how rules meet the user's settings and each other."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.base.errors import LaunchError
from launcher.base.typed import structure
from launcher.hardware.catalog import find_cards
from launcher.hardware.device import Device, Vendor
from launcher.hardware.target import Target
from launcher.rules.engine import make_plan
from launcher.rules.here import plan_here
from launcher.rules.registry import RULES
from launcher.software.interpreter import Interpreter
from launcher.software.packages import Software, normalized
from launcher.software.toolkit import Toolkit
from launcher.spec.schema import Options

NO_TRITON = "--xla_gpu_enable_triton_gemm=false"
ATOMICS = "--xla_backend_extra_options=-nvptx-allow-ftz-atomics"
CUDA12, CUDA13 = {"jax_cuda12_plugin": "1"}, {"jax_cuda13_plugin": "1"}
TMA = {"FLA_USE_TMA": "1"}
SHADOWED = {"inherited": {"LD_LIBRARY_PATH": "/driver:/cuda"}, "cuda": Toolkit(shadowing=("/cuda",))}


def target(cards, driver=None, on_gpu=True):
    """`cards` are names or architectures, with spaces between them."""
    devices = [
        known[0].device
        if (known := find_cards(name))
        else Device(name=name, vendor=Vendor.AMD if "gfx" in name else Vendor.NVIDIA, arch=name, memory_mib=1)
        for name in cards.split()
    ]
    devices = tuple(replace(device, driver=driver) for device in devices)
    return Target(cards=devices, device_count=len(devices), on_gpu=on_gpu, cpu_fallback=not on_gpu)


def plan(
    cards="9.0",
    *,
    inherited=None,
    packages=None,
    cuda=None,
    driver=None,
    on_gpu=True,
    program="python",
    isolated_by=None,
    guessed=False,
    share=1,
    environment=None,
    **options,
):
    software = Software(
        python=Interpreter(path="/env/bin/python", program=program, isolated_by=isolated_by),
        guessed=guessed,
        packages={normalized(name): version for name, version in (packages or {}).items()},
        cuda=cuda or Toolkit(),
        environment=environment,
    )
    # With no cards, it is the target of `launch exec` on a machine where the probes find none.
    chosen = replace(target(cards, driver, on_gpu), share=share) if cards else Target(unrestricted=True)
    return make_plan(structure(Options, options), chosen, software, inherited or {})


def outcome(made, rule):
    kinds = [(made.refusals, "refuses"), (made.warnings, "warns"), (made.rules, None)]
    return next(
        (kind or " ".join(reason.changes) for reasons, kind in kinds for reason in reasons if reason.id == rule), None
    )


def jax(version, **others):
    return {"packages": {"jax": version, "jaxlib": version, **CUDA13, **others}}


def triton(version, **others):
    return {"packages": {"triton": version, **others}}


def torch(**settings):
    return {"rewrites": {"torch": settings}}


# A rule, a situation, what the rule does there, and changes to the situation that each put it outside.
BOUNDARIES = [
    ("attention", {"cards": "7.5"}, "lalamo.attention = xla", [{"cards": "8.0"}, {"cards": "gfx942"}]),
    ("attention", {"cards": "12.0"}, "lalamo.attention = xla", [{"cards": "10.3"}, {"cards": "11.0"}]),
    ("attention", {"cards": "10.0", "packages": {"jax": "0.12.1"}}, "lalamo.attention = xla", [{"cards": "9.0"}, {"packages": {"jax": "0.11.2"}}]),
    ("attention", {"cards": "9.0 12.1"}, "lalamo.attention = xla", [{"cards": "13.0"}]),
    ("attention", {"env": {"UZU_ATTENTION_IMPL": "XLA"}}, "lalamo.attention = xla", [{"env": {"UZU_ATTENTION_IMPL": "flash"}}]),
    ("attention", {"cards": "7.5", "inherited": {"UZU_ATTENTION_IMPL": " Pallas "}}, "lalamo.attention = pallas", [{"rewrites": {"lalamo.attention": "xla"}}]),
    ("activations", {"cards": "9.0 7.5"}, "lalamo.activation_dtype = float32", [{"cards": "8.0"}, {"cards": "gfx90a"}]),
    ("activations", {"cards": "7.5", "rewrites": {"lalamo.activation_dtype": "bfloat16"}}, "refuses", [{"cards": "8.0"}]),
    ("fused-attention", {"cards": "8.0", "program": "launcher"}, "lanes.attention = cudnn", [{"cards": "7.5"}, {"cards": "10.0"}, {"cards": "gfx942"}, {"cards": "9.0 9.0"}, {"on_gpu": False}, {"program": "python"}, {"rewrites": {"lanes.attention": "xla"}}]),
    ("rounding-kernel", {"cards": "9.0 9.0", "program": "launcher"}, "lanes.kernels = pallas", [{"cards": "8.9"}, {"cards": "9.0 10.0"}, {"on_gpu": False}, {"program": "python"}, {"rewrites": {"lanes.kernels": "xla"}}]),
    ("mesh", {"cards": "9.0 9.0", "resources": {"parallel": "tensor"}}, "jax.mesh = tensor", [{"cards": "9.0"}]),
    ("load-in-mesh", {"program": "lalamo", "packages": {"lalamo": "0.17.0"}}, "lalamo.load_in_mesh = true", [{"program": "python"}, {"packages": {"lalamo": "0.17.1"}}]),
    ("platform", {}, "JAX_PLATFORMS=cuda,cpu", [{"cards": "max-1550"}, {"inherited": {"JAX_PLATFORMS": "cuda"}}]),
    ("platform", {"cards": "mi300x", "inherited": {"JAX_PLATFORMS": ""}}, "JAX_PLATFORMS=rocm,cpu", [{"cards": "ascend-910b"}]),
    ("platform", {"inherited": {"JAX_PLATFORMS": "cpu"}}, "warns", [{"inherited": {"JAX_PLATFORMS": "cuda,cpu"}}]),
    ("platform", {"cards": "t4 t4", "on_gpu": False}, "JAX_PLATFORMS=cpu JAX_NUM_CPU_DEVICES=2", []),
    ("no-card", {"cards": "", "packages": CUDA13}, "JAX_PLATFORMS=cpu", [{"cards": "t4"}, {"packages": {}}, {"inherited": {"JAX_PLATFORMS": "cuda"}}]),
    ("no-card", {"cards": "", "packages": CUDA12, "inherited": {"JAX_PLATFORMS": ""}}, "JAX_PLATFORMS=cpu", [{"env": {"JAX_PLATFORMS": ""}}]),
    ("no-card", {"cards": "", "packages": CUDA12 | {"libtpu": "1"}}, "JAX_SKIP_CUDA_CONSTRAINTS_CHECK=1", [{"packages": {"libtpu": "1"}}]),
    ("no-card", {"cards": "", "packages": CUDA13, "inherited": {"PJRT_NAMES_AND_LIBRARY_PATHS": "npu:/npu.so"}}, "JAX_SKIP_CUDA_CONSTRAINTS_CHECK=1", []),
    ("distributed", {"program": "launcher", "resources": {"nodes": 2}}, "jax.distributed = true", [{"program": "python"}, {"resources": {}}]),
    ("distributed", {"program": "launcher", "resources": {"nodes": 2}, "on_gpu": False}, "JAX_ENABLE_COMPILATION_CACHE=false jax.distributed = true", [{"resources": {}}]),
    ("huge-pages", {"on_gpu": False}, "GLIBC_TUNABLES=glibc.malloc.hugetlb=1", [{"on_gpu": True}]),
    ("triton-gemm", {"cards": "7.5"}, NO_TRITON, [{"cards": "8.0"}, {"env": {"XLA_FLAGS": "--xla_gpu_enable_triton_gemm"}}]),
    ("triton-gemm", {"cards": "9.0", "program": "launcher"}, NO_TRITON, [{"cards": "8.9"}, {"cards": "10.0"}, {"program": "python"}, {"on_gpu": False}]),
    ("no-autotuning", {"cards": "9.0", "program": "launcher"}, "--xla_gpu_autotune_level=0", [{"cards": "8.9"}, {"cards": "10.0"}, {"program": "python"}, {"on_gpu": False}, {"env": {"XLA_FLAGS": "--xla_gpu_autotune_level=2"}}]),
    ("scatter-atomics", jax("0.10.2"), ATOMICS, [jax("0.10.1"), {"packages": {"jax": "0.10.2"}}, {"inherited": {"XLA_FLAGS": ATOMICS}}]),
    ("scatter-atomics", jax("0.11.0"), ATOMICS, [jax("0.11.1"), jax("0.11.1.dev1"), jax("0.11.0", jaxlib="0.12.1"), {"env": {"XLA_FLAGS": "--xla_gpu_ftz=True"}}]),
    ("scatter-atomics", {"packages": {"jax": "0.11", **CUDA12}, "env": {"XLA_FLAGS": "--xla_gpu_ftz=false"}}, ATOMICS, [{"env": {"XLA_FLAGS": "--xla_gpu_ftz"}}]),
    ("custom-kernel-fusion", {"cards": "7.0", "packages": {"alphafold3": "3"}}, "--xla_disable_hlo_passes=custom-kernel-fusion-rewriter", [{"cards": "6.0"}, {"cards": "8.0"}, {"packages": {}}]),
    ("shard-autotuning", jax("0.4.31") | {"resources": {"nodes": 2}}, "--xla_gpu_shard_autotuning=false", [jax("0.4.32"), {"resources": {}}]),
    ("unified-memory", {"cards": "gb10"}, "XLA_PYTHON_CLIENT_MEM_FRACTION=0.5", [{"cards": "gh200"}, {"cards": "mi250x"}, {"env": {"XLA_CLIENT_MEM_FRACTION": ".3"}}]),
    ("memory-fraction", {"inherited": {"XLA_CLIENT_MEM_FRACTION": ".3"}}, "XLA_PYTHON_CLIENT_MEM_FRACTION=''", [{"inherited": {}}]),
    ("rocm-allocator", {"cards": "mi300x"}, "XLA_PYTHON_CLIENT_ALLOCATOR=default", [{"cards": "h100"}]),
    ("peer-to-peer", {"cards": "4090 4090"}, "NCCL_P2P_DISABLE=1", [{"cards": "4090"}, {"cards": "l40s l40s"}]),
    ("rocm-masks", {"cards": "mi300x mi300x", "inherited": {"HIP_VISIBLE_DEVICES": "2,3"}}, "HIP_VISIBLE_DEVICES=0,1", [{"inherited": {}}, {"cards": "t4"}]),
    ("shared-memory", {"cards": "h100 5090", "resources": {"shared_memory": "ampere"}}, "refuses", [{"cards": "a100"}, {"resources": {"shared_memory": "ada"}}]),
    ("shared-memory", {"cards": "l4", "resources": {"shared_memory": "default"}}, "refuses", [{"resources": {"shared_memory": 101376}}]),
    ("shared-memory", {"cards": "14.0", "resources": {"shared_memory": "hopper"}}, "warns", [{"cards": "h200"}]),
    ("card-share", {"cards": "t4", "share": 0.25}, "XLA_PYTHON_CLIENT_MEM_FRACTION=0.2171", [{"share": 1}]),
    ("card-share", {"cards": "t4", "share": 0.01}, "refuses", []),
    ("other-python", {"environment": "/other"}, "warns", [{"environment": "/env"}, {"environment": None}]),
    ("isolated-python", {"cards": "7.5", "isolated_by": "python -I"}, "refuses", [{"cards": "9.0"}, {"isolated_by": None}]),
    ("cuda-plugin", jax("0.12.2", jax_cuda13_plugin="0.12.1") | {"program": "launcher", "driver": "580.65"}, "refuses", [jax("0.12.1", jax_cuda13_plugin="0.12.1"), {"packages": {"jaxlib": "0.12.2"}}]),
    ("cuda-plugin", jax("0.12.2") | {"program": "launcher"}, "warns", []),
    ("cuda-plugin", jax("0.12.0.1", jax_cuda13_plugin="0.12.0.1", jax_cuda13_pjrt="0.12.0") | {"driver": "580.65"}, "warns", [jax("0.12.0.dev1", jax_cuda13_plugin="0.12")]),
    ("cuda-plugin", jax("1", jax_cuda12_plugin="0.12.1") | {"program": "launcher", "on_gpu": False}, "warns", [jax("1", **CUDA12)]),
    ("cuda-card", {"cards": "7.0", "packages": CUDA13, "program": "launcher"}, "refuses", [{"cards": "7.5"}, {"packages": CUDA12}, {"on_gpu": False}]),
    ("cuda-driver", {"driver": "575.57.08", "packages": CUDA13, "program": "launcher"}, "refuses", [{"driver": "580.65"}, {"packages": CUDA12}, {"env": {"LD_LIBRARY_PATH": "/cuda/compat"}}]),
    ("cuda-driver", {"driver": "520.61.05", "packages": CUDA12}, "warns", [{"driver": "525.60.13"}, {"driver": None}]),
    ("old-ptxas", {"cards": "12.1", "packages": CUDA12 | {"nvidia_cuda_nvcc_cu12": "12.8.93"}}, "warns", [{"cards": "12.0"}, {"packages": CUDA12 | {"nvidia_cuda_nvcc_cu12": "12.9.0"}}]),
    ("cudnn-version", {"cards": "7.0", "packages": {"nvidia_cudnn_cu12": "9.11.0.98"}}, "warns", [{"cards": "7.5"}, {"cards": "10.3"}]),
    ("cudnn-version", {"cards": "10.3", "packages": {"nvidia_cudnn_cu12": "9.10.2"}}, "warns", [{"cards": "7.0"}, {"cards": "10.0"}]),
    ("library-path", SHADOWED, "LD_LIBRARY_PATH=/driver", [{"cuda": None}, {"guessed": True}, {"env": SHADOWED["inherited"]}]),
    ("library-path", SHADOWED | {"cuda": Toolkit(shadowing=("/cuda",), needed=("/cuda",))}, "warns", [{"on_gpu": False}]),
    ("torch-switches", {"cards": "7.5"} | torch(matmul_tf32=True, flash_attention=True), "torch.matmul_tf32 = false torch.flash_attention = false", [{"cards": "8.0"}, torch(matmul_tf32=False)]),
    ("torch-switches", {"cards": "mi300x"} | torch(cudnn_attention=True), "torch.cudnn_attention = false", [{"cards": "h100"}]),
    ("torch-switches", {"cards": "7.5"} | torch(math_attention=False, memory_efficient_attention=False), "refuses", [{"cards": "8.0"}]),
    ("torch-libraries", torch(blas="ck"), "refuses", [{"cards": "mi300x"}, torch(blas="cublaslt")]),
    ("torch-libraries", {"cards": "max-1550"} | torch(linalg="magma"), "refuses", [{"cards": "t4"}]),
    ("torch-libraries", {"on_gpu": False} | torch(blas="cublaslt"), "torch.blas = unset", [{"on_gpu": True}]),
    ("tf32", {"cards": "7.5"}, "TRITON_F32_DEFAULT=ieee", [{"cards": "8.0"}, {"cards": "gfx942"}]),
    ("tma", {"cards": "8.9", "env": TMA} | triton("3.3.0"), "warns", [{"cards": "9.0"}, {"cards": "gfx1250"}, {"env": {}}]),
    ("tma", {"env": TMA} | triton("3.2.0"), "warns", [triton("3.3.0")]),
    ("triton-allocator", {"env": TMA} | triton("3.6.0"), "triton.allocator = true", [{"env": {}}, {"cards": "8.9"}, triton("3.2.0")]),
    ("triton-allocator", {"cards": "10.0"}, "triton.allocator = true", [{"cards": "11.0"}, triton("3.2.0"), {"rewrites": {"triton.allocator": False}}]),
    ("triton-ptxas", {"cards": "12.1", "cuda": Toolkit(ptxas13="/ptxas")} | triton("3.5.0"), "TRITON_PTXAS_PATH=/ptxas", [{"cards": "12.0"}, triton("3.5.1")]),
    ("triton-ptxas", {"cards": "12.1"} | triton("3.5.0"), "warns", [{"env": {"TRITON_PTXAS_PATH": "/mine"}}]),
    ("autotune-cache", triton("3.3.1", fla_core="1"), "FLA_CACHE_RESULTS=0", [triton("3.4.0", fla_core="1"), triton("3.3.1")]),
    ("tilelang", {"packages": {"tilelang": "1"}}, "FLA_TILELANG=0", [{"cuda": Toolkit(nvcc="/nvcc")}, {"packages": {}}]),
    ("gated-backward", triton("3.7.0", fla_core="1", tilelang="1"), "warns", [triton("3.7.1", fla_core="1"), triton("3.3.1", fla_core="1"), {"cards": "10.0"}, {"cuda": Toolkit(nvcc="/nvcc")}]),
]  # fmt: skip


@pytest.mark.parametrize(("rule", "inside", "does", "outside"), BOUNDARIES, ids=[row[0] for row in BOUNDARIES])
def test_a_rule_on_both_sides_of_its_boundary(rule, inside, does, outside):
    assert outcome(plan(**inside), rule) == does
    assert [outcome(plan(**inside | change), rule) for change in outside] == [None] * len(outside)
    assert outcome(plan(**inside, rules={"disable": [rule]}), rule) is None


def test_every_rule_has_a_boundary_test_and_a_source():
    assert {rule for rule, _, _, outside in BOUNDARIES if outside} == set(RULES)
    assert all(rule.source.startswith("https://") for rule in RULES.values())


def test_a_plan_holds_what_its_rules_set():
    made = plan("7.5", **jax("0.11.0"), inherited={"XLA_FLAGS": "--xla_backend_extra_options=-mine"})
    assert made.rewrites == {"lalamo.attention": "xla", "lalamo.activation_dtype": "float32"}
    assert made.env == {
        "JAX_PLATFORMS": "cuda,cpu",
        "TRITON_F32_DEFAULT": "ieee",
        "XLA_FLAGS": f"{NO_TRITON} {ATOMICS},-mine",
    }
    assert plan("9.0").rewrites == {}


def test_refusing_bfloat16_says_that_attention_is_not_the_cause():
    (refusal,) = plan("7.5", rewrites={"lalamo.activation_dtype": "bfloat16"}).refusals
    assert "changing attention does not help" in refusal.why


@pytest.mark.parametrize("place", ["env", "inherited"])
def test_the_users_settings_win(place):
    own = {"XLA_FLAGS": "--xla_gpu_enable_triton_gemm=true", "JAX_PLATFORMS": "cuda", "TRITON_F32_DEFAULT": "tf32"}
    made = plan("7.5", **{place: own}, rewrites={"lalamo.attention": "pallas"})
    assert own | made.env == own and made.rewrites["lalamo.attention"] == "pallas"
    assert [rule.id for rule in made.rules] == ["activations"]


def test_flags_from_the_rule_the_environment_and_the_spec_all_survive(tmp_path):
    (tmp_path / "flags").write_text("--xla_a=1\n--xla_b=1\n")
    options = structure(Options, {"env": {"XLA_FLAGS": "--xla_b=2"}})
    made = plan_here(options, target("7.5"), Software(), {"XLA_FLAGS": str(tmp_path / "flags")})
    assert made.env["XLA_FLAGS"] == f"{NO_TRITON} --xla_a=1 --xla_b=2"


def test_a_stray_word_in_inherited_flags_blames_the_environment():
    with pytest.raises(LaunchError, match="XLA_FLAGS in the environment: 'oops'"):
        plan(inherited={"XLA_FLAGS": "--xla_a oops"})


def added(**rules):
    return {"rules": {"add": {name: {"why": "mine", **rule} for name, rule in rules.items()}}}


@pytest.mark.parametrize(
    ("when", "inside", "outside"),
    [
        ({"card": "a100"}, {"cards": "a100-80gb"}, {"cards": "a10"}),
        ({"card": ["l4", "t4"]}, {"cards": "h100 t4"}, {"cards": "l40s"}),
        ({"vendor": "amd", "arch": "gfx942"}, {"cards": "mi300x"}, {"cards": "mi250x"}),
        ({"family": "blackwell"}, {"cards": "gb10"}, {"cards": "h200"}),
        ({"capability": ">=8.6,<10"}, {"cards": "9.0"}, {"cards": "10.0"}),
        ({"capability": "12.*"}, {"cards": "12.1"}, {"cards": "gfx1250"}),
        ({"capability": 7.5, "memory_mib": ">12000"}, {"cards": "t4"}, {"cards": "2080ti h100"}),
        ({"multiprocessors": "<100", "shared_memory": "<102400"}, {"cards": "l4"}, {"cards": "l40s"}),
        ({"driver": "<580"}, {"driver": "575.57.08"}, {"driver": None}),
        ({"devices": ">1"}, {"cards": "t4 t4"}, {"cards": "t4"}),
        (
            {"packages": {"Flash_Attn": "<3"}},
            {"packages": {"flash-attn": "2.8.0+cu12"}},
            {"packages": {"flash-attn": "3.0"}},
        ),
        ({"packages": {"jax": "*"}}, jax("0.1"), {}),
        ({"env": {"MODE": "fast"}}, {"inherited": {"MODE": "fast"}}, {"inherited": {"MODE": "slow"}}),
    ],
)
def test_conditions_of_a_users_rule(when, inside, outside):
    rules = added(mine={"when": when, "env": {"A": "1"}})
    assert (plan(**inside, **rules).env.get("A"), plan(**outside, **rules).env.get("A")) == ("1", None)


@pytest.mark.parametrize(
    ("effect", "other", "own"),
    [
        ({"xla_flags": "--xla_gpu_enable_triton_gemm"}, "triton-gemm", {"env": {"XLA_FLAGS": NO_TRITON}}),
        ({"env": {"TRITON_F32_DEFAULT": "tf32"}}, "tf32", {"inherited": {"TRITON_F32_DEFAULT": "x"}}),
        ({"rewrites": {"lalamo.attention": "pallas"}}, "attention", {"rewrites": {"lalamo.attention": "xla"}}),
    ],
)
def test_rules_in_conflict_are_both_named_unless_the_user_decides(effect, other, own):
    with pytest.raises(LaunchError, match=f"'{other}' and 'mine' conflict"):
        plan("7.5", **added(mine=effect))
    assert outcome(plan("7.5", **added(mine=effect), **own), "mine") is None
    assert outcome(plan("7.5", rules=added(mine=effect)["rules"] | {"disable": [other]}), "mine")


def test_rules_that_agree_do_not_conflict():
    rules = added(mine={"xla_flags": "--xla_gpu_enable_triton_gemm=0 --xla_backend_extra_options=-other"})
    assert f"{ATOMICS},-other" in plan("7.5", **jax("0.11.0"), **rules).env["XLA_FLAGS"]


FLAGS = st.dictionaries(st.sampled_from(["xla_a", "xla_b", "xla_c"]), st.sampled_from("234"))


@given(FLAGS, FLAGS, FLAGS)
def test_the_spec_beats_the_environment_which_beats_a_rule(by_rule, inherited, spec):
    def text(flags):
        return " ".join(f"--{name}={value}" for name, value in flags.items())

    made = plan(
        inherited={"XLA_FLAGS": text(inherited)},
        env={"XLA_FLAGS": text(spec)},
        **added(mine={"xla_flags": text(by_rule)}),
    )
    assert sorted(made.env["XLA_FLAGS"].split()) == sorted(text(by_rule | inherited | spec).split())
