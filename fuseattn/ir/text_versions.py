"""The versions of the spec's text. Saved programs hold such texts, so each version stays readable.

| Version | Differs from the one before |
|---|---|
| 1 | It has no `version` statement |
| 2 | The fields `kept` and `grows` are `dropout_mask` and `dynamic_kv_len`, and the op `frozen` is `stop_gradient` |
"""

from __future__ import annotations

import re

from .spec import SpecError

VERSION = 2
_RENAMED_FIELDS = {"kept": "dropout_mask", "grows": "dynamic_kv_len"}


def versioned(statements: list[str]) -> str:
    return "; ".join([f"version = {VERSION}", *statements])


def current_statements(text: str) -> list[str]:
    """The statements of a text of any version up to ours, as this version spells them."""
    statements = [statement.strip() for statement in text.split(";")]
    if not (declared := re.fullmatch(r"version = ([1-9][0-9]{0,8})", statements[0])):
        return list(map(_from_version_1, statements))
    if (version := int(declared[1])) > VERSION:
        raise SpecError(
            f"this program was fused by a newer fuseattn: its spec has version {version}, and this release reads "
            f"up to {VERSION}. Upgrade fuseattn, or fuse the model again"
        )
    return statements[1:] if version == VERSION else list(map(_from_version_1, statements[1:]))


def _from_version_1(statement: str) -> str:
    target, equals, rest = statement.partition(" = ")
    return _RENAMED_FIELDS.get(target, target) + equals + re.sub(r"^frozen\.", "stop_gradient.", rest)
