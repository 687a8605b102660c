"""Recording of an episode as a GIF."""

from pathlib import Path

from PIL import Image

from edgeq.envs.base import Envs, Step
from edgeq.utils.files import write_atomically

MAX_STEPS = 3_600  # four minutes of Atari; Pillow holds every image until the end
_MAX_SIDE_PIXELS = 256


class GifWriter:
    """Records the first episode of environment 0 of `envs`, for up to `MAX_STEPS` steps."""

    def __init__(self, envs: Envs) -> None:
        self._envs = envs
        self._images: list[Image.Image] = []
        self._is_recording = True

    def add_frame(self, step: Step) -> None:
        """Capture the environment's current image, unless the recording ended before `step`."""
        if self._is_recording:
            image = Image.fromarray(self._envs.get_image().squeeze())
            image.thumbnail((_MAX_SIDE_PIXELS, _MAX_SIDE_PIXELS))
            self._images.append(image.quantize(method=Image.Quantize.FASTOCTREE))
            self._is_recording = not step.last[0] and len(self._images) < MAX_STEPS

    def save(self, path: Path) -> None:
        """Write the captured images, of which there must be one or more, to `path`."""
        first, *rest = self._images
        # GIF durations are in units of 10 ms, and viewers slow down those under 20 ms.
        milliseconds = 10 * max(2, round(100 * (self._envs.task.step_seconds or 0.07)))
        with write_atomically(path) as file:
            first.save(
                file,
                "GIF",
                save_all=True,
                append_images=rest,
                duration=milliseconds,
                loop=0,
                optimize=False,
            )
