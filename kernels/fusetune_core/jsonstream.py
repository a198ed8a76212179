"""Reads a large JSON document one small value at a time, so that its size alone cannot exhaust memory."""

import io
import json
import re
from collections.abc import Iterator
from typing import IO, Any

MAX_VALUE = 1 << 20  # characters

_SPACE = re.compile(r"[ \t\r\n]*")
_DECODER = json.JSONDecoder()


class TooLong(ValueError):
    """One value is longer than MAX_VALUE."""


def json_text(file: io.BufferedReader) -> IO[str]:
    """The file as text, in the encoding that `json.loads` would choose."""
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), "replace")


class JsonStream:
    """Walks the outer object and arrays of a document. Whatever is malformed raises `json.JSONDecodeError`."""

    def __init__(self, file: IO[str]) -> None:
        self._file, self._text, self._at, self._ended = file, "", 0, False
        self.lines_before = 0  # add it to an error's `lineno`

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._ended or len(self._text) - self._at >= MAX_VALUE:
                return self._text[self._at : self._at + 1]
            more = self._file.read(MAX_VALUE)
            self.lines_before += self._text.count("\n", 0, self._at)
            self._text, self._at, self._ended = self._text[self._at :] + more, 0, not more

    def expect(self, allowed: str) -> str:
        """Takes the next character, which must be one of `allowed`, or the end if that is empty."""
        found = self.peek()
        if found not in allowed or (allowed and not found):
            raise json.JSONDecodeError(f"Expecting {' or '.join(allowed) or 'no more'}", self._text, self._at)
        self._at += 1
        return found

    def value(self) -> Any:
        self.peek()
        try:
            found, self._at = _DECODER.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            if not self._ended and (error.pos - self._at >= MAX_VALUE - 16 or error.msg.startswith("Unterminated")):
                raise TooLong from None
            raise
        return found

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Takes the next value if its text has this form."""
        self.peek()
        if found := pattern.match(self._text, self._at):
            self._at = found.end()
        return found

    def items(self, brackets: str = "[]") -> Iterator[None]:
        """Stops before each item of an array, for the caller to take."""
        self.expect(brackets[0])
        if self.peek() == brackets[1]:
            self._at += 1
            return
        yield
        while self.expect("," + brackets[1]) == ",":
            yield

    def keys(self) -> Iterator[Any]:
        """The keys of an object. The caller takes each one's value."""
        for _ in self.items("{}"):
            key = self.value()
            self.expect(":")
            yield key
