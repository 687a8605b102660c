"""Array type aliases, and `.npy` members of zip archives."""

import zipfile
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
NamedArrays = dict[str, Array]
T = TypeVar("T")


def write_array(archive: zipfile.ZipFile, name: str, array: Array) -> None:
    """Write `array` as the member `name`.npy, without the copy that `np.save` makes."""
    array = np.asarray(array, order="C")
    with archive.open(f"{name}.npy", "w") as member:
        np.lib.format.write_array_header_1_0(
            member, np.lib.format.header_data_from_array_1_0(array)
        )
        member.write(array.reshape(-1).view(np.uint8).data)


def read_array(archive: zipfile.ZipFile, name: str) -> Array:
    """Read the member `name`.npy. Raises `ValueError` or a zip error if it is corrupt."""
    with archive.open(f"{name}.npy") as member:
        array: Array = np.lib.format.read_array(member, allow_pickle=False)
        if member.read(1):  # zipfile verifies the CRC only at the end of a member
            raise ValueError(f"{name}.npy is longer than its header declares")
    return array


def read_arrays(archive: zipfile.ZipFile, directory: str) -> NamedArrays:
    """Read every array under `directory`, keyed by its name without that prefix."""
    members = dict.fromkeys(name.removesuffix(".npy") for name in archive.namelist())
    return {
        name: read_array(archive, f"{directory}/{name}")
        for name in select_by_prefix(directory, members)
    }


def select_by_prefix(directory: str, entries: Mapping[str, T]) -> dict[str, T]:
    """Return the items of `entries` under `directory/`, without that prefix."""
    prefix = f"{directory}/"
    return {
        key.removeprefix(prefix): item for key, item in entries.items() if key.startswith(prefix)
    }
