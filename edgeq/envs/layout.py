"""Where a task's observations hold the image and the sensors, and how they become frames."""

from dataclasses import dataclass, field

from edgeq.envs.pixel_formats import CHANNEL_COUNTS
from edgeq.specs import DQN_FRAMES, ObservationSpec
from edgeq.utils.errors import require

MIN_FRAME_SIDE, MAX_FRAME_SIDE = 16, 512
MAX_SENSOR_VALUES = 256
_MAX_ARRAY_SIDE = 2**14
VALUE_RANGES = ((0.0, 1.0), (0.0, 255.0), (-1.0, 1.0))

# The keys and indices that lead to an entry of a nested observation. () is the observation itself.
KeyPath = tuple[str | int, ...]


def format_key(key: KeyPath) -> str:
    """Return `key` as `--image-key` takes it, such as "cameras.0"."""
    return ".".join(map(str, key))


@dataclass(frozen=True)
class Sensor:
    """A numeric entry of a Dict or Tuple observation.

    Attributes:
        key: The path to the entry.
        size: The number of values that it adds to the sensor vector.
        one_hot_start: For a Discrete entry, which is one-hot encoded, its lowest value.
    """

    key: KeyPath
    size: int
    one_hot_start: int | None = None

    def __post_init__(self) -> None:
        require(self.key and self.size > 0, "a sensor needs a key and a positive size")


@dataclass(frozen=True)
class ObservationLayout:
    """The stored part of preprocessing. The defaults describe a single image, seen in gray.

    The first four attributes define the network's input. The others describe one camera, and are
    not compared: a model may run on another camera than it was trained with.

    Attributes:
        frame_size: The (height, width) that the image is resized to.
        color: Whether frames keep the image's chroma.
        crop: The (x, y, width, height) of the region that is kept, in the image's pixels.
        sensors: The entries that form the sensor vector, in order.
        image_key: The path to the image in a Dict or Tuple observation.
        pixel_format: The image's pixel format. None is GRAY or RGB, by the array's shape.
        array_shape: The shape that the environment declares for the image's array. None is the
            task's `picture_shape`.
        value_range: The (black, white) values of float images. None allows only integers.

    Raises:
        EdgeqError: An attribute is out of range.
    """

    frame_size: tuple[int, int] = DQN_FRAMES.size
    color: bool = False
    crop: tuple[int, int, int, int] | None = None
    sensors: tuple[Sensor, ...] = ()
    image_key: KeyPath = field(default=(), compare=False)
    pixel_format: str | None = field(default=None, compare=False)
    array_shape: tuple[int, ...] | None = field(default=None, compare=False)
    value_range: tuple[float, float] | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        height, width = self.frame_size
        require(
            all(MIN_FRAME_SIDE <= side <= MAX_FRAME_SIDE for side in self.frame_size),
            f"each side of --frame-size must be from {MIN_FRAME_SIDE} to {MAX_FRAME_SIDE} pixels, "
            f"not {width}x{height}",
        )
        require(
            not self.color or height % 2 == width % 2 == 0,
            f"color needs an even width and height, not {width}x{height}; change --frame-size, "
            "or add --gray",
        )
        require(
            self.crop is None or (min(self.crop[:2]) >= 0 and min(self.crop[2:]) > 0),
            f"--crop X,Y,W,H needs X and Y of 0 or more, and W and H of 1 or more, not {self.crop}",
        )
        require(
            self.observation_spec.sensor_count <= MAX_SENSOR_VALUES,
            f"a model takes at most {MAX_SENSOR_VALUES} sensor values",
        )
        require(
            all(0 < side <= _MAX_ARRAY_SIDE for side in self.array_shape or ())
            and len(self.array_shape or ()) <= 3,
            f"an image has at most three axes of 1 to {_MAX_ARRAY_SIDE}, not {self.array_shape}",
        )
        require(self.pixel_format in (None, *CHANNEL_COUNTS), "the pixel format is unknown")
        require(self.value_range in (None, *VALUE_RANGES), "the range of float pixels is unknown")

    @property
    def observation_spec(self) -> ObservationSpec:
        """The specification of the frames."""
        sensor_count = sum(sensor.size for sensor in self.sensors)
        return ObservationSpec(self.frame_size, self.color, sensor_count)

    def describe(self) -> list[str]:
        """Return the parts of the protocol string. The default layout has none."""
        parts = ["color"] * self.color
        if self.frame_size != DQN_FRAMES.size:
            parts.append("frames {1}x{0}".format(*self.frame_size))
        if self.crop:
            parts.append("crop {2}x{3}+{0}+{1}".format(*self.crop))
        if self.sensors:
            parts.append("sensors " + " ".join(format_key(sensor.key) for sensor in self.sensors))
        return parts

    def check_crop(self, image_size: tuple[int, ...]) -> None:
        """Raise `EdgeqError` unless `crop` lies within an image of (height, width) `image_size`."""
        if self.crop:
            (x, y, width, height), (image_height, image_width) = self.crop, image_size
            require(
                x + width <= image_width and y + height <= image_height,
                f"--crop {x},{y},{width},{height} extends beyond the image, which is "
                f"{image_width} pixels wide and {image_height} high",
            )
