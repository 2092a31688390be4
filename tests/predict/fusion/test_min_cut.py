"""The cut beside a search through all sets of vertices."""

from itertools import combinations

from hypothesis import given, settings
from hypothesis import strategies as st

from analyzer.predict.fusion.min_cut import cheapest_cut

VERTICES = range(7)
some = st.sets(st.sampled_from(VERTICES))


def separates(cut, edges, starts, ends):
    reached = set(starts) - cut
    for _ in VERTICES:
        reached |= {successor for vertex in reached for successor in edges[vertex]} - cut
    return not reached & ends


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.tuples(*[st.integers(0, 9)] * 7), st.tuples(*[some] * 7), some, some)
def test_no_cut_is_cheaper(weights, successors, starts, ends):
    edges = {vertex: sorted(later for later in successors[vertex] if later > vertex) for vertex in VERTICES}
    cut = cheapest_cut(dict(enumerate(weights)), edges, sorted(starts), ends)
    cuts = (set(chosen) for size in range(8) for chosen in combinations(VERTICES, size))
    least = min(sum(weights[v] for v in each) for each in cuts if separates(each, edges, starts, ends))
    assert separates(cut, edges, starts, ends)
    assert sum(weights[vertex] for vertex in cut) == least


def test_of_equal_cuts_the_nearest_is_taken():
    assert cheapest_cut({0: 3, 1: 3, 2: 3}, {0: [1], 1: [2]}, [0], {2}) == {0}
