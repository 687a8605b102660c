"""`Policy` on a Raspberry Pi camera, through picamera2.

    python examples/picamera2_robot.py follower.edgeq [YUV420]

It prints each action until Ctrl-C. Replace `send_action` with the call to your motors.
"""

import sys
import time

from picamera2 import Picamera2

from edgeq import Policy

# picamera2 names a format by the bits of a little-endian word, so the array's order is the reverse.
PIXEL_FORMATS = {
    "RGB888": "BGR",
    "BGR888": "RGB",
    "XRGB8888": "BGRA",
    "XBGR8888": "RGBA",
    "YUV420": "YUV420",  # of shape (height * 3 / 2, stride); edgeq removes the padding
}


def send_action(action: object) -> None:
    print(action)


def run_policy(model: str, camera_format: str = "RGB888") -> None:
    policy = Policy.load(model, pixel_format=PIXEL_FORMATS[camera_format])
    height, width = policy.task.picture_shape[:2]
    period = policy.task.step_seconds or 1 / 15
    with Picamera2() as camera:
        # A preview configuration has full-range YUV, as edgeq expects. A video one does not.
        stream = {"format": camera_format, "size": (width, height)}
        camera.configure(camera.create_preview_configuration(main=stream))
        camera.start()
        try:
            while True:
                deadline = time.monotonic() + period
                send_action(policy.decode_action(policy.act(camera.capture_array())))
                time.sleep(max(0, deadline - time.monotonic()))
        finally:
            if (safe_action := policy.task.get_safe_env_action()) is not None:
                send_action(safe_action)


if __name__ == "__main__":
    run_policy(*sys.argv[1:])
