"""Who holds a job and who is to blame, and the output stages under replay and with two owners."""

import random
from collections import defaultdict

import pytest

from tests.stages.decoding.harness import APPLE, EOS, Reply, Stages, encode, logprobs_of, markers_of
from tokenbus.schemas.control import AbortReq, Claim, HolderNote, OutputSpec, StopReq
from tokenbus.schemas.outputs import BatchTokenIDOutput, Extras
from tokenbus.schemas.params import StopParams, TextParams, ThinkingParams
from tokenbus.stages.decoding import offsets as rows
from tokenbus.stages.detokenizer.stage import Detokenizer
from tokenbus.stages.output_processor.stage import OutputProcessor

SPEC = OutputSpec(
    prompt_len=1, context_from=0, context=[1], stop=StopParams(max_tokens=3), thinking=None, text=TextParams()
)
TEXT = (
    '<think>🦊 so</think>Hi 한.<tool_call>\n{"name": "find", "arguments": {"q": "é"}}\n</tool_call> The end'
)


@pytest.fixture
def stages():
    return Stages(markers=markers_of())


def claim(stages, rids, *, optimistic=False, **weights):
    stages.send(
        Claim(rid=rids[0], route="r", rids=rids, executor="e", spec=SPEC, optimistic=optimistic, **weights)
    )
    return stages.position


def test_an_optimistic_claim_stands_unanswered_only_if_it_is_the_first(stages):
    first = claim(stages, ["a"], optimistic=True)
    assert not stages.verdicts
    second = claim(stages, ["a"], optimistic=True)
    stages.row(0, [EOS], attempt=second)
    assert stages.row(0, [APPLE], attempt=first).tokens == [APPLE]
    assert [(verdict.attempt, verdict.granted) for verdict in stages.verdicts] == [(second, False)]


@pytest.mark.parametrize(("version", "weights"), [("1", "a"), ("2", "a"), ("1", "b")])
def test_only_a_sample_without_output_passes_to_other_weights(stages, version, weights):
    rids, scored = ["begun", "scored", "waiting"], Extras(prompt_logprobs=logprobs_of([1]))
    first = claim(stages, rids, weight_version="1", weights="a")
    stages.rows(("begun", 0, [APPLE], None), ("scored", 0, [], scored), attempt=first)
    stages.restart()
    second = claim(stages, rids, weight_version=version, weights=weights)
    stages.rows(*((rid, 0, [APPLE] * 3, None) for rid in rids), attempt=second)
    ends = [
        (len(one.tokens), one.finish.reason, one.finish.weight_version)
        for one in map(stages.replies.get, rids)
    ]
    whole, cut = (3, "length", version), [(1, "abort", "1"), (0, "abort", "1")]
    assert ends == ([whole] * 3 if (version, weights) == ("1", "a") else [*cut, whole])


def test_a_finished_sample_is_stopped_while_its_siblings_live_even_when_it_is_forgotten(stages, monkeypatch):
    monkeypatch.setattr(rows, "MAX_RECENT", 0)
    first = claim(stages, ["a", "b"])
    stages.rows(("a", 0, [APPLE] * 3, None), ("b", 0, [APPLE], None), attempt=first)
    claim(stages, ["a", "b"])
    assert stages.control == [StopReq(rids=["a"])] * 2
    assert [(sample.rid, sample.tokens) for sample in stages.verdicts[-1].samples] == [("b", 1)]


def test_a_finished_job_that_is_forgotten_runs_again_and_ends(stages, monkeypatch):
    monkeypatch.setattr(rows, "MAX_RECENT", 0)
    for _ in range(2):
        stages.row(0, [APPLE] * 3, attempt=claim(stages, ["a"]))
        assert stages.replies.pop("a").finish.reason == "length"
    assert (stages.control, len(stages.processor), len(stages.detokenizer)) == (
        [StopReq(rids=["a"])] * 2,
        0,
        0,
    )


@pytest.mark.parametrize(
    ("attempts", "fate"),
    [
        ("-", "free"),
        ("- -", "suspect"),
        ("- token -", "free"),
        ("released " * 9, "free"),
        ("released,running " * 9, "free"),
        ("- " * 30, "suspect"),
        ("- - alone alone", "suspect"),
        ("- - alone alone alone", "failed"),
        ("- - alone - alone released alone", "failed"),
        ("- - alone alone alone,token alone alone", "suspect"),
        ("- - alone alone alone,released", "suspect"),
        ("- - alone alone alone,survived " * 5, "free"),
    ],
)
def test_only_repeated_crashes_alone_fail_a_request(stages, attempts, fate):
    for events in attempts.split():
        attempt = stages.claim()
        for event in events.split(","):
            if event == "token":
                stages.row(0, [APPLE])
            elif event != "-":
                stages.send(HolderNote(rid="a", route="r", rids=["a"], attempt=attempt, event=event))
        stages.restart()
    stages.claim()
    if len(stages.processor):
        assert fate == ("suspect" if stages.verdicts[-1].suspect else "free")
    else:
        assert (fate, stages.replies["a"].finish.failure.code) == ("failed", "quarantined")


@pytest.mark.parametrize(
    ("attempts", "suspects"),
    [
        ("- " * 11, ""),
        ("- " * 12, "ab"),
        ("a - -", ""),
        ("a - a", "a"),
        ("ab b", "b"),
    ],
)
def test_a_holder_that_announces_what_it_runs_casts_suspicion_only_on_that(stages, attempts, suspects):
    for running in [*attempts.split(), "-"]:
        for rid in "ab":
            stages.send(Claim(rid=rid, route="r", rids=[rid], executor="e", spec=SPEC, announces=True))
            if rid in running:
                stages.send(
                    HolderNote(rid=rid, route="r", rids=[rid], attempt=stages.position, event="running")
                )
        stages.restart()
    assert "".join(verdict.rid for verdict in stages.verdicts[-2:] if verdict.suspect) == suspects


def traffic(stages, chance, requests):
    """Drives overlapping requests with takeovers and aborts, and returns the log that they made."""
    log, send, live = [], stages.send, {}
    stages.send = lambda message: (log.append(message), send(message))
    tokens, waiting = [*encode(TEXT), EOS], [f"{index:05}" for index in range(requests)]
    job = {"thinking": ThinkingParams(), "text": TextParams(split_reasoning=True, parse_tools=True)}
    while waiting or live:
        if waiting and len(live) < 4:
            live[waiting.pop()] = None
        rid = chance.choice(list(live))
        if (luck := chance.random()) < 0.04:
            stages.send(AbortReq(rid=rid, route="r", rids=[rid]))
        elif live[rid] is None or luck < 0.1:
            stages.claim(rid, strings=["한!", "The e"], **job)
            live[rid] = live[rid] or 0
        else:
            new = tokens[live[rid] : live[rid] + chance.randint(1, 9)]
            stages.row(live[rid], new, Extras(logprobs=logprobs_of(new)), rid=rid)
            live[rid] += len(new)
        if rid in stages.replies and stages.replies[rid].finish:
            del live[rid]
    return log


def with_rivals(new_logic, log, chance):
    """The output of owners that start from any earlier snapshot, take turns, and may never finish."""
    snapshots, owners, written = {0: new_logic().snapshot()}, [], []
    while len(log) not in snapshots:
        if not owners or chance.random() < 0.02:
            start, logic = chance.choice([max(snapshots), *snapshots]), new_logic()
            logic.restore(snapshots[start])
            owners = [*sorted(owners, key=lambda owner: owner[1])[-2:], [logic, start]]
        owner = chance.choice(owners)
        written += owner[0].handle(log[owner[1]], owner[1] + 1)
        owner[1] += 1
        if owner[1] == len(log) or chance.random() < 0.1:
            assert snapshots.setdefault(owner[1], state := owner[0].snapshot()) == state
    last = new_logic()
    last.restore(snapshots[len(log)])
    assert len(last) == 0
    return written


@pytest.mark.parametrize("remembered", [2, 1000])
@pytest.mark.parametrize("seed", range(6))
def test_rival_owners_change_no_reply_and_leave_nothing_behind(stages, monkeypatch, seed, remembered):
    chance = random.Random(seed)
    log = traffic(stages, chance, 30)
    monkeypatch.setattr(rows, "MAX_RECENT", remembered)
    judged = with_rivals(lambda: OutputProcessor(stages.vocab, stages.card), log, chance)
    judged = [message for message in judged if isinstance(message, BatchTokenIDOutput)]
    replies = defaultdict(Reply)
    for batch in with_rivals(lambda: Detokenizer(stages.vocab, stages.card), judged, chance):
        for row, rid in enumerate(batch.rids):  # as a gateway reads
            if not replies[rid].finish and batch.offsets[row] >= len(replies[rid].tokens):
                Stages._join(replies[rid], batch, row)
    assert replies == stages.replies


def test_tables_stay_flat_over_many_requests_with_aborts(stages, monkeypatch):
    monkeypatch.setattr(rows, "MAX_RECENT", 8 // rows.EARLY_FACTOR)
    traffic(stages, random.Random(0), 600)
    assert (len(stages.processor), len(stages.detokenizer)) == (0, 0)
    assert len(stages.processor.snapshot()) + len(stages.detokenizer.snapshot()) < 300


def test_new_samples_are_not_taken_for_repeats_when_the_logs_begin_again(stages, monkeypatch):
    monkeypatch.setattr(rows, "MAX_RECENT", 2)
    traffic(stages, random.Random(0), 10)
    stages.position = 0
    stages.claim()
    assert stages.stream([APPLE, EOS]).text == " apple"
