"""Structs as words of letters and digits, which no launcher splits at `:`, quotes wrongly, or takes for its options."""

import base64
import json
import zlib
from typing import TypeVar

import msgspec

T = TypeVar("T")
_WORD_LENGTH = 1000  # Launchers limit the length of one argument.


def packed(value: msgspec.Struct) -> list[str]:
    text = base64.b32encode(zlib.compress(json.dumps(msgspec.to_builtins(value)).encode())).decode().rstrip("=")
    return [text[start : start + _WORD_LENGTH] for start in range(0, len(text), _WORD_LENGTH)]


def unpacked(words: list[str], kind: type[T]) -> T:
    text = "".join(words)
    return msgspec.convert(
        json.loads(zlib.decompress(base64.b32decode(text + "=" * (-len(text) % 8)))), kind, str_keys=True
    )
