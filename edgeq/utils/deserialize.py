"""Validation of stored files, which may be corrupt, edited or written by a later edgeq."""

import dataclasses
import hashlib
import json
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Annotated, Any, TypeVar

import msgspec
import zstandard

from edgeq.utils.errors import EdgeqError, format_single_line, require
from edgeq.utils.units import MIB, format_size

MAX_JSON_BYTES = 8 * MIB

# The exception that a reader raises depends on which byte is corrupt.
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, RuntimeError, UnicodeError)
_ARRAY_ERRORS = (SyntaxError, tokenize.TokenError, MemoryError, zstandard.ZstdError)
_JSON_ERRORS = (msgspec.MsgspecError, TypeError, AttributeError, LookupError, OverflowError)

T = TypeVar("T")
# Field constraints that `convert_json` enforces.
Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Positive = Annotated[int, msgspec.Meta(gt=0, le=2**62)]
Finite = Annotated[float, msgspec.Meta(ge=-1e100, le=1e100)]


class _UnknownFieldError(ValueError):
    pass


@contextmanager
def translate_corruption_errors(
    source: object, fix: str = "restore it from a copy"
) -> Iterator[None]:
    """Convert parsing errors to an `EdgeqError` that names the file `source` and ends in `fix`."""
    try:
        yield
    except EdgeqError:
        raise
    except _UnknownFieldError as error:
        raise EdgeqError(f"{source} has {error}, which is new to this edgeq; upgrade it") from None
    except (ValueError, *ZIP_ERRORS, *_ARRAY_ERRORS, *_JSON_ERRORS) as error:
        cause = format_single_line(error)[:200]
        raise EdgeqError(f"{source} is damaged or not edgeq's ({cause}); {fix}") from None


def check_integrity(condition: object, message: str) -> None:
    """Raise `ValueError(message)` unless `condition`, for `translate_corruption_errors`."""
    if not condition:
        raise ValueError(message)


def convert_json(content: object, target_type: type[T]) -> T:
    """Convert parsed JSON to `target_type`. Call it inside `translate_corruption_errors`.

    An unknown dataclass field is an error, since ignoring it could change the file's meaning.
    """
    _require_known_fields(content, target_type)
    return msgspec.convert(content, target_type, strict=False)


def _require_known_fields(content: object, target_type: object) -> None:
    if dataclasses.is_dataclass(target_type) and isinstance(content, dict):
        field_types = {field.name: field.type for field in dataclasses.fields(target_type)}
        for name, value in content.items():
            if name not in field_types:
                raise _UnknownFieldError(repr(name[:50]))
            _require_known_fields(value, field_types[name])


def read_versioned_json(
    file: IO[bytes], source: object, version: int, limit: int = MAX_JSON_BYTES
) -> dict[str, Any]:
    """Read a JSON object that has a `format` number, and close `file`.

    Args:
        file: An open binary file.
        source: Names the file in error messages.
        version: The newest supported format number.
        limit: The maximum size in bytes.

    Raises:
        EdgeqError: The file is corrupt, too large, or in a newer format.
    """
    with file, translate_corruption_errors(source):
        data = bytearray()
        while chunk := file.read(2**16):
            data += chunk
            check_integrity(len(data) <= limit, f"its JSON is over {format_size(limit)}")
        content: dict[str, Any] = json.loads(data)
        file_version = convert_json(content["format"], int)
        check_integrity(file_version >= 1, f"its format number is {file_version}")
    require(
        file_version <= version,
        f"{source} has format {file_version} and this edgeq reads up to {version}; upgrade edgeq",
    )
    return content


def read_json(path: Path, version: int) -> dict[str, Any]:
    """Like `read_versioned_json`, for the file at `path`."""
    return read_versioned_json(path.open("rb"), path, version)


def add_checksum(content: dict[str, Any]) -> dict[str, Any]:
    """Return `content` with a `checksum` key, for JSON that no zip's CRC protects."""
    return content | {"checksum": _compute_checksum(json.loads(json.dumps(content)))}


def verify_checksum(content: dict[str, Any], source: object, since_format: int) -> None:
    """Raise `EdgeqError` unless `content`, as parsed from JSON, is what `add_checksum` returned.

    `source` names the file in the error. Formats below `since_format` have no checksum.
    """
    with translate_corruption_errors(source):
        if convert_json(content["format"], int) >= since_format:
            check_integrity(
                content.get("checksum") == _compute_checksum(content), "checksum mismatch"
            )


def _compute_checksum(content: dict[str, Any]) -> str:
    covered = {key: value for key, value in content.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(covered, sort_keys=True).encode()).hexdigest()


class BoundedZip(zipfile.ZipFile):
    """A zip reader that never decompresses more than `limit` bytes, whatever its headers say.

    The constructor raises `ValueError` for an archive that is larger, truncated, or compressed by a
    method other than deflate.
    """

    def __init__(self, file: Path | IO[bytes], limit: int) -> None:
        super().__init__(file)
        size = sum(member.file_size for member in self.infolist())
        check_integrity(
            size <= limit, f"it unpacks to {format_size(size)}, over {format_size(limit)}"
        )
        # zipfile does not bound the output of its other compression methods.
        methods = {member.compress_type for member in self.infolist()}
        check_integrity(
            methods <= {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}, "it is not a plain zip"
        )
        check_integrity(
            all(member.header_offset >= 0 for member in self.infolist()), "its start is missing"
        )

    def read(self, name: str | zipfile.ZipInfo, pwd: bytes | None = None) -> bytes:
        """Read at most the declared size of the member `name`. `pwd` is ignored."""
        member = self.getinfo(name) if isinstance(name, str) else name
        with self.open(member) as file:
            return file.read(member.file_size)
