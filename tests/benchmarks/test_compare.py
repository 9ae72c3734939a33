from benchmarks.__main__ import change
from benchmarks.harness import Result


def test_only_changes_over_five_percent_are_marked():
    old = [Result("GAE", "steps/s", 100), Result("Memory", "MB", 100, lower_is_better=True)]
    assert [change(Result("GAE", "steps/s", value), old) for value in (104, 110, 90)] == [
        "",
        "+10% better",
        "-10% WORSE",
    ]
    assert change(Result("Memory", "MB", 110, lower_is_better=True), old) == "+10% WORSE"
    assert change(Result("New", "MB", 1), old) == ""


def test_a_slower_machine_is_no_change_where_there_is_a_baseline():
    assert change(Result("Rules", "plies/s", 50, "other", 5), [Result("Rules", "plies/s", 100, "other", 10)]) == ""
