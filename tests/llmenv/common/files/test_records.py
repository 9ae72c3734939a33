import random
from collections import Counter

import pytest

from llmenv.common.errors import InputError
from llmenv.common.files import records
from llmenv.common.files.records import Records, Scan, sample
from llmenv.common.files.skips import Skips


@pytest.fixture
def numbers(tmp_path):
    """Writes a word a line, and gives a reader that takes numbers. `parsed` lists the words that it looked into."""

    def parse(line, word):
        write.parsed.append(word)
        if not word.strip().isdecimal():
            raise InputError("no number")
        return int(word)

    def write(words):
        (tmp_path / "file").write_text("\n".join(map(str, words)))
        return lambda skips: Records(tmp_path / "file", lambda text: Scan(text.lines(), parse, "number"), skips)

    write.parsed = []
    return write


def algorithm_r(items, limit, seed):
    """The sample that stored evaluations depend on."""
    rng, kept = random.Random(seed), list(items[:limit])
    for seen in range(limit, len(items)):
        if (slot := rng.randrange(seen + 1)) < limit:
            kept[slot] = items[seen]
    return sorted(kept)


def test_a_clean_file_gives_the_stored_sample_and_only_that_is_parsed(numbers):
    assert sample(numbers(range(6000))(None), 20, 3) == algorithm_r(range(6000), 20, 3)
    assert len(numbers.parsed) == 20


@pytest.mark.parametrize(("size", "check_all"), [(50, False), (6000, True)])
def test_a_small_file_is_checked_whole_as_is_any_on_request(numbers, size, check_all):
    skips = Skips(check_all=check_all)
    assert sample(numbers(["bad", *range(size)])(skips), 5, 0) == algorithm_r(range(size), 5, 0)
    assert skips.count == 1


def test_strict_stops_at_a_bad_record_outside_the_sample(numbers):
    with pytest.raises(InputError, match="line 6001: no number"):
        sample(numbers([*range(6000), "bad"])(Skips(strict=True)), 1, 0)


def test_bad_records_leave_the_sample_whole_and_uniform(numbers, monkeypatch):
    monkeypatch.setattr(records, "CHECKED_WHOLE", 0)
    read, counts = numbers([0, *["bad"] * 20, *range(1, 10)]), Counter()
    for seed in range(500):
        chosen = sample(read(Skips()), 4, seed)
        assert len(chosen) == 4 and chosen == sorted(set(chosen))
        counts.update(chosen)
    assert all(160 < counts[number] < 240 for number in range(10))  # 200, with a standard deviation of 11.


def test_a_large_file_gives_the_few_valid_records_that_it_has(numbers):
    with pytest.warns(UserWarning, match="Skipped 6,000 bad records"):
        assert sample(numbers([1, *["bad"] * 6000, 2])(None), 5, 0) == [1, 2]
    with pytest.raises(InputError, match="no usable number"):
        sample(numbers(["bad"] * 6000)(None), 5, 0)
