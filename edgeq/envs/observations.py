"""From a Gymnasium observation space to the layout of its observations."""

import functools
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import gymnasium
from gymnasium import spaces

from edgeq.envs.layout import (
    MAX_SENSOR_VALUES,
    VALUE_RANGES,
    KeyPath,
    ObservationLayout,
    Sensor,
    format_key,
)
from edgeq.envs.pixel_formats import detect_format, parse_pixel_format, require_color, split_shape
from edgeq.utils.errors import EdgeqError, format_single_line, require, require_choice

MIN_IMAGE_SIDE = 16  # a smaller array is usually a table of symbols or coordinates
_Entries = dict[KeyPath, Any]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ObservationOptions:
    """What the user chose about observations, as typed or as values. None means not given.

    Attributes:
        color: Whether frames keep the image's chroma.
        frame_size: The size of the network's image, as "WxH" or (width, height).
        crop: The region of the image to keep, as "X,Y,W,H" or four integers.
        image_key: The entry of a Dict or Tuple observation that is the image.
        pixel_format: RGB, BGR, RGBA, BGRA, YUV420 or GRAY, as the camera delivers it.
    """

    color: bool | None = None
    frame_size: str | tuple[int, int] | None = None
    crop: str | tuple[int, int, int, int] | None = None
    image_key: str | int | None = None
    pixel_format: str | None = None


def describe_observations(
    name: str,
    space: gymnasium.Space[Any],
    options: ObservationOptions,
    stored: ObservationLayout | None,
    trained_size: tuple[int, ...] | None = None,
) -> tuple[tuple[int, ...], ObservationLayout]:
    """Return the shape of the images in `space` as gray or RGB, and its observations' layout.

    With `stored`, the layout equals it, and describes the camera of this environment.

    Args:
        name: The environment's name, for messages.
        space: Its observation space.
        options: The user's choices.
        stored: The layout of the model or the demonstrations that the frames must match, if any.
        trained_size: The (height, width) of the images that `stored` was made from. It tells the
            padding of YUV420.

    Raises:
        EdgeqError: `space` has no image, is ambiguous, or conflicts with `options` or `stored`.
    """
    entries = dict(_iterate_entries(space))
    image_key = _find_image(name, entries, options.image_key, stored)
    box, source = entries.pop(image_key), f"{name} declares"
    shape = tuple(map(int, box.shape))
    chosen = parse_pixel_format(options.pixel_format)
    stored_format = stored.pixel_format if stored else None
    image_format = detect_format(shape, source, chosen, stored_format, trained_size)
    given = _parse_options(options)
    if stored is None:
        has_color = image_format.pixel_format != "GRAY"
        require(has_color or not options.color, f"{source} gray images; remove --color")
        given.setdefault("color", has_color)
        layout = ObservationLayout(**given, sensors=_choose_sensors(name, entries))
    else:
        layout = stored
        _check_against_stored(name, entries, given, stored)
        if stored.color:
            require_color(image_format, (chosen, stored_format), source)
    layout.check_crop(image_format.size)
    layout = replace(
        layout,
        image_key=image_key,
        pixel_format=image_format.pixel_format,
        array_shape=shape,
        value_range=_get_value_range(box),
    )
    is_plain_gray = image_format.pixel_format == "GRAY" and not image_format.channels_first
    return shape if is_plain_gray else image_format.picture_shape, layout


def _parse_options(options: ObservationOptions) -> dict[str, Any]:
    """Return the fields of `ObservationLayout` that `options` sets."""
    given: dict[str, Any] = {} if options.color is None else {"color": bool(options.color)}
    if options.frame_size is not None:
        given["frame_size"] = _parse_integers(options.frame_size, "--frame-size", "WxH", "x")[::-1]
    if options.crop is not None:
        given["crop"] = _parse_integers(options.crop, "--crop", "X,Y,W,H", ",")
    return given


def _parse_integers(value: Any, option: str, form: str, separator: str) -> tuple[int, ...]:
    try:
        parts = value.lower().split(separator) if isinstance(value, str) else value
        numbers = tuple(int(str(part)) for part in parts)
    except (TypeError, ValueError):
        numbers = ()
    require(
        len(numbers) == len(form.split(separator)),
        f"{option} must be {form} in whole pixels, not {value!r}",
    )
    return numbers


def _check_against_stored(
    name: str, entries: _Entries, given: dict[str, Any], stored: ObservationLayout
) -> None:
    color_option = "--gray" if stored.color else "--color"
    for field, value in given.items():
        option = color_option if field == "color" else "--" + field.replace("_", "-")
        require(
            value == getattr(stored, field),
            f"{option} conflicts with the frames of the model or demonstrations "
            f"({', '.join(['gray'] * (not stored.color) + stored.describe())}); remove it",
        )
    for sensor in stored.sensors:
        require(
            _describe_sensor(sensor.key, entries.get(sensor.key)) == sensor,
            f"the model reads the sensor {format_key(sensor.key)!r} of size {sensor.size}, and "
            f"{name} declares {format_single_line(entries.get(sensor.key, 'no such entry'))}; "
            "declare it as in training",
        )


def _iterate_entries(space: Any, key: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the path and the space of each entry of `space` that is no Dict or Tuple."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        items = space.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for part, inner in items:
            yield from _iterate_entries(inner, (*key, part))
    else:
        yield key, space


def _find_image(
    name: str, entries: _Entries, chosen: str | int | None, stored: ObservationLayout | None
) -> KeyPath:
    arrays = [key for key, s in entries.items() if isinstance(s, spaces.Box) and len(s.shape) > 1]
    stored_key = stored.image_key if stored else None
    if chosen is not None:
        keys = {format_key(key): key for key in arrays if key}
        require(keys, f"{name} observes no Dict or Tuple with an image; remove --image-key")
        require_choice("--image-key", str(chosen), keys)
        if stored_key and stored_key in arrays and stored_key != keys[str(chosen)]:
            raise EdgeqError(
                f"--image-key conflicts with the model or demonstrations, which use "
                f"{format_key(stored_key)!r}; remove it"
            )
        return keys[str(chosen)]
    if stored_key is not None and stored_key in arrays:
        return stored_key
    # With no other entry to confuse it with, a small array of pixel values is an image too.
    if () in arrays and (entries[()].dtype.kind in "iu" or (entries[()].high == 255).all()):
        return ()
    large = [key for key in arrays if sorted(entries[key].shape)[-2] >= MIN_IMAGE_SIDE]
    # A large array that is no single image is a candidate last, so that its error names the cause.
    candidates = [key for key in large if split_shape(entries[key].shape)] or large
    names = " or ".join(map(format_key, candidates or arrays))
    require(
        candidates,
        f"{name} does not observe images; add --render to take them from env.render()"
        + f", or --image-key {names} to use that array as the image" * bool(names),
    )
    require(len(candidates) == 1, f"{name} observes several images; add --image-key {names}")
    return candidates[0]


def _get_value_range(box: Any) -> tuple[float, float] | None:
    limits = float(box.low.min()), float(box.high.max())
    return limits if box.dtype.kind == "f" and limits in VALUE_RANGES else None


def _describe_sensor(key: KeyPath, space: Any) -> Sensor | None:
    if isinstance(space, spaces.Discrete):
        return Sensor(key, int(space.n), int(space.start))
    if isinstance(space, spaces.Box | spaces.MultiBinary | spaces.MultiDiscrete):
        size = int(math.prod(space.shape))
        return Sensor(key, size) if size else None
    return None


def _choose_sensors(name: str, entries: _Entries) -> tuple[Sensor, ...]:
    sensors, unused, remaining = [], [], MAX_SENSOR_VALUES
    for key, space in entries.items():
        if (sensor := _describe_sensor(key, space)) is None:
            unused.append(f"{format_key(key)!r} (not numeric)")
        elif len(space.shape) > 1 and sorted(space.shape)[-2] >= MIN_IMAGE_SIDE:
            unused.append(f"{format_key(key)!r} (another image)")
        elif sensor.size > remaining:
            unused.append(f"{format_key(key)!r} (over {MAX_SENSOR_VALUES} sensor values in all)")
        else:
            sensors.append(sensor)
            remaining -= sensor.size
    if unused:
        _warn_once(f"The policy does not see these entries of {name}: {', '.join(unused)}")
    return tuple(sensors)


@functools.cache  # a command may open its environment several times
def _warn_once(message: str) -> None:
    log.warning(message)
