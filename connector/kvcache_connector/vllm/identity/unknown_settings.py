"""Finds the settings that are newer than this connector. Any of them could change KV."""

import dataclasses
import os
from collections.abc import Iterator
from typing import Any

from vllm import envs
from vllm.config import VllmConfig

from kvcache_connector.vllm.identity import known_settings


def find(config: VllmConfig) -> dict[str, Any]:
    """Their values by dotted name, and those of vLLM's unknown environment variables if set."""
    variables = os.environ.keys() & envs.environment_variables.keys() - known_settings.VARIABLES
    return dict(_in_section(config, "vllm_config", "")) | {v: os.environ[v] for v in variables}


def _in_section(section: Any, kind: str, prefix: str) -> Iterator[tuple[str, Any]]:
    for field in dataclasses.fields(section):
        name, value = field.name, getattr(section, field.name, None)
        if name not in known_settings.SECTIONS[kind]:
            if _is_setting(field):
                yield prefix + name, _plain(value)
        elif name in known_settings.SECTIONS and value is not None:
            yield from _in_section(value, name, f"{prefix}{name}.")


def _is_setting(field: dataclasses.Field[Any]) -> bool:
    """A measured or random field is not a setting: it would give each start a new namespace."""
    # In a Pydantic dataclass, the field's description is stored as its default.
    described: Any = field.default if hasattr(field.default, "default_factory") else field
    if field.name.startswith("_") or described.init is False:
        return False
    if not callable(make_default := described.default_factory):
        return True
    first = make_default()
    return not isinstance(first, str | int | float) or first == make_default()


def _plain(value: Any) -> Any:
    """Turns a section into a dictionary, since its repr can omit fields and reorder sets."""
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return value
    fields = filter(_is_setting, dataclasses.fields(value))
    return {field.name: _plain(getattr(value, field.name, None)) for field in fields}
