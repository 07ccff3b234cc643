from milepost.units import bytes_per_second, seconds


def test_durations_and_rates_are_parsed():
    assert [seconds(text) for text in ("0s", "90m", "1h30m", "2w1d")] == [0, 5400, 5400, 15 * 86400]
    assert [bytes_per_second(text) for text in ("500MB/s", "1.5GiB/s", None)] == [5e8, 1.5 * 2**30, None]
