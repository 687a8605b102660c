"""Reading of the entries of Dict and Tuple observations.

`source` begins each error message, as in "Robot-v0.step() returned".
"""

import reprlib
from typing import Any

import numpy as np

from edgeq.envs.layout import KeyPath, Sensor, format_key
from edgeq.utils.arrays import Array
from edgeq.utils.errors import EdgeqError

_MAX_FLOAT32 = float(np.finfo(np.float32).max)


def get_entry(observation: Any, key: KeyPath, source: str) -> Any:
    """Return the entry of `observation` at `key`. Raises `EdgeqError` if it is missing."""
    try:
        for part in key:
            if isinstance(observation, np.ndarray):  # an index would select a row of an image
                raise TypeError
            observation = observation[part]
    except (LookupError, TypeError):
        raise EdgeqError(
            f"{source} an observation without the entry {format_key(key)!r}; pass a dict or "
            "tuple with the entries that the model was trained with"
        ) from None
    return observation


def read_sensors(observation: object, sensors: tuple[Sensor, ...], out: Array, source: str) -> None:
    """Write the values of `sensors` in `observation` to `out`, a float32 vector of zeros.

    Raises:
        EdgeqError: An entry is missing, has the wrong size, or is not finite.
    """
    offset = 0
    for sensor in sensors:
        entry = get_entry(observation, sensor.key, source)
        try:
            _encode_entry(entry, sensor, out[offset : offset + sensor.size])
        except (TypeError, ValueError):
            start = sensor.one_hot_start
            expected = (
                f"{sensor.size} finite number{'s' * (sensor.size > 1)}"
                if start is None
                else f"an integer from {start} to {start + sensor.size - 1}"
            )
            found = reprlib.repr(entry.tolist() if hasattr(entry, "tolist") else entry)
            raise EdgeqError(
                f"{source} {found} for the sensor {format_key(sensor.key)!r}; expected {expected}"
            ) from None
        offset += sensor.size


def decode_sensors(vector: Array, sensors: tuple[Sensor, ...]) -> dict[str, list[float]]:
    """Return the values of each of `sensors` in the sensor `vector`, by its key."""
    decoded = {}
    for sensor in sensors:
        values, vector = vector[: sensor.size], vector[sensor.size :]
        if sensor.one_hot_start is not None:
            values = values.argmax(keepdims=True) + sensor.one_hot_start
        decoded[format_key(sensor.key)] = values.tolist()
    return decoded


def _encode_entry(entry: object, sensor: Sensor, out: Array) -> None:
    values: Array = np.asarray(entry, np.float64).ravel()
    if sensor.one_hot_start is not None:
        out[range(sensor.size).index(values.item() - sensor.one_hot_start)] = 1
    elif values.size == sensor.size and np.abs(values).max() <= _MAX_FLOAT32:  # False for NaN
        out[:] = values
    else:
        raise ValueError
