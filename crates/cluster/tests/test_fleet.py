"""devices, conform, plan and bench."""

import json
import os
import re
import socket
from datetime import UTC, datetime, timedelta
from xml.etree import ElementTree

import pytest

CHIPS = {"CROSSGEMM_ASCEND_SIM_CHIPS": "Ascend910B1,Ascend910B4"}


def test_ranks_take_devices_in_turn_and_divide_the_cores(cluster):
    backends = "cpu,ascend-sim,ascend-sim,ascend-sim,absent"
    ranks = cluster.json(5, "devices", "--backend", backends, env=CHIPS)["ranks"]
    devices = ["cpu:0", "ascend-sim:0", "ascend-sim:1", "ascend-sim:0", None]
    assert [rank["device"] for rank in ranks] == devices
    assert ranks[2]["facts"]["arch"] == "Ascend910B4" and "absent" in ranks[4]["error"]
    assert ranks[0]["threads"] <= max(len(os.sched_getaffinity(0)) // 5, 1)
    assert [rank["inventory"] is not None for rank in ranks] == [True] + [False] * 4


def test_each_rank_may_have_its_own_backend(cluster):
    devices = [cluster.command, "devices"]
    ranks = [[*devices, "--backend", "cpu"], devices, [*devices, "--backend", "ascend-sim:1"]]
    done = cluster.each(*ranks, env=CHIPS | {"CROSSGEMM_BACKEND": "ascend-sim"})
    column = [line.split()[2] for line in done.stdout.splitlines()[:4]]
    assert column == ["device", "cpu:0", "ascend-sim:0", "ascend-sim:1"]


def test_the_fleet_conforms(cluster):
    args = ["conform", "--quick", "--case", "golden", "--kernel", "default", "--junit", "fleet.xml"]
    report = cluster.json(2, *args, "--backend", "cpu,ascend-sim")
    assert report["success"] and all(rank["passed"] > 30 for rank in report["ranks"])
    suites = ElementTree.parse(cluster.folder / "fleet.xml").getroot()
    assert [it.get("name").split("/", 1)[1] for it in suites] == ["0/cpu:0", "1/ascend-sim:0"]
    for rank, suite in zip(report["ranks"], suites, strict=True):
        assert suite.get("hostname") == socket.gethostname()
        assert suite.find("properties/property").get("value") == rank["version"]
        assert suite.get("timestamp") == rank["time"]
        assert abs(datetime.now(UTC) - datetime.fromisoformat(rank["time"])) < timedelta(hours=1)


def test_plan_weighs_the_network(cluster):
    def plan(n, *flags):
        fleet = ["--fleet", "512x8xcuda:sm_90,64x8xascend:Ascend910B1,10x1xcpu,2x4x100tflops"]
        done = cluster.call([cluster.command, "plan", n, n, n, *fleet, *flags, "--json"])
        return json.loads(done.stdout)

    assert plan(32768)["advice"] == "stay on one node"
    sharded = plan(32768, "--data", "sharded")
    assert sharded["best"]["seconds"] < sharded["forecasts"][0]["seconds"] / 10
    assert sharded["forecasts"][-1]["devices"] == 4626


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("8 8 8 --fleet cuda", "as in 64x8xcuda:sm_90"),
        ("8 8 8 --fleet 0x8xcuda", "as in 64x8xcuda:sm_90"),
        ("8 8 8 --fleet 2x8xcuda:sm_1", "cannot model cuda:sm_1"),
        ("8 8 8 --fleet 2x8xnantflops", "a number above 0"),
        ("8 8 8 --fleet 2x8xcpu --network 0", "a number above 0"),
        ("8 0 8 --fleet 2x8xcpu", "an empty product"),
        (f"{2**40} {2**40} 8 --fleet 2x8xcpu", "too large"),
    ],
)
def test_plan_refuses_nonsense(cluster, words, message):
    done = cluster.call([cluster.command, "plan", *words.split()])
    assert done.returncode in [1, 2] and message in done.stderr


BENCH = ["bench", "--shape", "8x8x8", "--dtype", "f32", "--transfers", "--seconds", 0]


def bench_with(cluster, faulty, fault, *flags):
    """Two sound ranks of a kind, a third that has the fault, and one of another kind."""
    bench = [cluster.command, *BENCH, "--tolerance", 5000, *flags, *faulty, "--backend"]
    sound = [*bench, "faulty"]
    return cluster.each(sound, ["env", f"FAULT={fault}", *sound], sound, [*bench, "ascend-sim"])


def test_bench_names_a_rank_that_is_slower_than_its_kind(cluster, faulty):
    done = bench_with(cluster, faulty, "slow", "--json")
    report = json.loads(done.stdout)
    assert done.returncode == 0 and report["slow_ranks"] == [1]
    assert report["ranks"][3]["results"][0]["slowdown"] is None

    done = bench_with(cluster, faulty, "slow", "--strict")
    assert done.returncode != 0 and re.search(r"rank 1 on \S+ \(faulty:1\) is slow", done.stdout)


def test_bench_does_not_time_a_wrong_result(cluster, faulty):
    done = bench_with(cluster, faulty, "wrong")
    assert done.returncode != 0 and re.search(r"rank 1 on .* failed 8×8×8", done.stdout)


def test_bench_suits_its_shapes_to_each_device(cluster):
    args = ["bench", "--backend", "cpu,ascend-sim", "--format", "int4", "--seconds", 0]
    ranks = cluster.json(2, *args)["ranks"]
    assert [[it["n"] for it in rank["results"]] for rank in ranks] == [[1024, 4096], [128, 256]]
    assert all(it["gflops"] > 0 for rank in ranks for it in rank["results"])
