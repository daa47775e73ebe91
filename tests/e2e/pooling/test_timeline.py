"""A request for vectors has a timeline like any other."""

from tests.gateway.observability.lines import STAGES


def test_an_embedding_is_timed_in_every_stage_but_decode(embedder):
    def counts():
        return {stage: embedder.metrics(stage=stage)["request_stage_seconds_count"] for stage in STAGES}

    before = counts()
    embedder.http.post("/v1/embeddings", json={"input": ["one", "two"]}).raise_for_status()
    gained = {stage: count - before[stage] for stage, count in counts().items()}
    assert gained == dict.fromkeys(STAGES, 1) | {"decode": 0}
