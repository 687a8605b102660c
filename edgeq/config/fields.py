"""The constraints on settings, and the parsing of values that a user typed."""

import functools
import sys
from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

import msgspec
from msgspec import Meta

from edgeq.utils.errors import EdgeqError, require, require_choice
from edgeq.utils.units import parse_count, parse_size

# Each `description` completes the error message "NAME must be ...".
Count = Annotated[int, Meta(ge=0, description="0 or more")]
PositiveCount = Annotated[int, Meta(gt=0, description="more than 0")]
ByteCount = Annotated[int, Meta(ge=0, description="0 or more", extra={"parse": parse_size})]
Fraction = Annotated[float, Meta(ge=0, le=1, description="from 0 to 1")]
NonNegative = Annotated[float, Meta(ge=0, le=sys.float_info.max, description="0 or more")]
Positive = Annotated[float, Meta(gt=0, le=sys.float_info.max, description="more than 0")]

_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "no", "off", "0"), False)


def limit_count(maximum: int) -> Meta:
    """Return the constraint for a count from 1 to `maximum`."""
    return Meta(gt=0, le=maximum, description=f"more than 0 and {maximum:,} or less")


def limit_to_keys(table: Mapping[str, object]) -> Meta:
    """Return the constraint for a key of `table`, to which a user may still add rows."""
    return Meta(extra={"choices": table})


@functools.cache
def _get_field_types(settings_class: type) -> dict[str, Any]:
    return get_type_hints(settings_class, include_extras=True)


@functools.lru_cache(maxsize=4096, typed=True)  # a study creates thousands of similar settings
def _check_range(settings_class: type, name: str, value: object) -> None:
    field_type = _get_field_types(settings_class)[name]
    try:
        msgspec.convert(value, field_type)
    except msgspec.ValidationError as error:
        expected = get_args(field_type)[1].description if get_origin(field_type) else None
        raise EdgeqError(f"{name} must be {expected or error}, not {value}") from None


def check_field(settings_class: type, name: str, value: Any) -> None:
    """Raise `EdgeqError` unless `value` meets the constraint on the field `name`."""
    field_type = _get_field_types(settings_class)[name]
    if get_origin(field_type) is Literal:
        require_choice(name, value, get_args(field_type))
    elif choices := _get_extra(field_type).get("choices"):
        require_choice(name, value, choices)
    else:
        _check_range(settings_class, name, value)


def parse_fields(settings_class: type, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Convert and check the values that a user gave for fields of `settings_class`.

    Args:
        settings_class: A dataclass with annotated fields.
        changes: Values or their text, such as `50k`, by field name. None is skipped.

    Raises:
        EdgeqError: A name is unknown, or a value is malformed or out of range.
    """
    field_types, parsed = _get_field_types(settings_class), {}
    for key, value in changes.items():
        require_choice("setting", name := key.strip().replace("-", "_"), field_types)
        if value is not None:
            parsed[name] = _parse_text(name, field_types[name], str(value).strip())
            check_field(settings_class, name, parsed[name])
    return parsed


def _get_extra(field_type: Any) -> dict[str, Any]:
    return (get_args(field_type)[1].extra or {}) if get_origin(field_type) is Annotated else {}


def _parse_text(name: str, field_type: Any, text: str) -> Any:
    base_type = get_args(field_type)[0] if get_origin(field_type) is Annotated else field_type
    if base_type is int:
        try:
            return _get_extra(field_type).get("parse", parse_count)(text)
        except EdgeqError as error:
            raise EdgeqError(f"{name}: {error}") from None
    if base_type is bool:
        require(text.lower() in _BOOLEANS, f"{name} must be true or false, not {text!r}")
        return _BOOLEANS[text.lower()]
    try:
        return float(text) if base_type is float else text.lower()
    except ValueError:
        raise EdgeqError(f"{name} must be a number such as 0.5 or 1e-4, not {text!r}") from None
