import pytest

from llmenv.common.reasoning import MARKS, open_mark, outside_reasoning, without_reasoning


@pytest.mark.parametrize("case", [str, str.upper, str.lower])
def test_every_listed_pair_hides_what_it_encloses(case):
    for start, end in (map(case, pair) for pair in MARKS):
        assert outside_reasoning(f"a{start}b{end}c") == ["a", "c"]
        assert without_reasoning(f"b{end}c") == "c"
        assert (open_mark(f"a{start}b"), without_reasoning(f"{start}b")) == (start, "")


def test_a_backslash_closes_reasoning_too():
    assert without_reasoning(r"<think>d4<\think>c4") == "c4"
