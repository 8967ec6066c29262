"""A job survives a fault, or ends with one message and leaves the output as it was."""

import contextlib
import json
import os
import re
import signal
import subprocess
import time

import numpy as np
import pytest
from safetensors.numpy import save_file

RUN = ["run", "a.npy", "b.npy", "-o", "c.npy"]
NAMESPACE = ["unshare", "--map-root-user", "--mount"]
needs_mounts = pytest.mark.skipif(
    subprocess.run([*NAMESPACE, "mount", "-t", "tmpfs", "none", "/mnt"]).returncode != 0,
    reason="this user cannot mount a private file system",
)


@pytest.fixture
def product(cluster):
    """The right answer. An earlier c.npy is in its way."""
    a, b = cluster.operands((300, 64), (64, 48))
    cluster.save(c=np.array([42]))
    return a @ b


def stops(cluster, done, message):
    errors = [line for line in done.stderr.splitlines() if line.startswith("error:")]
    assert done.returncode != 0
    assert len(errors) == 1 and re.search(message, errors[0]), done.stderr
    assert cluster.result().tolist() == [42]


def with_fault(cluster, faulty, fault, rank, *flags, mpirun=()):
    """Three ranks, of which one meets the fault after it has written some panels."""
    run = [cluster.command, *RUN, "--memory", "20KiB", *flags]
    ranks = [[*run, "--backend", backend] for backend in ["cpu", "cpu", "ascend-sim"]]
    ranks[rank] = ["env", f"FAULT={fault}", "FAULT_AT=2", *run, *faulty, "--backend", "faulty"]
    return cluster.each(*ranks, mpirun=mpirun)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_failed_share_is_redone(cluster, product, faulty, rank):
    done = with_fault(cluster, faulty, "error", rank)
    assert done.returncode == 0, done.stderr
    assert re.search(rf"warning: .* rank {rank} on \S+: faulty:0: it fell off the bus", done.stderr)
    np.testing.assert_array_equal(cluster.result(), product)


@pytest.mark.parametrize("fault", ["kernel-fault", "timeout:2", "launch:1", "out-of-memory"])
def test_the_share_of_a_failed_npu_is_redone(cluster, product, fault):
    args = [*RUN, "--backend", "cpu,ascend-sim", "--memory", "20KiB"]
    report = cluster.json(3, *args, env={"CROSSGEMM_ASCEND_SIM_FAULT": fault})
    assert [rank["failure"] is not None for rank in report["ranks"]] == [False, True, False]
    np.testing.assert_array_equal(cluster.result(), product)


def test_a_device_that_declines_leaves_its_share(cluster, product):
    report = cluster.json(2, *RUN, "--backend", "ascend-sim,cpu", "--dtype", "f64")
    assert [rank["rows"] for rank in report["ranks"]] == [0, 300]
    np.testing.assert_array_equal(cluster.result(), product)


def test_strict_stops_instead(cluster, product, faulty):
    done = with_fault(cluster, faulty, "error", 1, "--strict")
    stops(cluster, done, r"rank 1 on \S+: faulty:0: it fell off the bus")


def test_the_last_device_fails(cluster, product, faulty):
    done = cluster.job(3, *RUN, *faulty, "--backend", "faulty", env={"FAULT": "error"})
    stops(cluster, done, r"no device is left.* rank 0 on \S+ \(and 2 more ranks\): faulty:0")


def test_a_missing_device_is_not_replaced(cluster, product):
    stops(cluster, cluster.job(3, *RUN, "--backend", "cpu,cpu,cpu:7"), "rank 2 on .*cpu")


@pytest.mark.parametrize("rank", [0, 1])
def test_a_killed_rank(cluster, product, faulty, rank):
    done = with_fault(cluster, faulty, "killed", rank)
    assert done.returncode != 0 and f"process rank {rank} " in done.stderr
    assert cluster.result().tolist() == [42]


@pytest.mark.parametrize(
    ("rank", "message"), [(1, r"rank 1 on .* no longer answers"), (0, "an answer from rank 0")]
)
def test_a_killed_rank_that_the_launcher_ignores(cluster, product, faulty, rank, message):
    done = with_fault(cluster, faulty, "killed", rank, "--timeout", 5, mpirun=["--enable-recovery"])
    assert re.search(f"error: .*{message}", done.stderr), done.stderr
    assert cluster.result().tolist() == [42]


@pytest.mark.parametrize(
    ("fault", "rank", "message"),
    [
        ("frozen", 2, r"rank 2 on \S+ \(faulty:0\) no longer answers"),
        ("hung", 2, r"rank 2 on \S+ \(faulty:0\) has made no progress for 3 s"),
        ("frozen", 0, "rank 1 waited .* for an answer from rank 0"),
    ],
)
def test_a_rank_that_is_stuck(cluster, product, faulty, fault, rank, message):
    done = with_fault(cluster, faulty, fault, rank, "--timeout", 3)
    stops(cluster, done, message)


def test_a_suspended_job_goes_on(cluster, product, faulty):
    words = ["mpirun", "-n", 2, cluster.command, *RUN, *faulty, "--backend", "faulty"]
    with cluster.start([*words, "--timeout", 3], {"FAULT": "frozen"}) as job:
        cluster.wait_for_writers(job, 1)
        time.sleep(6)
        for _ in range(200):
            # A rank may come to its first call, and stop, only now.
            job.send_signal(signal.SIGCONT)
            time.sleep(0.3)
            if job.poll() is not None:
                break
        _, errors = job.communicate(timeout=60)
    assert job.returncode == 0, errors
    np.testing.assert_array_equal(cluster.result(), product)


def cancel(cluster, words, victim, number):
    """Signals mpirun or both ranks while they write. Gives the drafts that had a name by then."""
    with cluster.start(words, {"FAULT": "hung"}) as job:
        ranks = cluster.wait_for_writers(job, 2)
        named = cluster.partial_files()
        for process in [job.pid] if victim == "mpirun" else ranks:
            # mpirun ends the second rank itself once it sees the first one die.
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, number)
        job.communicate(timeout=60)
    cluster.wait_for_no_writers()
    assert job.returncode != 0
    return named


@pytest.mark.parametrize(
    ("victim", "number"),
    [("mpirun", signal.SIGTERM), ("mpirun", signal.SIGKILL), ("ranks", signal.SIGKILL)],
)
def test_a_cancelled_job(cluster, product, faulty, victim, number):
    words = ["mpirun", "-n", 2, cluster.command, *RUN, *faulty, "--backend", "faulty"]
    cancel(cluster, words, victim, number)
    assert cluster.result().tolist() == [42]


def apart(cluster, *flags):
    """Two ranks, of which the second, in a user namespace, cannot reach the first's /proc."""
    run = [cluster.command, *RUN, *flags]
    return ["mpirun", "-n", 1, *run, ":", "-n", 1, *NAMESPACE, *run]


@needs_mounts
def test_ranks_apart_share_a_named_draft(cluster, product):
    done = cluster.call(apart(cluster))
    assert done.returncode == 0, done.stderr
    np.testing.assert_array_equal(cluster.result(), product)


@needs_mounts
@pytest.mark.parametrize(
    ("victim", "number"),
    [("mpirun", signal.SIGKILL), ("ranks", signal.SIGXCPU), ("ranks", signal.SIGALRM)],
)
def test_a_named_draft_is_removed(cluster, product, faulty, victim, number):
    words = ["prlimit", "--core=0", *apart(cluster, *faulty, "--backend", "faulty")]
    named = cancel(cluster, words, victim, number)
    assert named and cluster.result().tolist() == [42]


def test_a_model_is_neither_replaced_nor_misread(cluster, product):
    b, model = np.load(cluster.folder / "b.npy"), cluster.folder / "m.safetensors"
    save_file({"w": b, "q": b.astype(np.int8), "q_scale": np.ones(1)}, model)
    before = model.read_bytes()
    stops(cluster, cluster.job(2, "run", "a.npy", f"{model}:w", "-o", model), "would be lost")
    stops(cluster, cluster.job(2, "run", "a.npy", f"{model}:q", "-o", "c.npy"), "quantised")
    assert model.read_bytes() == before


@pytest.mark.parametrize("flags", [["--plugin-path", "absent.so"], ["--nonsense"]], ids=str)
def test_an_early_failure_replaces_a_green_report(cluster, flags):
    report = cluster.folder / "fleet.xml"
    report.write_text('<testsuites><testsuite failures="0" errors="0"/></testsuites>')
    assert cluster.job(2, "conform", *flags, "--junit", report).returncode != 0
    assert 'errors="1"' in report.read_text() and flags[-1] in report.read_text()


def test_one_rank_cannot_write(cluster, product, faulty):
    done = with_fault(cluster, faulty, "no-room", 1)
    stops(cluster, done, r"rank 1 on \S+: c.npy cannot be written: File too large")


@needs_mounts
def test_a_full_disk(cluster, product):
    (cluster.folder / "disk").mkdir()
    script = 'mount -t tmpfs -o size=32k none disk; "$@"; code=$?; ls -A disk; exit $code'
    job = ["mpirun", "-n", 3, cluster.command, *RUN[:-1], "disk/c.npy"]
    done = cluster.call([*NAMESPACE, "sh", "-c", script, "sh", *job])
    stops(cluster, done, "disk/c.npy needs 56.4 KiB, but its disk has 32.0 KiB")
    assert done.stdout == ""


def test_ranks_of_two_versions(cluster, product):
    other = cluster.folder / "other"
    other.write_bytes(cluster.command.read_bytes().replace(b"(protocol 3)", b"(protocol 0)"))
    other.chmod(0o755)
    done = cluster.each([cluster.command, *RUN], [other, *RUN])
    other.unlink()
    stops(cluster, done, r"rank 0 runs .*\(protocol 3\), but rank 1 runs .*\(protocol 0\)")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["run", "short.npy", *RUN[2:]], r"disagree on A: .* \(300, 64\) f32.* \(299, 64\) f32"),
        (["run", "stale.npy", *RUN[2:]], "disagree on the contents of A"),
        (["run", "absent.npy", *RUN[2:]], r"rank 1 on \S+: absent.npy"),
        ([*RUN, "--alpha", 2], "disagree on --alpha: .* has 1, but rank 1 .* has 2"),
        ([*RUN, "--precision", "reproducible"], "disagree on --precision"),
        ([*RUN, "--nonsense"], r"rank 1 on \S+: unexpected argument '--nonsense'"),
        ([*RUN, "--memory", "100"], "rank 1 on .* k is never split; raise --memory"),
        (["devices"], "disagree on the subcommand"),
    ],
)
def test_ranks_that_disagree(cluster, product, args, message):
    a = np.load(cluster.folder / "a.npy")
    cluster.save(short=a[1:], stale=a + 1)
    stops(cluster, cluster.each([cluster.command, *RUN], [cluster.command, *args]), message)


def test_bad_input_is_told_once(cluster, product):
    done = cluster.job(3, *RUN, "--transpose-b")
    stops(cluster, done, "^error: cannot multiply .* would fit without --transpose-b")


@pytest.mark.parametrize(
    "env", [{"PMI_RANK": "0", "PMI_SIZE": "3"}, {"PMI_RANK": "2", "PMI_SIZE": "3"}], ids=str
)
def test_the_launcher_of_another_mpi(cluster, product, env):
    done = cluster.call([cluster.command, *RUN], env)
    stops(cluster, done, r"\(PMI_SIZE=3\), but MPI sees only this one.* Open MPI")


def test_conform_names_the_rank_that_is_wrong(cluster, faulty):
    args = ["conform", "--quick", "--case", "golden/normal", *faulty, "--junit", "fleet.xml"]
    args += ["--backend", "cpu,faulty,absent"]
    done = cluster.job(3, *args, env={"FAULT": "wrong"})
    assert done.returncode == 1 and "1 of 3 ranks passed" in done.stdout
    assert re.search(r"rank 1 on \S+: default on golden/normal", done.stdout)
    assert re.search(r"rank 2 on \S+: there is no back end `absent`", done.stdout)
    assert "no rank of the node took faulty:1" in done.stderr
    xml = (cluster.folder / "fleet.xml").read_text()
    assert xml.count("<testsuite ") == 3 and "<failure " in xml and "<error " in xml
    report = json.loads(cluster.job(3, *args, "--json", env={"FAULT": "wrong"}).stdout)
    assert [rank["success"] for rank in report["ranks"]] == [True, False, False]
