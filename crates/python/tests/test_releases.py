"""The programs that were written against each release still run."""

import runpy
from pathlib import Path

import pytest

RELEASES = Path(__file__).parents[3] / "tests/releases"


@pytest.mark.parametrize("release", sorted(it.name for it in RELEASES.iterdir() if it.is_dir()))
def test_a_released_program_runs(release):
    assert "crossgemm" in runpy.run_path(str(RELEASES / release / "program.py"))
