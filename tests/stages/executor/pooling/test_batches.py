"""The pooling engine's bookkeeping, with a model whose vector for an input is that input."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenbus.schemas.params import BATCH_PRIORITY
from tokenbus.schemas.pooling import TokenizedEmbeddingReqInput
from tokenbus.stages.executor.pooling.batcher import Batcher
from tokenbus.stages.executor.pooling.engine import BROKEN, STEPS_AHEAD, PoolingEngine

POISON, OVERFLOWING = 255, 254
STEP_TOKENS, MAX_PADDING = 24, 4


class Rig:
    def __init__(self, slots=100):
        self.passes, self.vectors, self.ends = [], {}, []
        self.engine = PoolingEngine("it", self, Batcher(STEP_TOKENS, MAX_PADDING, 4), slots, self._keep)

    def pool(self, items):
        self.passes.append(items)
        if any(POISON in item.ids for item in items):
            raise RuntimeError("poison")
        if any(OVERFLOWING in item.ids for item in items):
            raise FloatingPointError
        return [bytes(item.ids) for item in items]

    def resolved(self):
        return {"dtype": "float16"}

    def add(self, rid, inputs, priority=0, tenant=""):
        job = TokenizedEmbeddingReqInput(rid=rid, route="r", inputs=inputs, priority=priority, tenant=tenant)
        self.engine.add(job, 1)

    def step(self):
        rows = self.engine.step()
        for rid, extras in zip(rows.rids, rows.extras, strict=True):
            assert (rid in self.vectors) == (extras.failure is None)
            self.ends.append((rid, extras.failure))

    def finish(self):
        while self.engine.busy:
            self.step()

    def _keep(self, batch):
        self.vectors |= zip(batch.rids, batch.vectors, strict=True)


INPUTS = st.lists(st.lists(st.integers(0, 253), min_size=1, max_size=30), min_size=1, max_size=8)
EVENTS = st.lists(st.tuples(INPUTS, st.integers(-1, 1)) | st.just("step") | st.integers(0, 9), max_size=25)


@settings(derandomize=True, deadline=None)
@given(EVENTS)
def test_each_job_that_is_not_stopped_ends_once_with_its_own_vectors(events):
    rig, wanted = Rig(), {}
    idle_room = rig.engine.room
    for number, event in enumerate(events):
        if isinstance(event, tuple):
            rig.add(str(number), *event)
            wanted[str(number)] = b"".join(map(bytes, event[0]))
        elif event == "step":
            if rig.engine.busy:
                rig.step()
        elif str(event) not in rig.vectors:
            rig.engine.stop(str(event))
            wanted.pop(str(event), None)
    rig.finish()
    assert rig.vectors == wanted
    assert sorted(rid for rid, _ in rig.ends) == sorted(rig.engine.take_ended()) == sorted(wanted)
    for items in rig.passes:
        lengths = [len(item.ids) for item in items]
        padded = len(lengths) * max(lengths)
        assert padded <= STEP_TOKENS or len(lengths) == 1
        assert padded - sum(lengths) <= MAX_PADDING
    assert idle_room > 0 < rig.engine.room


def test_inputs_of_several_requests_share_a_pass():
    rig = Rig()
    for rid, length in (("a", 4), ("b", 3), ("c", 4)):
        rig.add(rid, [[1] * length] * 2)
    rig.finish()
    assert len(rig.passes) == 1


def test_jobs_go_by_priority_and_then_by_age_whatever_their_lengths():
    rig = Rig()
    for rid, length, priority in (("old", 13, 0), ("new", 20, 0), ("low", 24, -1), ("urgent", 15, 1)):
        rig.add(rid, [[1] * length] * 2, priority)
    rig.finish()
    assert [rid for rid, _ in rig.ends] == ["urgent", "old", "new", "low"]


def test_an_input_that_breaks_the_model_fails_only_its_own_job():
    rig = Rig()
    for rid, inputs in (("a", [[1], [2]]), ("bad", [[3], [POISON]]), ("c", [[4]])):
        rig.add(rid, inputs)
    rig.finish()
    assert rig.ends == [("a", None), ("bad", BROKEN), ("c", None)]
    assert rig.vectors == {"a": b"\1\2", "c": b"\4"}


def test_output_that_is_not_finite_is_named_as_the_cause():
    rig = Rig()
    rig.add("bad", [[OVERFLOWING]])
    rig.finish()
    [(_, failure)] = rig.ends
    assert (failure.code, "--dtype bfloat16" in failure.message) == ("output_not_finite", True)


def test_a_suspect_runs_alone_and_the_others_carry_on_after_it():
    rig = Rig()
    rig.add("other", [[1] * 20, [2]])
    rig.step()
    with rig.engine.emptied():
        rig.add("suspect", [[3]])
        rig.finish()
        assert [item.job.rid for item in rig.passes[-1]] == ["suspect"]
    rig.finish()
    assert rig.vectors == {"suspect": b"\3", "other": b"\1" * 20 + b"\2"}


@pytest.mark.parametrize(("slots", "wanted"), [(100, STEPS_AHEAD // 2), (3, 3)])
def test_it_asks_for_only_a_few_steps_of_work(slots, wanted):
    rig, count = Rig(slots), 0
    while rig.engine.room > 0:
        rig.add(str(count), [[1] * STEP_TOKENS] * 2)
        count += 1
    assert count == wanted


def test_tenants_take_turns_whatever_their_priorities():
    rig = Rig()
    for rid in ("a1", "a2", "a3", "b1", "b2"):
        rig.add(rid, [[1] * STEP_TOKENS], priority=9 * (rid[0] == "a"), tenant=rid[0])
    rig.finish()
    assert [rid for rid, _ in rig.ends] == ["a1", "b1", "a2", "b2", "a3"]


def test_batch_work_has_short_passes_of_its_own_after_the_live_inputs_of_every_tenant():
    rig = Rig()
    rig.add("batch", [[1, 2]] * 4, BATCH_PRIORITY, "a")
    rig.add("live", [[3, 4]] * 13, -9, "b")
    rig.finish()
    passes = [[item.job.rid for item in items] for items in rig.passes]
    assert passes == [["live"] * 12, ["live"], ["batch"] * 2, ["batch"] * 2]
