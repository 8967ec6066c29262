"""Starts crossgemm-cluster under Open MPI, on this machine's loopback interface."""

import contextlib
import json
import os
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
COMMAND = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve()
COMMAND /= "debug/crossgemm-cluster"
LOOPBACK = dict(line.split("=") for line in (HERE / "loopback.env").read_text().split())


class Cluster:
    """Runs jobs in one folder."""

    command = COMMAND

    def __init__(self, folder):
        self.folder = folder

    def start(self, words, env=None):
        keep = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("CROSSGEMM_") or name == "CROSSGEMM_CACHE_DIR"
        }
        return subprocess.Popen(
            list(map(str, words)),
            cwd=self.folder,
            env=keep | LOOPBACK | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def call(self, words, env=None):
        with self.start(words, env) as process:
            try:
                out, err = process.communicate(timeout=180)
            except subprocess.TimeoutExpired:
                process.terminate()
                pytest.fail(f"the job hangs: {process.communicate()}")
        return subprocess.CompletedProcess(words, process.returncode, out, err)

    def each(self, *ranks, env=None, mpirun=()):
        """A job with one command line for each rank."""
        words = [word for rank in ranks for word in [":", "-n", 1, *rank]][1:]
        return self.call(["mpirun", *mpirun, *words], env)

    def job(self, ranks, *args, env=None):
        return self.call(["mpirun", "-n", ranks, COMMAND, *args], env)

    def json(self, ranks, *args, env=None):
        done = self.job(ranks, *args, "--json", env=env)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def save(self, **arrays):
        for name, array in arrays.items():
            np.save(self.folder / name, array)

    def operands(self, *shapes, dtype=np.float32):
        """a.npy and b.npy, of small integers, whose product is exact everywhere."""
        random = np.random.default_rng(7)
        a, b = (random.integers(-4, 5, shape, np.int8).astype(dtype) for shape in shapes)
        self.save(a=a, b=b)
        return a, b

    def result(self):
        assert not self.partial_files()
        return np.load(self.folder / "c.npy")

    def writers(self):
        """The processes that have a draft open in the folder, with or without a name."""
        found = set()
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                files = [os.readlink(link) for link in (process / "fd").iterdir()]
                drafts = (f"{self.folder}/#", f"{self.folder}/.crossgemm-")
                if any(file.startswith(drafts) for file in files):
                    found.add(int(process.name))
        return found

    def wait_for_writers(self, job, count):
        """The writers, once there are `count`. The job must get that far."""
        while len(found := self.writers()) < count:
            assert job.poll() is None, job.communicate()
            time.sleep(0.05)
        return found

    def wait_for_no_writers(self):
        """Ranks outlive a killed or cut-off mpirun, and only then remove their draft."""
        deadline = time.monotonic() + 60
        while found := self.writers():
            assert time.monotonic() < deadline, f"processes {found} outlive the job"
            time.sleep(0.05)

    def partial_files(self):
        return list(self.folder.glob(".crossgemm-*"))


@pytest.fixture
def cluster(tmp_path):
    return Cluster(tmp_path)


@pytest.fixture(scope="session")
def faulty(tmp_path_factory):
    """The flags that load the back end of faulty.c."""
    plugin = tmp_path_factory.mktemp("plugin") / "faulty.so"
    flags = ["-O2", "-shared", "-fPIC", "-I", ROOT / "tests/releases/0.1.0/include"]
    subprocess.run(["cc", *flags, HERE / "faulty.c", "-o", plugin], check=True)
    plugin.chmod(0o755)
    return ["--plugin-path", plugin]
