"""A tiny model with random weights, served in float64, and a client of SGLang's native API."""

import json
import subprocess
from contextlib import contextmanager, suppress

import httpx
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from tests.gateway.calls import strict_json
from tests.gateway.stand import events_of, parse_event
from tests.stages.tokenizer.models import PLAIN, THINK_TOKENS, write_model
from tests.support.servers import PLAIN_HTTP, TOKENBUS, Server, environment, wait_until
from tokenbus.infra.process.broker import free_port
from tokenbus.stages.model.vocab import Vocab

BOS, EOS = 256, 257
BLOCK, SLOTS, MAX_SESSIONS, CONTEXT = 16, 4, 6, 16384
GREEDY = {"temperature": 0, "max_new_tokens": 12, "ignore_eos": True}
ENDLESS = GREEDY | {"max_new_tokens": CONTEXT - 1000, "stream_interval": 4}
STORY = "The ferry leaves the north pier at seven, calls at the two outer islands, and returns before dark."


class Tiny(Server):
    """Its `reference` is the same model in transformers."""

    def __init__(self, folder):
        write_model(folder, PLAIN + "{# </think> #}", added=THINK_TOKENS)
        self.tokenizer = Vocab.load(folder).tokenizer
        torch.manual_seed(0)
        config = LlamaConfig(
            vocab_size=self.tokenizer.get_vocab_size(),
            max_position_embeddings=CONTEXT,
            hidden_size=32,
            intermediate_size=64,
            num_hidden_layers=2,
            num_attention_heads=2,
            initializer_range=0.3,
            bos_token_id=BOS,
            eos_token_id=EOS,
        )
        self.reference = LlamaForCausalLM(config).requires_grad_(False)
        self.reference.save_pretrained(folder)
        self.reference.double()
        self._flags = (
            "--model",
            str(folder),
            "--served-model-name",
            "tiny",
            "--max-sessions",
            str(MAX_SESSIONS),
        )
        sizes = ("--block-size", BLOCK, "--max-num-seqs", SLOTS, "--num-gpu-blocks-override", CONTEXT // 2)
        super().__init__(*self._flags, "--dtype", "float64", *sizes, env={"OMP_NUM_THREADS": "1"})

    def ids(self, text, bos=True):
        return self.tokenizer.encode(text, add_special_tokens=bos).ids

    def logprobs(self, ids):
        """Row i has the distribution of the token after `ids[i]`."""
        return self.reference(torch.tensor([ids])).logits[0].double().log_softmax(-1)

    def greedy(self, ids, count=GREEDY["max_new_tokens"]):
        output = []
        for _ in range(count):
            output.append(int(self.logprobs(ids + output)[-1].argmax()))
        return output

    @contextmanager
    def gateway(self, *flags):
        """Another gateway on its bus."""
        port = free_port()
        command = [*TOKENBUS, "stage", "gateway", *self._flags, "--port", str(port), *flags]
        env = environment({"TOKENBUS_NATS_URL": self.nats_url})
        with (
            subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL) as process,
            httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, **PLAIN_HTTP) as http,
        ):

            def answers():
                with suppress(httpx.TransportError):
                    return http.get("/v1/models").is_success

            try:
                wait_until(answers)
                yield Gateway(process, http)
            finally:
                process.kill()


class Gateway:
    def __init__(self, process, http):
        self.process, self.http = process, http


def body_of(prompt, sampling=GREEDY, **fields):
    is_text = isinstance(prompt, str) or isinstance(prompt[0], str)
    return {"text" if is_text else "input_ids": prompt, "sampling_params": sampling} | fields


def generate(server, prompt, sampling=GREEDY, **fields):
    response = server.http.post("/generate", json=body_of(prompt, sampling, **fields))
    assert response.status_code == 200, response.text
    return strict_json(response.text)


def stream(server, prompt, sampling=GREEDY, **fields):
    """The events before the one [DONE]."""
    response = server.http.post("/generate", json=body_of(prompt, sampling, stream=True, **fields))
    assert response.status_code == 200, response.text
    *events, done = (data for _, data in events_of(response.text))
    assert done == "[DONE]"
    return events


@contextmanager
def streaming(server, prompt, sampling=ENDLESS, **fields):
    """Yields each event's id and data as it comes, and hangs up at the end of the block."""

    def events(lines):
        block = []
        for line in lines:
            if line and not line.startswith(":"):
                block.append(line)
            elif block:
                yield parse_event("\n".join(block))
                block = []

    with server.http.stream(
        "POST", "/generate", json=body_of(prompt, sampling, stream=True, **fields)
    ) as reply:
        assert reply.status_code == 200, reply.read()
        arriving = events(reply.iter_lines())  # Were it collected, it would close the connection.
        yield arriving


def last_of(events):
    return [data for _, data in events][-2]


def refused(server, body, path="/generate", status=400):
    """The error of a request that must get no event stream, although it asks for one."""
    response = server.http.post(path, content=json.dumps({"stream": True} | body))
    assert (response.status_code, response.headers["content-type"]) == (status, "application/json"), (
        response.text
    )
    error = response.json()["error"]
    assert error["code"] == status
    return error
