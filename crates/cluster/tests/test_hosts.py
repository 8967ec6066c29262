"""Jobs across three hosts, over TCP."""

import json
import re
import subprocess

import numpy as np
import pytest
from network import HOSTS, Network

RUN = ["run", "a.npy", "b.npy", "-o", "c.npy"]
PROBE = "unshare --map-root-user --net ip link add name one type veth peer name two"
pytestmark = pytest.mark.skipif(
    subprocess.run(PROBE, shell=True).returncode != 0, reason="this user cannot make networks"
)


@pytest.fixture
def network(tmp_path_factory):
    network = Network(tmp_path_factory.mktemp("network"))
    yield network
    network.close()


def test_three_hosts_give_the_bits_of_one_rank(cluster, network):
    random = np.random.default_rng(2)
    cluster.save(a=random.standard_normal((400, 90), "f"), b=random.standard_normal((90, 50), "f"))
    run = [*RUN, "--precision", "reproducible", "--memory", "40KiB"]
    cluster.json(1, *run, "--backend", "cpu")
    alone = cluster.result()
    (cluster.folder / "c.npy").unlink()

    backend = 'case $(hostname) in host2) b=ascend-sim ;; *) b=cpu ;; esac; exec "$@" --backend $b'
    done = cluster.call(network.mpirun("sh", "-c", backend, "-", cluster.command, *run, "--json"))
    assert done.returncode == 0, done.stderr
    ranks = json.loads(done.stdout)["ranks"]
    assert [rank["host"] for rank in ranks] == HOSTS and all(rank["rows"] for rank in ranks)
    assert cluster.result().tobytes() == alone.tobytes()


def test_each_host_is_a_node_of_its_own(cluster, network):
    done = cluster.call(network.mpirun(cluster.command, "devices", "--json"))
    places = [(it["host"], it["node"], it["local_rank"]) for it in json.loads(done.stdout)["ranks"]]
    assert places == [(host, rank, 0) for rank, host in enumerate(HOSTS)]


def lose(cluster, network, faulty, host, faults, timeout, mpirun=()):
    """The messages of a job that loses a host. It must end everywhere, and change nothing."""
    # By default TCP tries for a quarter of an hour to deliver what was sent. Here mpirun gives up
    # after about 6 s, and the hosts after 25 s, when the job has ended for another reason.
    for node in network.nodes:
        retries = 4 if node == "login" else 6
        network.shell(node, f"echo {retries} > /proc/sys/net/ipv4/tcp_retries2")
    cluster.operands((60_000, 64), (64, 48))
    cluster.save(c=np.array([42]))
    run = [*RUN, *faulty, "--backend", "faulty", "--memory", "20KiB", "--timeout", timeout]
    with cluster.start(network.mpirun(*mpirun, cluster.command, *run), {"FAULT": "slow"}) as job:
        cluster.wait_for_writers(job, 3)
        assert cluster.partial_files()
        for fault in faults:
            fault(network, host)
        try:
            _, errors = job.communicate(timeout=90)
        except subprocess.TimeoutExpired:
            network.kill("login")
            pytest.fail(f"the job hangs: {job.communicate()}")
    cluster.wait_for_no_writers()
    assert job.returncode != 0 and cluster.result().tolist() == [42]
    return re.findall(r"^error: .*|Remote daemon: .*", errors, re.MULTILINE)


@pytest.mark.parametrize(
    ("host", "faults"),
    [
        pytest.param("host1", [Network.cut], id="a cut link"),
        pytest.param("host2", [Network.kill], id="killed processes"),
        pytest.param("host3", [Network.cut, Network.kill], id="a power cut"),
    ],
)
def test_mpirun_with_keepalive_names_a_lost_host(cluster, network, faulty, host, faults):
    keepalive = [("time", 2), ("intvl", 1), ("probes", 2)]
    flags = [it for key, value in keepalive for it in ["--mca", f"oob_tcp_keepalive_{key}", value]]
    [message] = lose(cluster, network, faulty, host, faults, 60, flags)
    assert message.endswith(f"on node {host}")


def test_without_keepalive_the_job_names_it(cluster, network, faulty):
    messages = lose(cluster, network, faulty, "host3", [Network.cut], 5)
    [message] = [it for it in messages if it.startswith("error:")]
    assert re.match(r"error: rank 2 on host3 .* its node is lost.*oob_tcp_keepalive", message)
