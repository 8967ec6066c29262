"""An ordinary NumPy program, which knows nothing of crossgemm. It checks its own results."""

import numpy as np

# NumPy reads the processor's exception flags after each product, so choosing a plan must set none.
np.seterr(all="raise")
random = np.random.default_rng(0)
for dtype in ("f4", "f8", "c8", "c16"):
    for m, n, k in [(300, 250, 200), *2 ** random.uniform(0, 9, (40, 3))]:
        a, b = (random.integers(-4, 5, (int(rows), int(k))).astype(dtype) for rows in (m, n))
        # einsum has its own loops.
        for left, right in [(a, b), (a, a), (a, b[:1])]:
            assert np.array_equal(left @ right.T, np.einsum("ik,jk->ij", left, right))

# LAPACK's blocked LU calls dgemm_ on blocks of one array.
a, x = random.normal(size=(400, 400)) + 40 * np.eye(400), random.normal(size=400)
assert np.allclose(np.linalg.solve(a, np.einsum("ik,k->i", a, x)), x, rtol=0, atol=1e-10)
print("NumPy", np.__version__, "gave the right results")
