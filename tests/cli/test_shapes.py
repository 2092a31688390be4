import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from analyzer import AnalysisError
from analyzer.cli.scale import parse_vary
from analyzer.cli.shapes import InputSpec, parse_input, parse_limit, parse_resolution

PIECES = [*"0139xX×*,()[]=: _-.e٣²\n\0", "224", "ids", "int64", "torch.", "torch.Size(", "seq=", "9" * 20, "all"]
TEXTS = st.text(max_size=20) | st.lists(st.sampled_from(PIECES), max_size=10).map("".join)
seeded = settings(derandomize=True, max_examples=400, deadline=None, database=None)


@pytest.mark.parametrize(
    "text",
    [
        "1x3x224x200",
        "1,3,224,200",
        "(1, 3, 224, 200)",
        "[1,3,224,200]",
        " 1 X 3 × 224 * 200 ",
        "1 3 224 200",
        "(1,3,224,200,)",
        "torch.Size([1, 3, 224, 200])",
    ],
)
def test_spellings_of_a_shape_agree(text):
    assert parse_input(text) == (None, (1, 3, 224, 200), None)
    assert parse_input(f"x = {text} : torch.Half") == ("x", (1, 3, 224, 200), "float16")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        *((text, "cannot read the shape") for text in ["", "1x", "1xx3", "1x-3", "1.5x3", "(1,3", "1,024", "1,3x4"]),
        ("1x0x3", "at least 1"),
        ("1x3:int65", "did you mean 'int6"),
        ("a b=1x3", "not the name of an argument"),
        ("=1x3", "not the name of an argument"),
        ("x".join(["2"] * 17), "too large"),
        ("999999999x999999999", "too large"),
    ],
)
def test_a_bad_input_is_refused_with_the_cause(text, cause):
    with pytest.raises(AnalysisError, match=cause):
        parse_input(text)


def test_other_sizes():
    assert parse_resolution("224") == (224, 224)
    assert parse_resolution("480x640") == (480, 640)
    assert parse_input("t=():long") == ("t", (), "int64")
    assert parse_vary("Seq = 1, 2,4,") == parse_vary("seq=(1 2 4)") == ("seq", [1, 2, 4])


@seeded
@given(TEXTS)
def test_any_text_gives_a_result_or_a_clear_error(text):
    for parse in (parse_input, parse_resolution, parse_limit, parse_vary):
        try:
            result = parse(text)
        except AnalysisError as error:
            assert len(str(error)) > 20
        else:
            assert parse is not parse_input or parse_input(str(result)) == result


@seeded
@given(
    st.sampled_from([None, "x", "input_ids"]),
    st.lists(st.integers(1, 4096), max_size=4).map(tuple),
    st.sampled_from([None, "bool", "bfloat16"]),
)
def test_what_is_printed_can_be_passed_back(name, shape, dtype):
    assert parse_input(str(InputSpec(name, shape, dtype))) == (name, shape, dtype)
