import json
import tracemalloc

import pytest

from analyzer.errors import AnalysisError
from analyzer.files import document
from analyzer.files.document import Field, dumps, open_document, read

BODY = {"format": "sample", "version": 1, "rows": [{"name": "größe", "n": 2**70}, {}], "none": [], "more": {"a": 1}}


@pytest.fixture
def load(tmp_path):
    def loaded(data):
        (tmp_path / "a.json").write_bytes(data)
        return read(tmp_path / "a.json", lambda parsed: open_document(parsed, "sample", 2).value)

    return loaded


def test_dumps_is_json_with_a_record_on_each_line():
    assert json.loads(dumps(BODY)) == BODY
    assert f'\n    {{"name": "gr\\u00f6\\u00dfe", "n": {2**70}}},\n' in dumps(BODY)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_an_editors_copy_reads_the_same(load, encoding):
    text = json.dumps(BODY, indent="\t", sort_keys=True, ensure_ascii=False).replace("\n", "\r\n")
    assert load(text.encode(encoding)) == BODY


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b" \n", "empty"),
        (dumps(BODY).encode()[:30], "damaged.*line 3"),
        (b'{"a": "\xff"}', "byte 7 is not utf-8"),
        (b"[" * 200_000, "nested too deeply"),
        (b'{"format": "sample", "version": 1, "version": 1}', "'version' twice"),
        (b'{"format": "sample", "version": ' + b"9" * 5_000 + b"}", "damaged"),
        (b"[]", 'not a sample: it has no "format"'),
        (b'{"format": "other"}', "not a sample: its format is 'other'"),
        (b'{"format": "sample"}', "version is missing"),
        (b'{"format": "sample", "version": 0}', "version must be 1 or more"),
        (b'{"format": "sample", "version": 3}', "version 3, newer than version 2.*upgrade"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_the_cause(load, data, cause):
    with pytest.raises(AnalysisError, match=rf"cannot read '.*a\.json': .*{cause}"):
        load(data)


def test_an_oversized_file_is_refused_unread(tmp_path):
    with open(tmp_path / "a.json", "wb") as stream:
        stream.truncate(document.MAX_BYTES + 1)
    tracemalloc.start()
    try:
        with pytest.raises(AnalysisError, match="too large: 268,435,457 bytes"):
            read(tmp_path / "a.json", Field)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def test_what_could_not_be_read_is_not_written(monkeypatch):
    monkeypatch.setattr(document, "MAX_BYTES", 20)
    with pytest.raises(AnalysisError, match="too large"):
        dumps(BODY)


def test_numbers():
    assert [Field(value).integer() for value in (0, 3.0, 2**100)] == [0, 3, 2**100]
    assert [Field(value).number() for value in (2, 0.5)] == [2.0, 0.5]
    for value in (True, -1, 1.5, 2.0**53, "3", None, 2**128, float("nan"), float("inf")):
        with pytest.raises(AnalysisError, match="must be"):
            Field(value).integer()
    for value in (True, -0.5, "3", 10**400, float("nan"), float("inf")):
        with pytest.raises(AnalysisError, match="must be"):
            Field(value).number()
    with pytest.raises(AnalysisError, match="below 3"):
        Field(3).integer(below=3)
