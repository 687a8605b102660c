"""Cells on Dask distributed. Only JSON and files travel, so no disk need be shared."""

import logging
import math
import tempfile
import time
import uuid
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import distributed
import msgspec

from edgeq import __version__
from edgeq.experiments.results.records import Outcome
from edgeq.experiments.studies.cell_process import BUNDLE, LOG, Request, run_cell_process
from edgeq.experiments.studies.executors import Job, ResourcePool
from edgeq.utils import memory
from edgeq.utils.errors import EdgeqError, format_single_line, require
from edgeq.utils.files import write_atomically
from edgeq.utils.units import MIB, format_size

_CONNECT_SECONDS = 10
_MAX_PENDING_CELLS = 512
_WORKER_GROWTH_MIB = 64  # for the inputs and the results that pass through a worker

log = logging.getLogger(__name__)


class Cluster:
    """An executor on the Dask scheduler at `address`. A lost worker's cell starts again."""

    def __init__(self, address: str) -> None:
        try:
            self._client = distributed.Client(
                address, timeout=_CONNECT_SECONDS, set_as_default=False
            )
        except (OSError, ValueError) as error:
            raise EdgeqError(
                f"no Dask scheduler answers at {address} ({error}); "
                "start `dask scheduler`, and pass the address that it prints"
            ) from None
        workers = len(self._client.nthreads())
        log.info(f"The cluster has {workers} workers" if workers else "Waiting for a worker")
        self._threads = ThreadPoolExecutor(_MAX_PENDING_CELLS)

    def start(self, job: Job) -> Future[Outcome | None] | None:
        """Submit `job`, and return the future of its outcome."""
        request = msgspec.json.encode(job.request)
        task = self._client.submit(
            _run_on_worker,
            *(request, job.read_inputs(), __version__),
            key=f"{job.request.name}-{uuid.uuid4().hex}",
            priority=-job.request.cell.seed,
        )
        return self._threads.submit(self._collect, task, job.directory)

    def _collect(
        self, task: "distributed.Future[tuple[bytes, dict[str, bytes]]]", directory: Path
    ) -> Outcome | None:
        try:
            outcome, files = task.result()
        except distributed.CancelledError:
            return None
        except Exception as error:  # whatever went wrong there fails this cell alone
            return Outcome(problem=f"{type(error).__name__}: {format_single_line(error)}")
        finally:
            task.release()
        for name in (BUNDLE, LOG):
            if name in files:
                with write_atomically(directory / name) as file:
                    file.write(files[name])
        decoded: Outcome | None = msgspec.json.decode(outcome, type=Outcome | None)
        return decoded

    def close(self) -> None:
        """The scheduler cancels the tasks of a client that has gone, as it does after a kill."""
        self._client.close()
        self._threads.shutdown()


def _get_cell_memory_limit(worker: distributed.Worker, required_bytes: int) -> int | None:
    """Bytes that `worker` has for cells, or None for no limit. Refuses less than `required_bytes`.

    Dask applies `memory_limit` to the worker's own process alone, and each cell is a child of it.
    """
    if not (worker_limit := worker.memory_manager.memory_limit):
        return None
    worker_bytes = memory.get_rss_bytes()
    require(
        worker_bytes + required_bytes <= worker_limit,
        f"it needs about {format_size(required_bytes)}, and the worker's memory limit is "
        f"{format_size(worker_limit)}; start the workers with --memory-limit "
        f"{math.ceil((worker_bytes + required_bytes) / MIB) + _WORKER_GROWTH_MIB}MiB or more",
    )
    return int(worker_limit) - worker_bytes


def _run_on_worker(
    encoded: bytes, inputs: dict[str, bytes], version: str
) -> tuple[bytes, dict[str, bytes]]:
    if version != __version__:
        raise EdgeqError(f"a worker has edgeq {__version__}; install {version} there")
    request, worker = msgspec.json.decode(encoded, type=Request), distributed.get_worker()
    task = worker.state.tasks[worker.get_current_task()]
    pool: ResourcePool = vars(worker).setdefault(
        "edgeq_pool",
        ResourcePool(worker.state.nthreads, _get_cell_memory_limit(worker, request.memory)),
    )

    def is_cancelled() -> bool:
        """Dask cannot interrupt a thread, and only marks its task."""
        return task.state == "cancelled"

    while (allocation := pool.acquire(request.memory)) is None:
        if is_cancelled():
            return msgspec.json.encode(None), {}
        time.sleep(0.5)
    with ExitStack() as stack:
        stack.callback(pool.release, allocation)
        directory = Path(
            stack.enter_context(tempfile.TemporaryDirectory(dir=worker.local_directory))
        )
        outcome = run_cell_process(request, directory, inputs, is_cancelled, allocation.cores)
        file_names = [LOG, BUNDLE] if outcome and outcome.run else [LOG]
        return msgspec.json.encode(outcome), {
            name: (directory / name).read_bytes() for name in file_names
        }
