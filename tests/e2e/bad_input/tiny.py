"""A server whose model has random weights, thinking markers and tools, and which must never restart."""

from contextlib import contextmanager

from tests.stages.tokenizer.models import CALL_TOKENS, QWEN3, THINK_TOKENS, write_model
from tests.support.servers import Server

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 256,
    "eos_token_id": 257,
}
HELLO = {"messages": [{"role": "user", "content": "Grüß dich, 世界"}], "max_tokens": 3, "temperature": 0}


@contextmanager
def serve_tiny(folder):
    write_model(folder, QWEN3, added=THINK_TOKENS + CALL_TOKENS, config=CONFIG)
    with Server("--model", folder, "--served-model-name", "tiny", "--load-format", "dummy") as server:
        server.first_pids, server.first_answer = server.pids(), answer(server)
        yield server


def answer(server):
    reply = server.http.post("/v1/chat/completions", json=HELLO | {"return_token_ids": True})
    return reply.raise_for_status().json()["choices"][0]["token_ids"]


def assert_unharmed(server):
    assert answer(server) == server.first_answer
    assert server.http.get("/health").status_code == 200
    assert server.pids() == server.first_pids
    assert "Traceback" not in server.log
