"""JAX devices for a card that this machine does not have, so that XLA can compile for it."""

from collections.abc import Sequence
from functools import cache
from importlib import import_module

from ..hardware.device import Device

# XLA's description of a card. The figures that the catalog lacks affect only XLA's cost model, not what compiles.
_TARGET_CONFIG = """
platform_name: "CUDA"
device_description_str: "{name}"
dnn_version_info {{ major: 9 minor: 12 }}
runtime_version {{ major: {cuda} }}
gpu_device_info {{
  name: "{name}"
  cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
  core_count: {multiprocessors}
  device_memory_size: {memory}
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: {shared}
  shared_memory_per_core: {shared_per_core}
  threads_per_block_limit: 1024
  threads_per_core_limit: {threads}
  threads_per_warp: 32
  fpus_per_core: {units}
  registers_per_core_limit: 65536
  registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  memory_bandwidth: {bandwidth}
  l2_cache_size: 41943040
  clock_rate_ghz: 1.6
}}
"""


def _target_config(card: Device, cuda: int) -> str:
    major, minor = card.capability or (0, 0)
    multiprocessors, shared = card.multiprocessors or 108, card.shared_memory or 49152
    return _TARGET_CONFIG.format(
        name="".join(letter for letter in card.name if letter.isascii() and (letter.isalnum() or letter in " -")),
        cuda=cuda,
        major=major,
        minor=minor,
        features="feature_extension: ACCELERATED_FEATURES" if major >= 9 else "",
        multiprocessors=multiprocessors,
        memory=(card.memory_mib or 65536) * 2**20,
        shared=shared,
        shared_per_core=shared + 1024 * (major >= 8),
        threads=1024 if (major, minor) == (7, 5) else 2048 if major <= 10 and minor in (0, 3) else 1536,
        units=128 if (major, minor) > (8, 0) else 64,
        bandwidth=multiprocessors * 15 * 10**9,
    )


@cache
def absent_devices(card: Device, count: int, cuda: int) -> Sequence[object]:
    """Returns `count` compile-only devices. `cuda` is the major version of the CUDA compiler.

    Libraries choose their kernels by asking JAX for its GPUs, so JAX is patched to answer with these from now on.
    """
    # JAX is imported only now, after the lane has imported its own libraries.
    jax, topologies = import_module("jax"), import_module("jax.experimental.topologies")
    config = _target_config(card, cuda)
    topology = topologies.get_topology_desc("card", "cuda", target_config=config, topology=f"1x1x{count}")
    absent: Sequence[object] = topology.devices
    real_devices = jax.devices
    vars(jax)["devices"] = lambda backend=None: absent if backend in ("gpu", "cuda") else real_devices(backend)
    # Without this, Mosaic GPU would lower every kernel for Hopper.
    vars(import_module("jax.extend.backend"))["get_default_device"] = lambda: absent[0]
    return absent
