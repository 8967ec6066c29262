"""Holds `crossgemm run` to archives, pipes and integers as NumPy writes them, whole and broken.

Integer results are compared with Python's own, which do not overflow. Usage: files.py CROSSGEMM
"""

import io
import json
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np

CROSSGEMM = Path(sys.argv[1]).resolve()
INTEGERS = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"]
A, B = np.arange(6).reshape(2, 3), np.arange(12.0).reshape(3, 4)
random = np.random.default_rng(3)


def run(words, given=b""):
    return subprocess.run([CROSSGEMM, *words.split()], input=given, capture_output=True)


def printed(words, given=b""):
    done = run(words, given)
    assert done.returncode == 0, (words, done.stderr)
    return done.stdout


def refused(words, *causes):
    done = run(words)
    assert done.returncode == 1 and all(it in done.stderr.decode() for it in causes), (words, done)


def check_archives():
    for write in (np.savez, np.savez_compressed):
        write("x", a=A, **{"layer/größe": B}, text="words", objects=np.array([None]))
        whole = Path("x.npz").read_bytes()
        for words in ("run x.npz:a x.npz:layer/größe", "run -:a.npy -:layer/größe"):
            assert np.array_equal(np.loadtxt(io.BytesIO(printed(words, whole))), A @ B)
        listed = json.loads(printed("inspect x.npz --json"))["tensors"]
        assert [it["name"] for it in listed if not it["problem"]] == ["a", "layer/größe"]
        refused("run x.npz x.npz:a", "holds 4 arrays", "a  i64 (2, 3)")
        refused("run x.npz:b x.npz:a", "no array `b`", "layer/größe")
        refused("run x.npz:objects x.npz:a", "pickled")
        refused("run x.npz:a x.npz:layer/größe -o x.npz", "would be lost")
        assert Path("x.npz").read_bytes() == whole

        # Whichever byte is wrong or is the last, the result is right or there is none.
        write("x", A)
        whole, wanted = Path("x.npz").read_bytes(), printed("run x.npz x.npz:arr_0 --transpose-b")
        for at in range(0, len(whole), 3):
            for broken in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :]):
                Path("x.npz").write_bytes(broken)
                done = run("run x.npz x.npz --transpose-b")
                assert (done.returncode, done.stdout) in [(0, wanted), (1, b"")], (at, done)

    with zipfile.ZipFile("model.pt", "w") as archive:
        archive.writestr("model/data.pkl", "")
    refused("run model.pt model.pt", "PyTorch")


def check_integers():
    exact = 0
    for _ in range(150):
        m, n, k = random.integers(1, 5, 3)
        operands = []
        for name, shape in [("a", (m, k)), ("b", (k, n))]:
            limits = np.iinfo(random.choice(INTEGERS))
            most = min(limits.max, 2 ** int(random.integers(1, 65)))
            operands.append(
                random.integers(max(limits.min, -most), most, shape, limits.dtype, True)
            )
            np.save(name, operands[-1])
        a, b = operands
        wanted, dtype = a.astype(object) @ b.astype(object), (a @ b).dtype
        # i8 gives i32. NumPy gives f64 for u64 with a signed type.
        dtype = np.dtype("i4") if dtype == "i1" else dtype
        low, high = (
            (-(2**53), 2**53) if dtype == "f8" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        )
        if low <= wanted.min() and wanted.max() <= high:
            printed("run a.npy b.npy -o c.npy")
            result, exact = np.load("c.npy"), exact + 1
            assert result.dtype == dtype and result.tolist() == wanted.tolist(), (a, b, result)
        else:
            refused("run a.npy b.npy -o c.npy", "-dtype")
    assert 30 < exact < 120, exact

    np.save("a", A > 3)
    assert printed("run a.npy a.npy --transpose-b").split() == [b"false"] * 3 + [b"true"]


with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    check_archives()
    check_integers()
print("archives, pipes and integers are read as NumPy wrote them")
