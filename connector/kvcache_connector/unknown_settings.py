"""Finds the settings that came after this connector. Any of them could change KV."""

import dataclasses
import os
from collections.abc import Iterator
from typing import Any

from vllm import envs
from vllm.config import VllmConfig

from kvcache_connector import known_settings


def find(config: VllmConfig) -> dict[str, Any]:
    """By their dotted names. Of vLLM's environment variables, only those that are set."""
    variables = os.environ.keys() & envs.environment_variables.keys() - known_settings.VARIABLES
    return dict(_in_section(config, "vllm_config", "")) | {v: os.environ[v] for v in variables}


def _in_section(section: Any, kind: str, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in _settings(section).items():
        if name not in known_settings.SECTIONS[kind]:
            yield prefix + name, _plain(value)
        elif name in known_settings.SECTIONS and value is not None:
            yield from _in_section(value, name, f"{prefix}{name}.")


def _settings(section: Any) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(section))
    return {name: getattr(section, name, None) for name in names if not name.startswith("_")}


def _plain(value: Any) -> Any:
    """A section's repr can leave fields out, and can list a set in any order."""
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return value
    return {name: _plain(item) for name, item in _settings(value).items()}
