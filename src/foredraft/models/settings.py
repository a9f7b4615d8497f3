"""Typed access to the keys of a config.json, which remembers the ones never asked for."""

from collections.abc import Mapping
from typing import Any

from foredraft.errors import InputError


class Settings:
    def __init__(self, values: Mapping[str, Any], source: str) -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self.source = source
        self.unread = set(self.values)

    def get(self, key: str, default: Any = None) -> Any:
        self.unread.discard(key)
        return self.values.get(key, default)

    def section(self, key: str) -> "Settings":
        values = self.get(key, {})
        if not isinstance(values, Mapping):
            raise InputError(f"{self.source}: {key} must be an object")
        return Settings(values, f"{self.source}, {key}")

    def count(self, key: str, default: int | None = None, *, least: int = 1, most: int = 1 << 24) -> int:
        value = self.get(key, default)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or not least <= value <= most:
            raise InputError(
                f"{self.source}: {key} must be a whole number from {least} to {most}, not {value!r}"
            )
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < 1e38:
            raise InputError(f"{self.source}: {key} must be a positive number, not {value!r}")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            raise InputError(f"{self.source}: {key} must be true or false, not {value!r}")
        return bool(value)

    def expect(self, key: str, *implemented: object) -> None:
        """Refuses the key unless it is absent or has one of these values."""
        value = self.get(key)
        if value is not None and value not in implemented:
            shown = "" if isinstance(value, dict) else f" = {value!r}"
            raise InputError(f"{self.source}: {key}{shown} is not implemented; use a checkpoint without it")
