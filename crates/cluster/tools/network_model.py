#!/usr/bin/env python3
"""Compares the network time of `crossgemm-cluster plan` with three hosts on links of a known rate.

Give it the folder of a build that has the command and the example `from_root`.
"""

import importlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1] / "tests"


def output(words: list[object]) -> str:
    settings = dict(line.split("=") for line in (TESTS / "loopback.env").read_text().split())
    return subprocess.check_output(list(map(str, words)), env=os.environ | settings, text=True)


def main() -> None:
    sys.path.insert(0, str(TESTS))
    build = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder:
        network = importlib.import_module("network").Network(Path(folder))
        try:
            for megabits, side in (50, 1024), (200, 2048):
                network.shape(megabits * 10**6)
                timed = output(network.mpirun(build / "examples/from_root", side)).split()[-1]
                plan = [build / "crossgemm-cluster", "plan", *[side] * 3, "--fleet", "3x1xcpu"]
                flags = ["--dtype", "f32", "--network", megabits / 1000, "--json"]
                modelled = json.loads(output(plan + flags))["forecasts"][-1]["network_seconds"]
                print(f"{side}³ at {megabits} Mb/s: {timed} s timed, {modelled:.3f} s modelled")
        finally:
            network.close()


if __name__ == "__main__":
    main()
