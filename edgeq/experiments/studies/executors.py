"""Executors, which run cells concurrently within a machine's cores and memory."""

import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from edgeq.experiments.results.records import Outcome
from edgeq.experiments.studies.cell_process import Request, run_cell_process
from edgeq.utils import memory

_USABLE_MEMORY_FRACTION = 0.9  # of the free memory


@dataclass(frozen=True)
class Job:
    """A cell's `request`, its work `directory`, and the `inputs` to copy there by file name."""

    request: Request
    directory: Path
    inputs: dict[str, Path]

    def read_inputs(self) -> dict[str, bytes]:
        """Return the content of each input that exists."""
        return {name: path.read_bytes() for name, path in self.inputs.items() if path.exists()}


class Executor(Protocol):
    """Runs jobs, on this machine or on a cluster."""

    def start(self, job: Job) -> Future[Outcome | None] | None:
        """Start `job` and return the future of its outcome, or None if resources are short."""

    def close(self) -> None:
        """Stop the running jobs."""


class Allocation(NamedTuple):
    """The CPU indices and the bytes of memory that one job holds."""

    cores: list[int]
    memory: int


class ResourcePool:
    """One machine's cores and memory, for `jobs` cells at most.

    `memory_limit` is the most bytes that the cells may use together, or None for all that is free.
    """

    def __init__(self, jobs: int, memory_limit: int | None = None) -> None:
        usable = sorted(os.sched_getaffinity(0))
        core_sets = np.array_split(np.resize(usable, max(jobs, len(usable))), jobs)
        self._jobs, self._idle_cores = jobs, [allocation.tolist() for allocation in core_sets]
        self._free_bytes = int(memory.get_available_memory() * _USABLE_MEMORY_FRACTION)
        if memory_limit is not None:
            self._free_bytes = min(self._free_bytes, memory_limit)
        self._memory_per_job, self._lock = self._free_bytes // jobs, threading.Lock()

    def acquire(self, required_bytes: int) -> Allocation | None:
        """Allocate `required_bytes`, or return None. A job that exceeds the pool runs alone."""
        allowed = max(required_bytes, self._memory_per_job)
        with self._lock:
            is_empty = len(self._idle_cores) == self._jobs
            if not (is_empty or (self._idle_cores and allowed <= self._free_bytes)):
                return None
            self._free_bytes -= allowed
            return Allocation(self._idle_cores.pop(), allowed)

    def release(self, allocation: Allocation) -> None:
        """Return `allocation` to the pool."""
        with self._lock:
            self._idle_cores.append(allocation.cores)
            self._free_bytes += allocation.memory


class LocalExecutor:
    """Runs up to `jobs` cells at a time on this machine."""

    def __init__(self, jobs: int) -> None:
        self._pool, self._closing = ResourcePool(jobs), threading.Event()
        self._threads = ThreadPoolExecutor(jobs)

    def start(self, job: Job) -> Future[Outcome | None] | None:
        """Start `job` if cores and memory are free."""
        allocation = self._pool.acquire(job.request.memory)
        return allocation and self._threads.submit(self._run, job, allocation)

    def _run(self, job: Job, allocation: Allocation) -> Outcome | None:
        request = replace(job.request, memory=allocation.memory)
        try:
            return run_cell_process(
                request, job.directory, job.read_inputs(), self._closing.is_set, allocation.cores
            )
        finally:
            self._pool.release(allocation)

    def close(self) -> None:
        """Stop the running jobs, and wait for them."""
        self._closing.set()
        self._threads.shutdown()
