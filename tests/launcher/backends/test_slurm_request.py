"""What a job asks Slurm for: the partition, the cards, and the options of the site and the environment."""

import json
import os
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sites import Site, shell
from slurm_cluster import HARSH, running_cluster
from workspaces import doc_examples

from launcher.backends.slurm import access, commands, nodes
from launcher.backends.slurm.cluster import place, read_nodes
from launcher.backends.slurm.options import merge_options
from launcher.backends.slurm.settings import Settings
from launcher.backends.slurm.syntax import both, expand_hosts, parse_gres, satisfies
from launcher.base.errors import Refusal
from launcher.base.typed import structure
from launcher.spec.schema import Resources
from launcher.worker.rendezvous import past_proxies

SINFO = """
c1|cpu*|up|(null)|(null)|1-00:00:00|64|256000|idle
g1|gpu|up|gpu:nvidia_h100_80gb_hbm3:4(S:0-1),tmp:844G|ib|4:00:00|64|512000|idle
g1|long|up|gpu:nvidia_h100_80gb_hbm3:4(S:0-1),tmp:844G|ib|infinite|64|512000|idle
g2|gpu|up|gpu:nvidia_h100_80gb_hbm3_3g.40gb:4(S:2-3)|ib|4:00:00|64|512000|idle
g3|gpu|up|gpu:a100:4|a100-40g,ib|4:00:00|32|256000|idle
g4|gpu|up|gpu:a100:4|ib,a100-80g|4:00:00|32|256000|idle
g5|gpu|up|gpu:2|ib,v100|4:00:00|16|1|idle
g6|old|up|gpu:8(S:0-3)|(null)|4:00:00|16|64000|idle
g7|gpu|up|gpu:nvidia_l40:2(S:0)|(null)|4:00:00|16|64000|idle
g8|closed|inact|gpu:b200:8|(null)|4:00:00|16|64000|idle
"""


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("(null)", {}),
        ("gpu:8(S:0-3)", {"": 8}),
        ("gpu:A100:8(S:0-1),tmp:844G", {"A100": 8}),
        ("gpu:tesla:2(IDX:0,4-5),gpu:kepler:0(IDX:N/A)", {"tesla": 2}),
        ("gres/gpu:v100-32g=2", {"v100-32g": 2}),
        ("gpu_mem:80G,shard:gpu:4,mps:100", {}),
    ],
)
def test_gres(text, found):
    assert parse_gres(text) == found


@given(
    st.dictionaries(st.from_regex(r"[a-z][a-z0-9_.-]{0,12}", fullmatch=True), st.integers(1, 99)),
    st.sampled_from(["", "(S:0,2-3)"]),
)
def test_gres_round_trips(gpus, sockets):
    assert parse_gres(",".join(f"gpu:{kind}:{count}{sockets}" for kind, count in gpus.items())) == gpus


@pytest.fixture
def placed(workspace, monkeypatch):
    workspace.fake_program("sinfo", f"cat <<'END'{SINFO}END")
    workspace.fake_program("scontrol", "echo 'MaxArraySize = 1001'")
    monkeypatch.setenv("PATH", workspace.env["PATH"])

    def placed(resources, **settings):
        found = place(structure(Resources, resources), read_nodes(), structure(Settings, settings))
        return found.partition, found.gres, found.constraint

    return placed


@pytest.mark.parametrize(
    ("resources", "settings", "expected"),
    [
        ({}, {}, ("cpu", None, None)),
        ({"gpu": "h100:2"}, {}, ("gpu", "gpu:nvidia_h100_80gb_hbm3:2", None)),
        ({"gpu": "h100", "time": "5h"}, {}, ("long", "gpu:nvidia_h100_80gb_hbm3:1", None)),
        ({"gpu": "h100"}, {"partition": ["long", "gpu"]}, ("long", "gpu:nvidia_h100_80gb_hbm3:1", None)),
        ({"gpu": "h100-3g.40gb"}, {}, ("gpu", "gpu:nvidia_h100_80gb_hbm3_3g.40gb:1", None)),
        ({"gpu": "a100-80gb"}, {}, ("gpu", "gpu:a100:1", "a100-80g")),
        ({"gpu": "a100", "nodes": 2}, {}, ("gpu", "gpu:a100:1", None)),
        ({"gpu": "v100", "memory": "32G"}, {}, ("gpu", "gpu:1", "v100")),
        ({"gpu": "t4"}, {"cards": {"old": "t4"}}, ("old", "gpu:1", None)),
        ({"gpu": "l40"}, {}, ("gpu", "gpu:nvidia_l40:1", None)),
        ({"gpu": "any:8"}, {}, ("old", "gpu:8", None)),
    ],
)
def test_finding_a_card(placed, resources, settings, expected):
    assert placed(resources, **settings) == expected


@pytest.mark.parametrize(
    ("resources", "settings", "message"),
    [
        ({"gpu": "l40s", "cpu_fallback": True}, {}, "this cluster has nvidia_h100_80gb_hbm3:4 in gpu"),
        ({"gpu": "b200"}, {}, "closed: it is inactive"),
        ({"gpu": "h100:8"}, {}, "asks for h100:8"),
        ({"gpu": "t4"}, {}, "the site's `cards`"),
        ({"gpu": "a100", "cpus": 33}, {}, "at most 32 CPUs"),
        ({"gpu": "h100", "nodes": 2}, {}, "gpu: only 1 of its nodes"),
        ({"gpu": "h100"}, {"partition": "cpu"}, "have no GPUs"),
        ({}, {"partition": "gpus"}, "Did you mean 'gpu'"),
    ],
)
def test_what_the_cluster_lacks_is_refused(placed, resources, settings, message):
    with pytest.raises(Refusal, match=message):
        placed(resources, **settings)


def test_a_silent_controller_is_given_up_on(placed, workspace, monkeypatch):
    workspace.fake_program("sinfo", "exec sleep 60")
    monkeypatch.setattr(commands, "TIMEOUT_SECONDS", 0.2)
    with pytest.raises(Refusal, match="sinfo did not answer"):
        placed({})


def test_the_manuals_site_plans(placed, workspace):
    workspace.write("launch-site.yaml", doc_examples("slurm.md", "yaml")[0])
    workspace.write("spec.yaml", json.dumps({"steps": {"a": shell("true")}}))
    script = workspace.json("plan", "spec.yaml", "--on", "cluster", "--gpu", "h100")["tasks"][0]["request"]
    assert "--gres=gpu:nvidia_h100_80gb_hbm3:1" in script and "module load" in script


def row(
    name, partition="gpu", gres="(null)", features="(null)", *, up="up", limit="1-00:00:00", state="idle", mib=256000
):
    return f"{name}|{partition}|{up}|{gres}|{features}|{limit}|32|{mib}|{state}"


def place_on(rows, resources, rules="", accounting=None, **settings):
    """`accounting` has sacctmgr's answers by their format."""

    def answer(program, *words):
        if program == "sacctmgr" and accounting is None:
            raise commands.SlurmError("You are not running a supported accounting_storage plugin")
        if program == "sacctmgr":
            return accounting[words[-1].removeprefix("format=")]
        return "\n".join(["CLUSTER: main", *rows]) if program == "sinfo" else rules

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nodes, "slurm", answer)
        patch.setattr(access, "slurm", answer)
        return place(structure(Resources, resources), read_nodes(), structure(Settings, settings))


# A GRES and features, with the card's size in the braces.
DESCRIPTIONS = [
    ("gpu:a100:4", "a100_{}gb"),
    ("gpu:a100:4(S:0-1)", "a100,{}gb"),
    ("gpu:4", "ib,a100,gpu{}"),
    ("gpu:4,tmp:9G", "GPU_GEN:AMP,GPU_SKU:A100_SXM4,GPU_MEM:{}GB"),
    ("gpu:A100:4", "vram{},rack_a10"),
    ("gpu:a100:4", "gpu,hbm{}g"),
    ("gpu:4", "GPU_TYPE=A100,{}GB_VRAM"),
    ("gpu:ampere:4", "gpu_a100-{}g"),
    ("gpu:4", "a100-{},mem80gb"),
    ("gpu:nvidia_a100-sxm4-{}gb:4", "(null)"),
    ("gpu:a100_{}:2,gpu:a100_3g.20gb:4,gpu:t4:1", "ib"),
    ("gpu:nvidia_a100_{}gb_pcie:4", "a100"),
    ("(null)", "a100,gpumem_{}gb"),
]


@pytest.mark.parametrize(("gres", "features"), DESCRIPTIONS)
@pytest.mark.parametrize("size", [40, 80])
def test_each_size_is_found_however_it_is_described(gres, features, size):
    rows = [row(f"g{each}", "gpu", gres.format(each), features.format(each)) for each in (40, 80)]
    found = place_on([*rows, row("c1")], {"gpu": f"a100-{size}gb"})
    assert reached(found, [*rows, row("c1")]) == {f"g{size}"} and found.exclude is None
    assert found.target.cards[0].memory_mib == size * 1024


def reached(placement, rows):
    """The nodes that Slurm could give the job."""
    found = set()
    for name, _, _, gres, features, *_ in (each.split("|") for each in rows):
        has_type = not placement.gres or re.sub(r"\d+$", "", placement.gres) in gres
        has_features = not placement.constraint or set(placement.constraint.split("&")) <= set(features.split(","))
        if has_type and has_features and name not in (placement.exclude or "").split(","):
            found.add(name)
    return found


@given(
    st.lists(
        st.tuples(
            st.sampled_from([*DESCRIPTIONS, ("gpu:a100:4", "a100"), ("gpu:4", "(null)")]),
            st.sampled_from([40, 80]),
            st.sampled_from(["idle", "drained"]),
        ),
        max_size=5,
    ),
    st.sampled_from(DESCRIPTIONS[:-1]),
)
def test_a_request_for_80_gb_never_reaches_40(others, description):
    every = [(description, 80, "idle"), *others]
    rows = [
        row(f"n{index}-{size}", "gpu", gres.format(size), features.format(size), state=state)
        for index, ((gres, features), size, state) in enumerate(every)
    ]
    names = reached(place_on(rows, {"gpu": "a100-80gb"}), rows)
    assert names and all(name.endswith("-80") for name in names)


def test_a_card_of_unknown_size_needs_the_site_file():
    rows = [row(f"g0{index}", "gpu", "gpu:a100:4", "new" if index > 2 else "old") for index in (1, 2, 3, 4)]
    with pytest.raises(Refusal, match=r"a100-40gb or a100-80gb.*the site's `cards`"):
        place_on(rows, {"gpu": "a100-80gb"})
    assert place_on(rows, {"gpu": "a100"}).target.cards[0].memory_mib == 40960
    for cards in ({"g[03-04]": "a100-80gb"}, {"new": "a100-80gb"}, {"gpu": "a100-80gb", "g01,g02": "a100-40gb"}):
        assert reached(place_on(rows, {"gpu": "a100-80gb"}, cards=cards), rows) == {"g03", "g04"}
    assert "cards.gpus is not used" in place_on(rows, {}, cards={"gpus": "t4"}).notes[0]


@pytest.mark.parametrize(
    ("node", "cards"),
    [
        (row("g1", "gpu", "gpu:a100:4", "40gb"), {"gpu": "a100-80gb"}),
        (row("g1", "gpu", "gpu:4", "40gb"), {"gpu": "a100-80gb"}),
        (row("g1", "a100-80gb", "gpu:a100:4", "gpu40"), {}),
        (row("g1", "gpu", "gpu:a100:4", "80gb", mib=81000), {}),
        (row("g1", "gpu", "gpu:a100_10gb:4", "a100-80gb"), {}),
        (row("g1", "a100-80gb", "gpu:l40:4"), {}),
    ],
)
def test_a_misleading_name_does_not_make_a_card_larger(node, cards):
    with pytest.raises(Refusal):
        place_on([node], {"gpu": "a100-80gb"}, cards=cards)


def test_without_gres_a_job_has_its_node_to_itself_and_cpu_steps_stay_away():
    rows = [row("c1", "serial"), row("g1", "gpu*")]
    found = place_on(rows, {"gpu": "l40s:2", "cpu_fallback": True}, cards={"gpu": "l40s"})
    assert (found.partition, found.gres, found.target.on_gpu, found.options.get("exclusive")) == (
        "gpu",
        None,
        True,
        "true",
    )
    assert place_on(rows, {}, cards={"gpu": "l40s"}).partition == "serial"
    assert place_on(rows, {"gpu": "l40s", "cpu_fallback": True}).target.cpu_fallback


ACCOUNTING = {
    "DefaultAccount": "lab",
    "Account,ParentName": "lab|school\nlab|\nschool|root",
    "DefaultQOS,QOS": "low|low,high",
}


@pytest.mark.parametrize(
    ("facts", "rules", "reason"),
    [
        ({"up": "down"}, "", "it is down"),
        ({"up": "drain"}, "", "it is draining"),
        ({"up": "inact"}, "", "it is inactive"),
        *(({"state": state}, "", re.escape(state)) for state in ("drained*", "draining", "down~", "maint", "inval")),
        ({"mib": 4000}, "", "at most 4000 MiB"),
        ({}, "MaxMemPerNode=2000", "at most 2000 MiB"),
        ({}, "MaxCPUsPerNode=2", "at most 2 CPUs"),
        ({}, "MinNodes=2", "at least 2 nodes"),
        ({}, "AllowAccounts=owners", "only for the accounts owners"),
        ({}, "DenyAccounts=school", "closed to the accounts school"),
        ({}, "AllowQos=high", "only for the QoS high"),
        ({}, "DenyQos=low", "closed to the QoS low"),
        ({}, "AllowGroups=no-such-group", "only for the groups"),
        ({}, "RootOnly=YES", "only for root"),
        ({}, "ReqResv=YES", "needs a reservation"),
    ],
)
def test_a_partition_that_cannot_run_the_job_is_passed_over_with_its_reason(monkeypatch, facts, rules, reason):
    monkeypatch.setattr(os, "getuid", lambda: 1000)
    rows = [row("g1", "first*", "gpu:t4:1", **facts), row("g2", "second", "gpu:t4:1", state="allocated")]
    job = ({"gpu": "t4", "cpus": 4, "memory": "8G"}, f"PartitionName=first {rules}", ACCOUNTING)
    assert place_on(rows, *job).partition == "second"
    with pytest.raises(Refusal, match=f"first: .*{reason}"):
        place_on(rows[:1], *job)


def test_the_default_partition_is_preferred_where_it_is_known_to_be_open():
    rows, rules = [row("c1", "a"), row("c2", "b*", state="idle~")], "PartitionName=b AllowAccounts=school AllowQos=low"
    assert place_on(rows, {}, rules, ACCOUNTING).partition == "b"
    assert place_on(rows, {}, rules).partition == "a"
    assert place_on(rows[1:], {}, rules).partition == "b"
    assert place_on([row("c1", "debug", limit="30:00"), row("c2", "work")], {}).partition == "work"


def test_a_job_waits_in_a_named_partition_only_if_no_other_named_one_works():
    rows = [row("c1", "a", up="down"), row("c2", "b")]
    assert place_on(rows, {}, partition=["a", "b"]).partition == "b"
    assert place_on(rows, {}, partition="a").notes == ["the job will wait in a: it is down."]


def test_the_sites_constraint_and_excluded_nodes_steer_the_choice(monkeypatch):
    rows = [row("g1", "a*", "gpu:4", "t4,intel"), row("g2", "b", "gpu:4", "t4,amd")]
    assert place_on(rows, {"gpu": "t4"}, sbatch={"exclude": "g[0-1]"}).partition == "b"
    found = place_on(rows, {"gpu": "t4"}, sbatch={"constraint": "arm|amd"})
    assert (found.partition, found.constraint) == ("b", "(arm|amd)&t4")
    monkeypatch.setenv("SBATCH_PARTITION", "b")
    monkeypatch.setenv("SBATCH_CONSTRAINT", "v100")
    found = place_on(rows, {"gpu": "t4"})
    assert (found.partition, found.constraint) == ("b", "t4") and "SBATCH_CONSTRAINT (v100)" in found.notes[0]


@pytest.mark.parametrize(
    ("sbatch", "environment", "expected", "noted"),
    [
        ({"gres": "gpu:1,tmp:9G"}, {}, {"gres": "tmp:9G"}, "the GPUs in the site's sbatch.gres"),
        ({"gpus_per_node": "8"}, {}, {"gpus-per-node": None}, "sbatch.gpus-per-node (8)"),
        ({}, {"SBATCH_TIMELIMIT": "5"}, {"time": None}, "SBATCH_TIMELIMIT (5)"),
        ({"account": "lab"}, {"SBATCH_ACCOUNT": "old", "SBATCH_QOS": "low"}, {"account": "lab", "qos": "low"}, "(old)"),
        ({"mem": "64G", "cpus-per-task": "2"}, {}, {"mem": "65536M", "cpus-per-task": "4"}, ""),
        ({"mem-per-cpu": "1G"}, {"SBATCH_MEM_PER_NODE": "1G"}, {"mem": None, "mem-per-cpu": "2048M"}, "PER_NODE"),
        ({"mem": "false"}, {"SBATCH_CPUS_PER_GPU": "6"}, {"mem": None, "cpus-per-task": "12"}, ""),
        ({"mem": "0"}, {"SBATCH_EXCLUSIVE": ""}, {"mem": "0", "exclusive": "true"}, ""),
    ],
)
def test_the_job_comes_before_the_site_and_the_site_before_the_environment(sbatch, environment, expected, noted):
    resources = structure(Resources, {"gpu": "t4:2", "cpus": 4, "memory": "8G", "time": "1h"})
    options = merge_options(resources, Settings(sbatch=sbatch), environment)
    assert {name: options.get(name) for name in expected} == expected
    assert [noted in note for note in options.notes] == [True] * bool(noted)


def test_a_bad_value_is_refused_with_its_source():
    with pytest.raises(Refusal, match="SBATCH_TIMELIMIT is 'soon'"):
        merge_options(Resources(), Settings(), {"SBATCH_TIMELIMIT": "soon"})


@given(st.integers(0, 120), st.integers(0, 9), st.integers(1, 3))
def test_host_lists_keep_their_zeros(first, more, width):
    expected = {f"r{rack}n{number:0{width}}" for rack in (1, 3) for number in range(first, first + more + 1)}
    assert expand_hosts(f"login,r[1,3]n[{first:0{width}}-{first + more:0{width}}]") == {"login", *expected}


@given(st.sets(st.sampled_from("abcd")), st.sampled_from(["a", "a|b", "a&b", "[a|b]", "(a&b)|c", "a&(b|c)"]))
def test_joined_constraints_ask_for_both(features, constraint):
    truth = eval(constraint.replace("[", "(").replace("]", ")"), {name: name in features for name in "abcd"})
    assert satisfies(features, both(constraint, "d")) == (truth and "d" in features)


def test_the_coordinator_is_exempt_from_proxies_and_other_exemptions_stay():
    assert past_proxies("n1", {}) == {}
    exempt = past_proxies("n1", {"https_proxy": "http://proxy:3128", "NO_PROXY": ".lab"})
    assert exempt == dict.fromkeys(["no_proxy", "NO_PROXY", "no_grpc_proxy"], ".lab,n1")


def test_on_a_harsh_cluster_each_job_gets_what_was_planned(workspace):
    show = "scontrol --oneliner show job $SLURM_JOB_ID"
    on_each = "echo $SLURM_CPUS_ON_NODE $no_proxy > $LAUNCH_OUTPUT/$RANK"
    steps = {
        "card": shell(show, resources={"gpu": "a100-80gb:2", "time": "1h", "cpu_fallback": True}),
        "cpu": shell(show, resources={"memory": "1G"}),
        "wide": shell(on_each, resources={"nodes": 2}),
    }
    workspace.env |= {"SBATCH_PARTITION": "a-down", "SBATCH_TIMELIMIT": "30", "SBATCH_GRES": "gpu:1"}
    workspace.env |= {"SBATCH_GPUS": "1", "ftp_proxy": "http://127.0.0.1:9", "no_proxy": ".lab"}
    with running_cluster(layout=HARSH) as cluster:
        workspace.env |= cluster.env
        site = Site(workspace, "slurm", cluster)
        site.configure(account="lab", qos="normal")
        outputs = {task["step"]: task["output"] for task in site.run({"steps": steps})["tasks"]}
        card, cpu = (set(workspace.launch("logs", step).stdout.split()) for step in ("card", "cpu"))
        assert {"Partition=gpu", "NodeList=g2", "TimeLimit=01:03:00", "TresPerNode=gres:gpu:a100:2"} <= card
        assert {"Partition=serial", "TimeLimit=00:30:00"} <= cpu
        for rank in "01":
            assert (workspace.path / outputs["wide"] / rank).read_text() == "4 .lab,127.0.0.1\n"

        site.configure(account="lab", qos="normal", sbatch={"gres": "scratch:100", "constraint": "GPU_MEM:40GB|ib"})
        site.run({"steps": {"card": steps["card"]}})
        card = set(workspace.launch("logs", "card").stdout.split())
        assert {"NodeList=g2", "TresPerNode=gres:gpu:a100:2,gres:scratch:100"} <= card
        plan = workspace.launch("plan", "spec.yaml", "--on", "slurm")
        assert "SBATCH_TIMELIMIT (30) is not used" in plan.stdout + plan.stderr

        cluster("scontrol", "update", "NodeName=g2", "State=DRAIN", "Reason=test")
        error = site.run({"steps": {"card": steps["card"]}}, status=3)["error"]
        assert "gpu: 1 of its 1 nodes that fit are drain" in error and "d-owners: it is only for the accounts" in error
