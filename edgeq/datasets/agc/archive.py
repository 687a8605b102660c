"""Iteration over the logs and screens in a directory, tar or zip, without extracting them."""

import functools
import io
import lzma
import os
import re
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from edgeq.datasets.agc.logs import GAMES, MAX_BYTES
from edgeq.utils.deserialize import ZIP_ERRORS
from edgeq.utils.errors import EdgeqError, require
from edgeq.utils.units import format_size

_EPISODE_PATTERN = rf"(?:^|/)(?P<game>{'|'.join(GAMES)})/(?P<number>\d{{1,9}})"
_MEMBER_PATTERN = re.compile(
    rf"{_EPISODE_PATTERN}(?:\.(?:txt|csv|tsv)|/(?P<frame>\d{{1,7}})\.png)$", re.I | re.ASCII
)
_LOG_SUFFIXES = (".txt", ".csv", ".tsv")

Opener = Callable[[], IO[bytes] | None]


class Member(NamedTuple):
    """One file of the dataset: an episode's log, or one of its screens."""

    game: str
    number: int  # identifies the episode
    frame: int | None  # the screen's frame number, or None for the log
    location: str  # the path, for error messages
    opener: Opener

    def read(self) -> bytes:
        """Return the file's content. Raises `EdgeqError` if it is over `MAX_BYTES`."""
        file = self.opener()
        assert file is not None
        with file:
            data = file.read(MAX_BYTES + 1)
        require(
            len(data) <= MAX_BYTES,
            f"{self.location} is larger than {format_size(MAX_BYTES)}; remove it",
        )
        return data


def is_unpacked(path: Path) -> bool:
    """Return whether `path` is unpacked. An archive's member is readable only while visited."""
    return path.is_dir() or path.suffix.lower() in _LOG_SUFFIXES


def visit_members(path: Path, visit: Callable[[Member], None]) -> None:
    """Call `visit` on each log and screen in `path`. A corrupt archive raises `EdgeqError`."""

    def visit_if_match(name: str, location: str, opener: Opener) -> None:
        if match := _MEMBER_PATTERN.search(name.replace("\\", "/")):
            frame = int(match["frame"]) if match["frame"] else None
            visit(Member(match["game"].lower(), int(match["number"]), frame, location, opener))

    if is_unpacked(path):
        for file in _iterate_files(path):
            visit_if_match(os.path.abspath(file), file, functools.partial(io.FileIO, file))
        return
    try:
        for name, opener in _iterate_zip(path) if zipfile.is_zipfile(path) else _iterate_tar(path):
            visit_if_match(name, f"{name} in {path}", opener)
    except (*ZIP_ERRORS, tarfile.TarError, lzma.LZMAError, MemoryError) as error:
        cause = "it is not a tar or zip archive" if "could not be opened" in str(error) else error
        raise EdgeqError(f"{path} cannot be read ({cause}); download it again") from None


def _iterate_files(path: Path) -> Iterator[str]:
    if path.is_file():
        yield str(path)
    for directory, _, names in os.walk(path):
        yield from (os.path.join(directory, name) for name in names)


def _iterate_zip(path: Path) -> Iterator[tuple[str, Opener]]:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            require(  # zipfile does not bound the output of other methods
                member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED),
                f"{path} is not a plain zip; unpack it, and name the directory",
            )
            yield member.filename, functools.partial(archive.open, member)


def _iterate_tar(path: Path) -> Iterator[tuple[str, Opener]]:
    with tarfile.open(path) as archive:
        while member := archive.next():
            if member.isfile():
                yield member.name, functools.partial(archive.extractfile, member)
            archive.members.clear()  # type: ignore[attr-defined]  # millions of headers
