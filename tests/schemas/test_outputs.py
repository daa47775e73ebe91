import pytest

from tokenbus.schemas.codec import decode, encode
from tokenbus.schemas.outputs import (
    BatchSampledOutput,
    BatchStrOutput,
    BatchTokenIDOutput,
    Extras,
    GapError,
    unseen,
)


@pytest.mark.parametrize(("received", "new"), [(2, [7, 8]), (3, [8]), (4, []), (9, [])])
def test_what_a_row_repeats_is_dropped(received, new):
    assert unseen([7, 8], 2, received) == new


def test_a_row_ahead_of_its_reader_is_a_gap():
    with pytest.raises(GapError, match="position 2 where 1 was due"):
        unseen([7, 8], 2, 1)


@pytest.mark.parametrize("kind", [BatchSampledOutput, BatchTokenIDOutput, BatchStrOutput])
def test_a_row_fills_every_column(kind):
    values = {
        "rids": "a",
        "routes": "b",
        "attempts": 1,
        "offsets": 2,
        "token_ids": [3],
        "extras": Extras(source=4),
        "reasoning_tokens": 5,
        "texts": "c",
        "reasonings": "d",
    }
    row = {name: value for name, value in values.items() if name in kind.columns()}
    batch = kind()
    batch.append(*row.values())
    assert batch.rows() == [tuple(row.values())]
    assert decode(encode(batch)) == kind(**{name: [value] for name, value in row.items()})
