"""The picamera2 example, against a camera with that library's array layouts."""

import runpy
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import PONG, ROOT

from edgeq import Policy
from edgeq.envs.preprocessing import FrameConverter

IMAGE = np.zeros((210, 160, 3), np.uint8)
IMAGE[:100, :, 0] = IMAGE[:, :80, 2] = 200


class FakeCamera:
    """Delivers `IMAGE` twice, and then raises KeyboardInterrupt."""

    def create_preview_configuration(self, main):
        return main

    def configure(self, stream):
        assert stream["size"] == (160, 210)
        self.format = stream["format"]

    def start(self):
        self.remaining = 2

    def capture_array(self):
        if not self.remaining:
            raise KeyboardInterrupt
        self.remaining -= 1
        if self.format == "YUV420":
            array = np.full((315, 192), 128, np.uint8)
            array[:210, :160] = np.rint(IMAGE @ [0.299, 0.587, 0.114])
            return array
        channels = dict(zip("RGB", IMAGE.transpose(2, 0, 1), strict=True))
        channels["X"] = np.full((210, 160), 255, np.uint8)
        return np.dstack([channels[name] for name in reversed(self.format.rstrip("8"))])


@pytest.mark.parametrize("camera_format", ["RGB888", "BGR888", "XRGB8888", "XBGR8888", "YUV420"])
def test_each_camera_format_gives_the_frames_of_rgb(camera_format, monkeypatch, capsys):
    module = SimpleNamespace(Picamera2=lambda: nullcontext(FakeCamera()))
    monkeypatch.setitem(sys.modules, "picamera2", module)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    convert, frames = FrameConverter.convert, []

    def record_frame(*arguments):
        frames.append(convert(*arguments))
        return frames[-1]

    monkeypatch.setattr(FrameConverter, "convert", record_frame)
    with pytest.raises(KeyboardInterrupt):
        runpy.run_path(ROOT / "examples/picamera2_robot.py")["run_policy"](PONG, camera_format)
    policy = Policy.load(PONG)
    expected_actions = [policy.act(IMAGE), policy.act(IMAGE), policy.task.actions.index("NOOP")]
    assert capsys.readouterr().out.split() == [str(action) for action in expected_actions]
    assert np.abs(np.subtract(frames[:2], frames[2:], dtype=int)).max() <= 1
