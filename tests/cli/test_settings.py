import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from analyzer import AnalysisError
from analyzer.cli.settings import parse_setting


@pytest.mark.parametrize(
    ("texts", "value"),
    [
        (["10", " 10 ", "1_0"], 10),
        (["-1e-5"], -1e-5),
        (["False", "false", "FALSE"], False),
        (["None", "null"], None),
        (["16,32", "(16, 32)", "16, 32,"], (16, 32)),
        (["[a, true]", '["a", True]'], ["a", True]),
        (['{"a": null}', "{a: None}"], {"a": None}),
        (["'10'", '"10"'], "10"),
        *(([text], text) for text in ["relu", "none", "a.yaml", "~/a b/c.yaml", "org/b-7", "a=b", "1-2", "print(1)"]),
    ],
)
def test_values(texts, value):
    assert {repr(parse_setting(f"a.b={text}")[:]) for text in texts} == {repr(("a.b", value))}


@pytest.mark.parametrize("text", ["a", "a=", "=1", "a b=1", "a=[16, 32", "a=10,000", "a=(f(1), 2)"])
def test_what_cannot_be_read_is_refused(text):
    with pytest.raises(AnalysisError, match="cannot read"):
        parse_setting(text)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.text(max_size=12) | st.text("01a,.:-[]{}()'\\ \0", max_size=12))
def test_any_text_gives_a_value_or_a_clear_error(text):
    try:
        assert parse_setting(f"a={text}").name == "a"
    except AnalysisError as error:
        assert "cannot read" in str(error)
