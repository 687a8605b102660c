"""Atomic writes that survive a power failure, file locks, and allocation of output paths."""

import fcntl
import itertools
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from edgeq.utils.errors import EdgeqError, require

RESULTS_DIRECTORY = Path("runs")
# The files that a command may default to: bundles, demonstrations, runs and loops.
_RESULT_PATTERNS = ("*.edgeq", "*.demos", "*/run.json", "*/loop.json")
_MTIME_RESOLUTION_NS = 2 * 10**9  # FAT's, the coarsest
_PARTIAL_PATTERN = ".edgeq-*.partial"

StrPath = str | os.PathLike[str]


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path`, synced to disk, only if the block succeeds.

    Missing parent directories are created. Among concurrent writers, the last to finish wins.
    """
    make_directory(path.parent)
    _remove_abandoned_partials(path.parent)
    with _create_partial(path.parent) as (partial, file):
        yield file
        file.flush()
        os.fsync(file.fileno())
        partial.replace(path)
    sync_directory(path.parent)


@contextmanager
def _create_partial(directory: Path) -> Iterator[tuple[Path, BinaryIO]]:
    """Create a uniquely named temporary file, locked for as long as its writer is alive."""
    while True:
        partial = directory / _PARTIAL_PATTERN.replace("*", os.urandom(8).hex())
        try:
            with partial.open("xb") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                if partial.exists():  # another writer's cleanup can run between open and flock
                    yield partial, file
                    return
        finally:
            with suppress(OSError):  # a read-only file system must not mask the first error
                partial.unlink()


def _remove_abandoned_partials(directory: Path) -> None:
    for partial in directory.glob(_PARTIAL_PATTERN):
        # It may have been renamed since the glob, or belong to another user.
        with suppress(OSError), _open_descriptor(partial) as descriptor:
            if _try_lock(descriptor, fcntl.LOCK_SH):
                partial.unlink()


def copy_atomically(source: Path, target: Path) -> None:
    """Copy the file `source` to `target` through `write_atomically`."""
    with source.open("rb") as original, write_atomically(target) as file:
        shutil.copyfileobj(original, file)


def make_directory(directory: Path) -> None:
    """Create `directory` and any missing parents, and sync each to disk."""
    if not directory.is_dir():
        make_directory(directory.parent)
        directory.mkdir(exist_ok=True)
        sync_directory(directory.parent)


def sync_directory(directory: Path) -> None:
    """Make the renames and deletions in `directory` survive a power cut."""
    with _open_descriptor(directory) as descriptor:
        os.fsync(descriptor)


def write_json(path: Path, content: object) -> None:
    """Write `content` to `path` atomically, as indented JSON."""
    with write_atomically(path) as file:
        file.write(json.dumps(content, indent=2).encode() + b"\n")


def decode_path_text(text: str) -> str:
    """Return `text` without the surrogates that stand for path bytes outside the locale."""
    return text.encode(errors="surrogateescape").decode(errors="replace")


def find_results(*patterns: str) -> dict[Path, int]:
    """Map each match of `patterns`, in the working and results directories, to its mtime in ns."""
    mtimes = {}
    for directory, pattern in itertools.product((Path(), RESULTS_DIRECTORY), patterns):
        for path in directory.glob(pattern):
            with suppress(OSError):  # a dangling link, or a file that was just deleted
                mtimes[path] = path.stat().st_mtime_ns
    return mtimes


def mark_newest(path: Path) -> None:
    """Give `path` a later mtime than all other results, even if the clock has moved back."""
    with suppress(OSError):  # the result is saved, so a timestamp must not fail the command
        latest = max(find_results(*_RESULT_PATTERNS).values(), default=0)
        if latest > path.stat().st_mtime_ns:
            os.utime(path, ns=(latest + _MTIME_RESOLUTION_NS,) * 2)


def _generate_result_paths(name: str, suffix: str = "") -> Iterator[Path]:
    make_directory(RESULTS_DIRECTORY)
    stem = re.sub(r"[^\w.]+", "-", name).strip("-.").lower()
    numbered = (f"{stem}-{number}" for number in itertools.count(2))
    stems = itertools.chain([stem], numbered)
    return (RESULTS_DIRECTORY / f"{candidate}{suffix}" for candidate in stems)


def create_output_directory(name: str) -> Path:
    """Create a new directory in `RESULTS_DIRECTORY`, named after `name`.

    A number is appended if the name is taken, so concurrent callers get different directories.
    """
    paths = _generate_result_paths(name)
    while True:
        with suppress(FileExistsError):
            (path := next(paths)).mkdir()
            sync_directory(RESULTS_DIRECTORY)
            return path


@contextmanager
def reserve_output_file(
    requested_path: StrPath | None,
    name: str,
    suffix: str,
    is_taken: Callable[[Path], object] = os.path.lexists,
) -> Iterator[Path]:
    """Yield the path of an output file, without creating the file.

    Args:
        requested_path: The user's path. With None, a new path in `RESULTS_DIRECTORY` is locked
            against other commands until the block ends.
        name: The stem of a new path, before any number is appended.
        suffix: The suffix of a new path, with its dot.
        is_taken: Tests whether a candidate path is in use.

    Raises:
        EdgeqError: `requested_path` is not writable.
    """
    if requested_path is not None:
        check_output_file(Path(requested_path))
        yield Path(requested_path)
        return
    for path in _generate_result_paths(name, suffix):
        lock_file = path.with_name(f".{path.name}.claim")
        with lock_file.open("a") as file:
            if _try_lock(file.fileno(), fcntl.LOCK_EX):
                try:
                    if not is_taken(path):
                        yield path
                        return
                finally:
                    lock_file.unlink(missing_ok=True)


def require_empty_directory(directory: Path, own_files: Collection[str], label: str) -> None:
    """Raise `EdgeqError` unless `directory` is missing, or empty but for `own_files`.

    A process killed during its first write may leave `own_files`. Hidden files are ignored. `label`
    names the directory's purpose in the error, as in "run".
    """
    require(not directory.is_file(), f"{directory} is a file; --out names a directory")
    unexpected = {child.name for child in directory.glob("[!.]*")} - {"lost+found", *own_files}
    require(
        not unexpected,
        f"{directory} holds files that are not a {label}'s; "
        "choose a new or empty directory for --out",
    )


def check_output_file(path: Path) -> None:
    """Create the parent of `path`, and raise `EdgeqError` if `path` cannot be written.

    Call it before long work, so that the result is not lost.
    """
    require(not path.is_dir(), f"{path} is a directory; name a file to write")
    make_directory(path.parent)
    require(os.access(path.parent, os.W_OK), f"{path.parent} is read-only; write somewhere else")


def require_replaceable(path: Path, kind: str, is_kind: Callable[[Path], bool]) -> None:
    """Refuse an output `path` that exists, unless it is a file of the kind to be written.

    `kind` names the format in the error, as in "a bundle". `is_kind` tests the content of a
    regular file; an `EdgeqError` from it means that the file is of another kind.
    """
    if not os.path.lexists(path):
        return
    check_output_file(path)
    with suppress(EdgeqError):
        if path.is_file() and is_kind(path):
            return
    raise EdgeqError(
        f"this would replace {path}, which is not {kind}; choose another path, or delete that file"
    )


def has_signature(path: Path, *signatures: bytes) -> bool:
    """Whether the file at `path` starts with one of `signatures`."""
    with path.open("rb") as file:
        return file.read(max(map(len, signatures))).startswith(signatures)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` if it is missing, and hold `lock_path` on it."""
    make_directory(directory)
    with lock_path(directory):
        yield


@contextmanager
def lock_path(path: Path) -> Iterator[None]:
    """Hold an exclusive lock on `path`, which the kernel releases if the process dies.

    Raises:
        EdgeqError: Another process holds the lock.
    """
    with _open_descriptor(path) as descriptor:
        if not _try_lock(descriptor, fcntl.LOCK_EX):
            time.sleep(0.2)  # `is_locked` holds the lock briefly
            require(
                _try_lock(descriptor, fcntl.LOCK_EX),
                f"another edgeq is using {path}; stop it, or choose another --out",
            )
        yield


def is_locked(directory: Path) -> bool:
    """Return whether a process holds `lock_path` on `directory`."""
    with _open_descriptor(directory) as descriptor:
        return not _try_lock(descriptor, fcntl.LOCK_SH)


def _try_lock(descriptor: int, operation: int) -> bool:
    try:
        fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def _open_descriptor(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
