"""Holds `crossgemm run` to `numpy.matmul`, on seeded files that NumPy and safetensors write.

Values are small integers, so every result must be exact. Usage: matmul.py CROSSGEMM [BACKEND]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

CASES = 300
FLOATS = ["f2", "f2", "f4", "f4", "f8", "bfloat16", "c8", "c16"]
TYPES = [*FLOATS, "i1", "u1", "i2", "i4", "i8", "u8", "bool"]
BF16 = np.dtype(ml_dtypes.bfloat16)
random = np.random.default_rng(2)


def chance(share):
    return random.random() < share


def values(shape, dtype):
    low = 0 if dtype.kind in "ub" else -3
    real, imaginary = random.integers(low, 4, [2, *shape])
    return np.asarray(real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)


def save(stem, array):
    """Stores `array` in one of the ways that users do, and returns the operand."""
    if array.dtype == BF16 or (array.dtype != "c16" and chance(0.25)):
        path = stem.with_suffix(".safetensors")
        save_file({"x": array.copy(order="C"), "other": np.ones(3, "u1")}, path)
        return f"{path}:x"
    array = array.astype(array.dtype.newbyteorder(random.choice(["<", ">"])))
    array = array.copy(order=random.choice(["C", "F"]))
    if chance(0.3):
        write = np.savez if chance(0.5) else np.savez_compressed
        write(stem, other=np.ones(3, "u1"), x=array)
        return f"{stem}.npz:x"
    with open(stem.with_suffix(".npy"), "wb") as file:
        np.lib.format.write_array(file, array, version=(random.integers(1, 4), 0))
    return stem.with_suffix(".npy")


def broadcastable(shape):
    kept = shape[random.integers(0, len(shape) + 1) :]
    return [1 if chance(0.3) else length for length in kept]


def promoted(x, y):
    return np.dtype("f4") if {x, y} == {BF16, np.dtype("f2")} else np.promote_types(x, y)


def check(command, folder):
    m, n, k, *batch = (0 if chance(0.02) else int(side) for side in random.integers(1, 7, 6))
    shapes = [[k] if chance(0.15) else broadcastable(batch) + own for own in ([m, k], [k, n])]
    types = [np.dtype(random.choice(FLOATS)), np.dtype(random.choice(TYPES))]
    if BF16 in types and types[1].kind in "iu" and types[1].itemsize > 1:
        types[1] = np.dtype("i1")  # ml_dtypes promotes with no wider integer.
    random.shuffle(types)
    a, b = map(values, shapes, types)
    wanted, dtype = np.matmul(a.astype("c16"), b.astype("c16")), promoted(*types)

    words = []
    for name, array in [("a", a), ("b", b)]:
        if chance(0.3):
            array = array.conj() if array.dtype.kind == "c" else array
            words.append(f"--conj-{name}")
        if array.ndim > 1 and chance(0.3):
            array = array.swapaxes(-1, -2)
            words.append(f"--transpose-{name}")
        words.append(save(folder / name, array))
    if chance(0.3):
        c = values(broadcastable(wanted.shape), dtype)
        alpha, beta = (2 - 1j, -3j) if dtype.kind == "c" else (2, -3)
        wanted = alpha * wanted + beta * c.astype("c16")
        words += ["--alpha", str(alpha), "--beta", str(beta), "--c", save(folder / "c", c)]
    if b.ndim > 1 and chance(0.3):
        bias = values([n], dtype)
        wanted = wanted + bias.astype("c16")
        words += ["--bias", save(folder / "bias", bias)]
        if dtype.kind != "c":
            wanted = np.maximum(wanted.real, 0)
            words += ["--activation", "relu"]

    output = folder / random.choice(
        ["out.npy", "out.npz", "out.safetensors"][: 3 - (dtype == "c16")]
    )
    subprocess.run([*command, *words, "-o", output], check=True, stdout=subprocess.DEVNULL)
    result = load_file(output) if output.suffix == ".safetensors" else np.load(output)
    result = result if output.suffix == ".npy" else result["c"]
    result = result.view(BF16) if result.dtype == "V2" else result
    assert (result.dtype, result.shape) == (dtype, wanted.shape), (words, types, shapes, result)
    assert np.array_equal(result.astype("c16"), wanted), (words, types, shapes)


def main():
    command = [sys.argv[1], "run", "--backend", (sys.argv[2:] or ["cpu"])[0]]
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(CASES):
            check(command, Path(folder))
    print(f"{CASES} products equal numpy.matmul's")


if __name__ == "__main__":
    main()
