"""Reading a batch's input, however it was saved and wherever its pieces end."""

import json
from types import SimpleNamespace

import pytest

from tokenbus.gateway.api.batches.lines import Line, read_lines, result_line

pytestmark = pytest.mark.anyio

TEXTS = [json.dumps({"custom_id": name}, ensure_ascii=False) for name in ("Köln", "a\u2028b\x85", "🦊")]


async def lines_of(data, size):
    async def pieces():
        for start in range(0, len(data), size):
            yield data[start : start + size]

    return [line async for line in read_lines(pieces())]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
async def test_every_way_of_saving_gives_the_same_lines(encoding, end):
    data = end.join([TEXTS[0], "", " \t", TEXTS[1], TEXTS[2]]).encode(encoding)
    for size in (4, 5, 7, 1000):
        assert await lines_of(data, size) == list(zip((1, 4, 5), map(str.encode, TEXTS), strict=True))


async def test_a_stray_byte_and_a_joint_between_files_spoil_no_other_line():
    data = TEXTS[0].encode("latin-1") + b"\n" + TEXTS[0].encode("utf-8-sig") + b"\n"
    assert [line.custom_id() for line in await lines_of(data, 9)] == [None, "Köln"]


def test_a_result_is_one_line_for_any_reader():
    result = result_line(SimpleNamespace(id="batch_1"), Line(1, TEXTS[1].encode()), None, None)
    [line] = result.decode().splitlines()
    assert json.loads(line)["custom_id"] == "a\u2028b\x85"
