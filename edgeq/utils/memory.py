"""Memory use and limits as the kernel reports them, and allocator tuning. Sizes are in bytes."""

import ctypes
import mmap
import os
import re
from contextlib import suppress
from pathlib import Path

from edgeq.utils.units import MIB

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_SYSTEM_RESERVE_BYTES = 32 * MIB  # for a login session and the code of running programs
_LIBC = ctypes.CDLL(None)
_MADV_COLD = 20
_FAULT_AROUND_BYTES = 2**16
_PF_FORKNOEXEC = 0x40  # in the flags of /proc/PID/stat: forked, and has not called exec
# A read-only mapping of a shared library in /proc/self/smaps.
_LIBRARY_MAPPING = re.compile(
    rb"^(?P<start>\w+)-(?P<end>\w+) r-[-x]p [^/\n]*(?P<path>/.*\.so[.\d]*)\n"
    rb"(?:.*\n)*?Anonymous: +(?P<anonymous_kib>\d+) kB",
    re.MULTILINE,
)


def _read_field_bytes(path: str, field: str) -> int:
    return _sum_fields(Path(path).read_text(errors="replace"), field)


def _sum_fields(text: str, pattern: str) -> int:
    """The sum, in bytes, of the fields of a /proc file whose names match `pattern`."""
    return 1024 * sum(map(int, re.findall(rf"^(?:{pattern}):\s+(\d+) kB", text, re.MULTILINE)))


def get_rss_bytes() -> int:
    """Return the resident set size (RSS) of this process."""
    return _read_field_bytes("/proc/self/status", "VmRSS")


def get_peak_rss_bytes() -> int:
    """Return the peak RSS of this process. Unlike `ru_maxrss`, it is not inherited by a child."""
    return _read_field_bytes("/proc/self/status", "VmHWM")


def get_tree_rss_bytes() -> int:
    """Return the RSS of this process plus the peak RSS of its descendants.

    Descendants count at their peak because they cannot be polled often.
    """
    return get_rss_bytes() + get_children_peak_rss_bytes()


def get_tree_peak_rss_bytes() -> int:
    """Return the peak RSS of this process plus that of its descendants."""
    return get_peak_rss_bytes() + get_children_peak_rss_bytes()


def get_children_peak_rss_bytes(pid: str = "self") -> int:
    """Return the summed peak RSS of the live descendants of `pid`, without shared pages."""
    total_peak = 0
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):  # a thread can exit while it is being counted
            for child in listing.read_text().split():
                with suppress(OSError):  # and so can a process
                    total_peak += get_children_peak_rss_bytes(child)
                    total_peak += _measure_child(child, pid)
    return total_peak


def _measure_child(pid: str, parent_pid: str) -> int:
    """Bytes that process `pid` adds to its parent's, with the pages that they share left out."""
    flags = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[6])
    if not flags & _PF_FORKNOEXEC:
        shared_bytes = _measure_shared_file_pages(pid)
        return max(0, _read_field_bytes(f"/proc/{pid}/status", "VmHWM") - shared_bytes)
    if _shares_address_space(pid, parent_pid):
        return 0
    return _read_field_bytes(f"/proc/{pid}/smaps_rollup", "Private_Clean|Private_Dirty")


def _measure_shared_file_pages(pid: str) -> int:
    """Bytes of libraries and shared memory in the RSS of `pid` that other processes account for."""
    try:
        rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
    except PermissionError:  # a setuid program
        return 0
    return _sum_fields(rollup, "Rss") - _sum_fields(rollup, "Anonymous|Pss_File|Pss_Shmem")


def _shares_address_space(pid: str, parent_pid: str) -> bool:
    """Whether `pid` is a vfork child, whose memory counters are its parent's until it calls exec.

    A fork starts with almost no file pages mapped. kcmp(2) would tell too, but containers block it.
    """
    before, child, after = (
        _read_field_bytes(f"/proc/{process}/status", "RssFile")
        for process in (parent_pid, pid, parent_pid)
    )
    return min(before, after) <= child <= max(before, after)


def limit_heap_growth() -> None:
    """Configure glibc to release large freed blocks, which it would keep in per-thread heaps."""
    m_arena_max = -8
    # Copies of the weights exceed this limit, so they are mapped separately. That costs page
    # faults, but does not fragment the heap.
    set_heap_reuse_limit(MIB)
    _LIBC.mallopt(m_arena_max, 1)


def set_heap_reuse_limit(max_block_bytes: int = 32 * MIB) -> None:
    """Make glibc reuse freed blocks of up to `max_block_bytes` instead of unmapping them.

    Faulting in an update's temporary arrays again takes as long as sampling its batch.
    """
    m_trim_threshold, m_top_pad, m_mmap_threshold = -1, -2, -3
    if mallopt := getattr(_LIBC, "mallopt", None):  # not on macOS
        mallopt(m_mmap_threshold, max_block_bytes)
        mallopt(m_trim_threshold, max(16 * MIB, 4 * max_block_bytes))
        mallopt(m_top_pad, max_block_bytes // 4)


def trim_heap() -> None:
    """Return free heap pages to the kernel. glibc only."""
    _LIBC.malloc_trim(0)


def release_library_pages() -> None:
    """Unmap the resident code and constants of shared libraries, most of which only start-up uses.

    They stay in the page cache, so a page that is needed again costs one minor fault.
    """
    for mapping in _LIBRARY_MAPPING.finditer(Path("/proc/self/smaps").read_bytes()):
        if mapping["anonymous_kib"] == b"0":  # relocated pages cannot be read back from the file
            start, end = int(mapping["start"], 16), int(mapping["end"], 16)
            if end - start > MIB:
                _split_large_folios(mapping["path"], start, end)
            _advise_kernel(start, end - start, mmap.MADV_DONTNEED)


def _split_large_folios(path: bytes, start: int, end: int) -> None:
    """Split the page-cache folios of `path`, mapped between the addresses `start` and `end`.

    A newly installed library is cached in folios of up to 2 MiB, and a fault maps a whole folio.
    MADV_COLD on a part of one splits it, provided that it has been written to the disk.
    """
    with suppress(OSError), open(path, "rb") as library:
        os.fdatasync(library)
    for address in range(start, end, _FAULT_AROUND_BYTES):
        _advise_kernel(address, mmap.PAGESIZE, _MADV_COLD)


def _advise_kernel(address: int, length: int, advice: int) -> None:
    """madvise(2). If it fails, as on locked memory or an old kernel, the pages stay resident."""
    _LIBC.madvise(ctypes.c_void_p(address), ctypes.c_size_t(length), advice)


def get_total_memory() -> int:
    """Return the size of physical memory."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def get_available_memory() -> int:
    """Return how much this process can allocate before it swaps or reaches a cgroup limit."""
    if not Path("/proc/meminfo").exists():  # macOS
        return get_total_memory() // 2
    free = _read_field_bytes("/proc/meminfo", "MemAvailable") - _SYSTEM_RESERVE_BYTES
    return max(0, min([free, *(limit - get_tree_rss_bytes() for limit in read_cgroup_limits())]))


def read_cgroup_limits() -> list[int]:
    """Return the memory limit of each cgroup, v1 or v2, that contains this process."""
    files = []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            inner = Path(group.lstrip("/"))
            root = _CGROUP_ROOT / controllers
            files += [root / level / name for level in (inner, *inner.parents)]
    limits = (file.read_text().strip() for file in files if file.exists())
    return [int(limit) for limit in limits if limit != "max"]
