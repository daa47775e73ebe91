from hypothesis import given
from hypothesis import strategies as st

from tokenbus.stages.executor.arrivals import GROUP, REACH, Arrivals


def served(keys):
    """The indices of these arrivals, in the order of their places."""
    arrivals = Arrivals()
    places = [arrivals.place(key) for key in keys]
    assert len(set(places)) == len(places)
    return sorted(range(len(keys)), key=places.__getitem__)


def test_those_with_one_key_go_together():
    assert served(["a", None, "b", "a", None, "b"]) == [0, 3, 1, 2, 5, 4]


def test_one_key_cannot_keep_others_waiting():
    assert served(["a", None] + ["a"] * 1000).index(1) == GROUP
    assert served(["a", *map(str, range(REACH)), "a"])[-1] == REACH + 1


@given(st.lists(st.none() | st.sampled_from("abc"), max_size=300))
def test_those_with_one_key_or_none_keep_their_order(keys):
    order = served(keys)
    for key in set(keys):
        own = [index for index in order if keys[index] == key]
        assert own == sorted(own)
