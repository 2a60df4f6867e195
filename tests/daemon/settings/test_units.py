import pytest

from pulsenet._errors import UsageError
from pulsenet_daemon.settings.units import parse_duration, parse_rate, parse_size

RATES = {
    25e6: ["25MB/s", "25MB", " 25 MBps\n", "25Mbytes/s", "200Mbit", "200mbit/s", "200 Mbps"],
    125e6: ["1Gbit", "1\xa0Gbit", "1Gb/s", "1GBits", ".125GB/s", "0.001Tbit"],
    2**20: ["1MiB/s", "1024KiB", "8Mibit"],
    10_000: ["10kB/s", "10KB/s", "80kbit", "10000B/s", "80000bps"],
}
SIZES = {
    20 * 10**9: ["20GB", "20 gb", "20G", " 20000MB\n", ".02TB", "20000000000", "20 GBytes"],
    20 * 2**30: ["20GiB", "20\xa0GiB", "20 gib", "20Gi", "20480MiB"],
}
DURATIONS = {
    1: ["1s", "1 second", "0.9s"],
    5400: ["90m", "1h30m", "1 hour 30 mins", "1.5H", " 5400 secs\n"],
    14 * 86_400: ["14d", "14\u202fd", "2w", "2 Weeks", "1w7d"],
    36_500 * 86_400: ["100y"],
}


def spellings(table):
    return [(text, value) for value, texts in table.items() for text in texts]


@pytest.mark.parametrize(("text", "bytes_per_second"), spellings(RATES))
def test_a_rate_is_read_in_bits_or_bytes_as_it_is_spelled(text, bytes_per_second):
    assert parse_rate("--max-upload", text) == pytest.approx(bytes_per_second)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "200",
        "200M",
        "MB/s",
        "-5MB",
        "1e9B",
        "infMB",
        "1,5MB",
        "25mb/s",
        "5MB/h",
        "5iB",
        "\u0665MB",
    ],
    ids=ascii,
)
def test_a_rate_that_would_take_a_guess_is_refused_with_examples(text):
    with pytest.raises(UsageError, match=r"^--max-upload takes a rate.*200Mbit or 25MB/s"):
        parse_rate("--max-upload", text)


@pytest.mark.parametrize("text", ["0MB/s", "9999B/s", "79kbit"])
def test_a_rate_that_would_look_like_a_stall_is_refused(text):
    with pytest.raises(UsageError, match=r"^--max-upload must be at least 10 kB/s"):
        parse_rate("--max-upload", text)


@pytest.mark.parametrize(("text", "seconds"), spellings(DURATIONS))
def test_the_parts_of_a_duration_add_up(text, seconds):
    assert parse_duration("--expires", text) == seconds


@pytest.mark.parametrize(
    "text",
    ["", "30", "d", "-1d", "1h30", "1,5h", "1.5.5h", "1e3s", "5ms", "1 month", "6M", "2027-01-01"],
)
def test_a_duration_that_would_take_a_guess_is_refused_with_examples(text):
    with pytest.raises(UsageError, match=r"^--expires takes a duration, such as 30d"):
        parse_duration("--expires", text)


@pytest.mark.parametrize("text", ["0d", "0.4s", "100y1s"])
def test_a_duration_is_neither_nothing_nor_endless(text):
    with pytest.raises(UsageError, match="from a second to 100 years"):
        parse_duration("--expires", text)


@pytest.mark.parametrize(("parse", "unit"), [(parse_rate, "MB"), (parse_duration, "s")])
def test_a_vast_number_is_refused_without_being_repeated(parse, unit):
    with pytest.raises(UsageError, match=r"^.{,200}$"):
        parse("--option", "9" * 5000 + unit)


@pytest.mark.parametrize(("text", "size"), spellings(SIZES))
def test_a_size_is_read_as_it_is_spelled(text, size):
    assert parse_size("--max-disk", text) == size


@pytest.mark.parametrize("text", ["", "60", "4.5x", "-1GB", "1,5GB", "20Gbit", "20GB/s", "inf"])
def test_what_is_no_size_is_refused_with_an_example(text):
    with pytest.raises(UsageError, match=r"--max-disk .*60GB"):
        parse_size("--max-disk", text)
