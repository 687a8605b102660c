"""The warning of `run` for live frames that are far from the training frames."""

import logging
from pathlib import Path

from edgeq.inference.frame_comparison import FrameComparison
from edgeq.specs import ObservationSpec
from edgeq.storage.run_directory import RunDirectory
from edgeq.storage.training_frames import read_training_frames
from edgeq.utils.arrays import Array

_SAMPLE_PERIOD, _SAMPLE_COUNT = 4, 16

log = logging.getLogger(__name__)


class FrameMonitor:
    """Samples the first frames of `spec`, and warns once if they are unlike the model's at `path`.

    It does nothing for a run's directory, whose frames are in a replay too large for a device.
    """

    def __init__(self, path: Path, spec: ObservationSpec) -> None:
        self._comparison, self._step_count = None, 0
        if not RunDirectory(path).exists():
            self._comparison = FrameComparison(read_training_frames(path), spec)

    def add_frame(self, frame: Array) -> None:
        """Take the live `frame` of one step."""
        if self._comparison is None:
            return
        self._step_count += 1
        if self._step_count % _SAMPLE_PERIOD == 0:
            self._comparison.add_frame(frame)
        if self._step_count == _SAMPLE_PERIOD * _SAMPLE_COUNT:
            self.finish()

    def finish(self) -> None:
        """Report on the frames so far, and ignore later ones."""
        comparison, self._comparison = self._comparison, None
        if comparison and (mismatch := comparison.find_mismatch()):
            log.warning(f"The {mismatch.cause}; {mismatch.fix}. `edgeq preview` shows both")
