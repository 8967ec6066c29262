"""Imports one of our modules as soon as the program has imported another's, and no sooner."""

import importlib
import importlib.util
import sys
import warnings
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def import_after(trigger: str, follower: str) -> None:
    if sys.modules.get(trigger) is None:
        sys.meta_path.insert(0, Finder(trigger, follower))
    else:
        follow(follower)


def follow(follower: str) -> None:
    try:
        importlib.import_module(follower)
    # The program's own import must not fail for our sake.
    except Exception as error:  # noqa: BLE001
        warnings.warn(f"{follower} failed to load: {error!r}", RuntimeWarning, stacklevel=1)


class Finder:
    """Lets the other finders find the trigger, and wraps the loader that they give."""

    def __init__(self, trigger: str, follower: str) -> None:
        self.trigger, self.follower, self.is_searching = trigger, follower, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.trigger or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = Loader(spec, self.follower)
        return spec or None


class Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, spec: ModuleSpec, follower: str) -> None:
        self.spec, self.follower = spec, follower
        self.original: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self.spec.loader = self.original
        self.original.exec_module(module)
        follow(self.follower)
