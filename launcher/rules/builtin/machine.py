"""Rules about the machine: peer-to-peer transfers, visible devices, shared memory, and the command's Python."""

from ...hardware.catalog import same_card
from ...hardware.device import Vendor
from ...hardware.probes.masks import HIP_MASKS
from ..rule import Effect, Facts, label, rule


@rule(
    when="there are several RTX 4090s",
    does="`NCCL_P2P_DISABLE=1`",
    source="https://github.com/NVIDIA/nccl-tests/issues/117",
)
def peer_to_peer(facts: Facts) -> Effect | None:
    if sum(same_card(card.name, "rtx-4090") for card in facts.target.real_cards) < 2:
        return None
    return Effect("collectives hang on the RTX 4090's peer-to-peer transfers", env={"NCCL_P2P_DISABLE": "1"})


@rule(
    when="the card is AMD's, and `HIP_VISIBLE_DEVICES` or `CUDA_VISIBLE_DEVICES` is set",
    does="renumbers that mask from 0",
    source="https://github.com/Parsl/parsl/issues/3858",
)
def rocm_masks(facts: Facts) -> Effect | None:
    masks = [name for name in HIP_MASKS if name in facts.env]
    if facts.target.vendor != Vendor.AMD or not masks:
        return None
    why = f"{masks[0]} indexes the cards that ROCR_VISIBLE_DEVICES leaves, and would hide them"
    from_zero = ",".join(map(str, range(facts.target.device_count)))
    return Effect(why, env=dict.fromkeys(masks, from_zero), overrides_user=True)


@rule(
    when="a card has less than `resources.shared_memory`",
    does="refuses",
    source="https://github.com/triton-lang/triton/issues/8182",
)
def shared_memory(facts: Facts) -> Effect | None:
    if (needed := facts.resources.shared_memory) is None:
        return None
    for card in facts.target.cards:
        if card.shared_memory is None:
            return Effect(f"the shared memory of {label(card)} is not known. Add the card to the site file.")
        if card.shared_memory < needed.bytes:
            return Effect(
                f"the job needs {needed} bytes of shared memory, and {label(card)} has {card.shared_memory}. "
                "Use another card, or smaller blocks and a lower resources.shared_memory.",
                refuses=True,
            )
    return None


@rule(
    when="there are rewrites, and the command resets `PYTHONPATH` or passes Python `-I`, `-E` or `-S`",
    does="refuses",
    source="https://docs.python.org/3/library/site.html#module-sitecustomize",
    runs_last=True,
)
def isolated_python(facts: Facts) -> Effect | None:
    python = facts.software.python
    if python is None or python.isolated_by is None or not facts.rewrites:
        return None
    return Effect(
        f"the rewrites ({', '.join(facts.rewrites)}) reach Python through PYTHONPATH, which `{python.isolated_by}` "
        "shuts out. Leave that out, or keep the old value, as in PYTHONPATH=src:$PYTHONPATH.",
        refuses=True,
    )


@rule(
    when="a step has `requirements`, and its command starts a Python that is outside their environment",
    does="warns",
    source="https://docs.python.org/3/library/venv.html#how-venvs-work",
)
def other_python(facts: Facts) -> Effect | None:
    python, environment = facts.software.python, facts.software.environment
    if python is None or environment is None or python.path.startswith(f"{environment}/"):
        return None
    return Effect(
        f"the command starts {python.path}, which does not have the step's requirements. "
        "Write `python`, or add the program's own package to them."
    )
