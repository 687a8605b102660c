import pytest

from edgeq import EdgeqError
from edgeq.utils.units import parse_count, parse_counts, parse_size


@pytest.mark.parametrize("text", ["50k", "50K", " 50 k", "0.05M", "5e4", "50_000", "50,000", 50000])
def test_parse_count_accepts_common_notations(text):
    assert parse_count(text) == 50_000


@pytest.mark.parametrize("text", ["", "k", "-5", "1.5", "1,5k", "50.000", "5MB", "nan", "1e999"])
def test_parse_count_rejects_invalid_and_ambiguous_text(text):
    with pytest.raises(EdgeqError, match="not a count"):
        parse_count(text)


@pytest.mark.parametrize(
    ("text", "counts"),
    [
        ("50k,250k,1M", [50_000, 250_000, 1_000_000]),
        ("50k, 250k,", [50_000, 250_000]),
        ("50,000", [50_000]),
        ("1,000,000", [1_000_000]),
        ("50,000,250,000", [50_000, 250_000]),
        ("50,000, 1M", [50_000, 1_000_000]),
        ("500,1000", [500, 1000]),
        ("100, 200", [100, 200]),
        ("1000,500", [1000, 500]),
    ],
)
def test_parse_counts_distinguishes_thousands_separators_from_list_commas(text, counts):
    assert parse_counts(text) == counts


@pytest.mark.parametrize("text", ["100,200", "12,500,000"])
def test_an_ambiguous_list_is_refused(text):
    with pytest.raises(EdgeqError, match="one count or several"):
        parse_counts(text)


@pytest.mark.parametrize(
    ("text", "size"), [("128MB", 128e6), ("128mib", 2**27), ("0.5 GB", 5e8), ("4096", 4096)]
)
def test_parse_size_accepts_decimal_and_binary_units(text, size):
    assert parse_size(text) == size
