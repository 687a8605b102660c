"""Parsing and formatting of counts, sizes and durations."""

import re
from decimal import Decimal

from edgeq.utils.errors import EdgeqError

MIB = 2**20

MAX_MAGNITUDE = 10**18  # fits in a signed 64-bit integer
_QUANTITY = re.compile(
    r"(?P<number>(?:[1-9]\d{0,2}(?:[,_]\d{3})+|\d+)(?:\.\d+)?(?:e\+?\d{1,2})?|\.\d+)"
    r"\s*(?P<unit>[a-z]*)"
)
_COUNT_UNITS = {"": 1, "k": 10**3, "m": 10**6}
_SIZE_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


def _parse_quantity(text: str | float, units: dict[str, int]) -> Decimal | None:
    match = _QUANTITY.fullmatch(str(text).strip().lower())
    if match is None or match["unit"] not in units:
        return None
    value = Decimal(match["number"].replace(",", "")) * units[match["unit"]]
    return value if value <= MAX_MAGNITUDE else None


def parse_count(text: str | int) -> int:
    """Parse `50k`, `1M`, `1e6`, `50_000` or `50,000`. Raises `EdgeqError` for other text."""
    # Many locales write fifty thousand as 50.000, so that form is rejected as ambiguous.
    ambiguous = re.fullmatch(r"\s*\d{1,3}\.000\s*", str(text))
    count = _parse_quantity(text, _COUNT_UNITS)
    if ambiguous or count is None or count != int(count):
        raise EdgeqError(f"{text!r} is not a count; write a whole number such as 50k, 1M or 50000")
    return int(count)


def parse_counts(text: str) -> list[int]:
    """Parse a comma list of counts. A comma between a digit and three more separates thousands.

    Raises:
        EdgeqError: An item is not a count, or its commas are ambiguous.
    """
    items = re.findall(r"[1-9]\d{0,2}(?:,\d{3}(?=\s*(?:,|$)))+|[^,]+", text.replace(", ", ",,"))
    counts: list[int] = []
    for item in items or [text]:
        # A count ends after its groups of zeros: 50,000,250,000 is two counts.
        parts = re.split(r"(?<=,000),(?!0)", item)
        if "," in item and not all(re.fullmatch(r"\d+(,000)+", part) for part in parts):
            raise EdgeqError(
                f"{item!r} could be one count or several; write {item.replace(',', '')} "
                f"or '{item.replace(',', ', ')}'"
            )
        counts += map(parse_count, parts)
    return counts


def parse_size(text: str | float) -> int:
    """Parse `128MB` (10^6), `128MiB` (2^20), `0.5 GB` or a plain number into bytes.

    Raises:
        EdgeqError: `text` is not a size.
    """
    size = _parse_quantity(text, _SIZE_UNITS)
    if size is None:
        raise EdgeqError(f"{text!r} is not a size; write it like 128MiB, 128MB or 0.5GB")
    return int(size)


def format_count(count: int) -> str:
    """Format `count` with a k or M suffix, if two decimals represent it exactly."""
    for unit, scale in (("M", 10**6), ("k", 10**3)):
        if count >= scale and count % (scale // 100) == 0:
            return f"{count / scale:g}{unit}"
    return str(count)


def format_duration(seconds: float) -> str:
    """Format `seconds` in days, hours or minutes to two significant digits, or in seconds."""
    for unit, scale in (("days", 86_400), ("hours", 3_600), ("minutes", 60)):
        if seconds >= 2 * scale:
            return f"{float(f'{seconds / scale:.2g}'):,g} {unit}"
    return f"{seconds:.0f} s"


def format_short_size(size: float) -> str:
    """Like `format_size`, without a zero decimal: "128 MiB"."""
    return format_size(size).replace(".0 ", " ")


def format_size(size: float) -> str:
    """Format `size`, in bytes, with a binary unit and one decimal: "128.0 MiB"."""
    for unit, scale in (("GiB", 2**30), ("MiB", MIB), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size:.0f} B"
