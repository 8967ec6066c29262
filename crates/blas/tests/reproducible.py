"""With the reproducible precision set, NumPy's products have the command's reproducible bits.

Usage: reproducible.py CROSSGEMM
"""

import subprocess
import sys

import numpy as np

random = np.random.default_rng(0)
a, b = random.normal(size=(2, 150, 700)).astype("f4")
for right in (b, a, b[0]):
    np.savez("operands", a=a, b=right)
    words = "run operands.npz:a operands.npz:b --transpose-b --precision reproducible -o c.npy"
    subprocess.run([sys.argv[1], *words.split()], check=True, stdout=subprocess.DEVNULL)
    assert (a @ right.T).tobytes() == np.load("c.npy").tobytes()
print("GEMM, SYRK and GEMV gave the reproducible bits")
