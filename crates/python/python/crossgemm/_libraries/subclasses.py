"""A subclass with hooks into arithmetic is taken only if they leave its products alone.

Most hooks only pass metadata on, but some change the numbers. Nothing but a trial tells which.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

Trial = Callable[[Any], Any]

# A hook may itself call crossgemm, which must not start another trial.
thread = threading.local()


def overridden(array: Any, base: type, hooks: Iterable[str]) -> str | None:
    """The first of `@` and `hooks` that the array's type overrides."""
    for hook in ("__matmul__", "__rmatmul__", *hooks):
        home = next((kind for kind in type(array).__mro__ if hook in vars(kind)), base)
        if not issubclass(base, home) and home.__module__.partition(".")[0] != "numpy":
            return hook
    return None


def trials(shape: tuple[int, ...], vector: Callable[[int], Any], matmul: Any) -> Iterator[Trial]:
    """What a product does with an operand, at the cost of a pass over it. `vector` is plain."""
    yield lambda x: x + 1001.5
    if shape:
        left, right = vector(shape[-2:][0]), vector(shape[-1])
        yield lambda x: x @ right
        yield lambda x: left @ x
        yield lambda x: matmul(x, right)


def acts_as(array: Any, plain: Any, trials: Iterable[Trial], agree: Any) -> bool:
    """Whether each trial that works on the `plain` array gives the same on the subclass."""
    if getattr(thread, "in_trial", False):
        return True
    thread.in_trial = True
    try:
        for trial in trials:
            try:
                expected = trial(plain)
            except (RuntimeError, TypeError):
                continue
            if not agree(trial(array), expected):
                return False
        return True
    # A hook may raise anything to decline, as one with units does for the sum.
    except Exception:  # noqa: BLE001
        return False
    finally:
        thread.in_trial = False


def are_close(found: Any, expected: Any, epsilon: float, library: Any) -> bool:
    """Whether two plain arrays of c128 differ by no more than another order of summing explains."""
    if found.shape != expected.shape:
        return False
    finite = abs(expected[library.isfinite(expected)])
    slack = float(finite.max()) * epsilon**0.5 if len(finite) else 0.0
    return bool(library.allclose(found, expected, rtol=0, atol=slack, equal_nan=True))


def bypassed(role: str, kind: str, hook: str, remedy: str) -> TypeError:
    return TypeError(
        f"{role} is a {kind}, whose {hook} crossgemm would bypass; if only its numbers matter, "
        f"pass {role}.{remedy}"
    )
