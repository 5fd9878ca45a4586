"""Stands in for SGLang's compiled kernels, which have no build for a CPU on PyPI.

SGLang imports them even where it runs plain torch. Every name here imports, and raises if called.
"""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NoReturn


def __getattr__(name: str) -> Callable[..., NoReturn]:
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*_: object, **__: object) -> NoReturn:
        raise NotImplementedError(f"SGLang's kernel {name} is not installed")

    return missing


class _Submodules:
    """An import hook that makes each submodule on demand."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        # SGLang reads constants from `scalar_type`, and has its own in case that is missing.
        if not name.startswith(f"{__name__}.") or name.endswith(".scalar_type"):
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, _: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = __getattr__


sys.meta_path.append(_Submodules())
