import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from analyzer.render.rows import module_rows, split_rows, wrappers
from tests.render.samples import module, report_of, stack

MACS = [("macs", None)]


def lines(report, measures=MACS, **options):
    return [(row.depth, row.label, row.repeat, *row.amounts) for row in module_rows(report, measures, **options)]


def labels(*modules, **options):
    return [row.label for row in module_rows(report_of(module(""), *modules, **options), MACS)[1:]]


def test_a_folded_row_and_those_under_it_are_totals():
    assert lines(stack()) == [
        (0, "(total)", 1, 1_000 + 4 * (50 + 1_200 + 800) + 800),
        (1, "stem", 1, 1_000),
        (1, "layers.0-3", 4, 4 * (50 + 1_200 + 800)),
        (2, "up", 1, 4 * 1_200),
        (2, "down", 1, 4 * 800),
        (2, "(own)", 1, 4 * 50),
        (1, "spare", 1, 0),
        (1, "drop", 1, 0),
        (1, "head", 1, 800),
    ]


def test_a_depth_cut_keeps_hidden_work_in_the_ancestor():
    assert lines(stack(), max_depth=0) == [(0, "(total)", 1, 10_000)]
    assert lines(stack(), max_depth=1)[1:4] == [(1, "stem", 1, 1_000), (1, "layers", 1, 8_200), (1, "spare", 1, 0)]


def test_wrappers_use_up_no_level():
    report = report_of(*map(module, ["", "a", "a.b", "a.b.up", "a.b.up.x", "a.b.up.y", "a.b.down"]))
    assert [line[:2] for line in lines(report, max_depth=1)[1:]] == [(1, "a"), (2, "b"), (3, "up"), (3, "down")]
    assert len(lines(report, max_depth=0)) == 1


def test_folds_within_folds_multiply():
    modules = [module("")]
    for a in range(3):
        modules += [module(f"{a}"), module(f"{a}.experts", calls=0)]
        modules += [module(f"{a}.experts.{b}", macs=7) for b in range(5)]
    assert lines(report_of(*modules))[1:] == [(1, "0-2", 3, 3 * 5 * 7), (2, "experts.0-4", 5, 3 * 5 * 7)]


@pytest.mark.parametrize(
    "other", [{"macs": 10**12 + 1}, {"kind": "Other"}, {"calls": 2}, {"calls": 0}, {"shape": (3, 2)}], ids=str
)
def test_blocks_that_differ_at_all_stay_apart(other):
    same = [module(f"{n}", macs=10**12) for n in range(2)]
    assert labels(*same, module("2", **{"macs": 10**12, **other})) == ["0-1", "2"]


def test_equal_totals_with_different_insides_stay_apart():
    first = [module("0"), module("0.a", macs=1), module("0.b", macs=2)]
    assert labels(*first, module("1"), module("1.a", macs=2), module("1.b", macs=1)) == ["0", "a", "b", "1", "a", "b"]
    assert labels(*first, module("1"), module("1.a", macs=1), module("1.c", macs=2)) == ["0", "a", "b", "1", "a", "c"]
    assert labels(module("0"), module("1"), unknown=[("1", "mylib::op", 1)]) == ["0", "1"]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["block_9", "block_10", "block_11"], ["block_9-11"]),
        (["q_proj", "k_proj", "v_proj"], ["q_proj", "k_proj", "v_proj"]),
        (["norm1", "norm2"], ["norm1", "norm2"]),
        (["0", "2", "3"], ["0", "2-3"]),
        (["a1", "b2", "c3"], ["a1", "b2", "c3"]),
    ],
)
def test_only_names_that_count_upward_fold(names, expected):
    assert labels(*map(module, names)) == expected


def test_a_tree_deeper_than_the_call_stack():
    chain = [module(".".join("a" * depth), macs=1) for depth in range(1_100)]
    assert lines(report_of(*chain))[1_099] == (1_099, "a", 1, 1)


TREES = st.recursive(
    st.tuples(st.integers(0, 2), st.just([])),
    lambda trees: st.tuples(st.integers(0, 2), st.lists(st.tuples(trees, st.integers(1, 3)), max_size=3)),
    max_leaves=8,
)


def flatten(tree, name=""):
    yield module(name, macs=tree[0], params=tree[0] % 2)
    for at, child in enumerate(child for child, times in tree[1] for _ in range(times)):
        yield from flatten(child, f"{name}.{at}".lstrip("."))


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(TREES, st.sampled_from([None, 1, 2, 3]), st.booleans())
def test_every_row_is_the_sum_of_those_under_it(tree, max_depth, fold):
    report = report_of(*flatten(tree))
    rows = module_rows(report, [("macs", None), ("params", None)], max_depth=max_depth, fold=fold)
    assert rows[0].amounts == (sum(entry.macs for entry in report.entries), sum(m.params for m in report.modules))
    assert max_depth is None or max(row.depth for row in rows) <= max_depth + len(wrappers(report))
    for at, row in enumerate(rows):
        stop = next((n for n in range(at + 1, len(rows)) if rows[n].depth <= row.depth), len(rows))
        under = [other.amounts for other in rows[at + 1 : stop] if other.depth == row.depth + 1]
        assert not under or tuple(map(sum, zip(*under))) == row.amounts


def test_a_split_is_largest_first_and_keeps_what_has_no_macs():
    rows = split_rows(stack(train=True), "operator", [("macs", None), ("flops", None)])
    assert [(row.label, *row.amounts) for row in rows] == [
        ("(total)", 31_000, 62_006),
        ("mm", 20_000, 40_000),
        ("linear", 11_000, 22_000),
        ("relu", 0, 6),
    ]
