"""How much throughput is left when the requests are spread over several adapters, all in one batch.

    python benchmarks/make_model.py qwen3-8b models/qwen3-8b
    python benchmarks/lora.py models/qwen3-8b

It writes random adapters for all seven projections, starts a server with random weights, and runs the
workload over HTTP without them and with them. Other flags go to `tokenbus serve`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file

from tokenbus.cli.bench.client import Endpoint
from tokenbus.cli.bench.figures import HEADING, figures_of, table_row
from tokenbus.cli.bench.load import run_load
from tokenbus.cli.bench.workloads import WORKLOADS
from tokenbus.infra.process.broker import free_port
from tokenbus.stages.executor.lora.files import CONFIG, WEIGHTS
from tokenbus.stages.executor.lora.peft import sites_of
from tokenbus.stages.executor.models.registry import define_decoder


def write_adapter(shape, rank, folder):
    tensors = {}
    for site, _, layers in sites_of(shape).values():
        for layer in layers:
            for name, outputs in site.outputs.items():
                module = f"base_model.model.model.layers.{layer}.{name}"
                tensors[f"{module}.lora_A.weight"] = torch.randn(rank, site.inputs) * site.inputs**-0.5
                tensors[f"{module}.lora_B.weight"] = torch.randn(outputs, rank) * 0.1 * rank**-0.5
    folder.mkdir()
    save_file({name: tensor.bfloat16() for name, tensor in tensors.items()}, folder / WEIGHTS)
    (folder / CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))


@contextmanager
def serving(*flags):
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [sys.executable, "-m", "tokenbus", "serve", *map(str, ("--port", port, *flags))]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            if not any(url in line for line in server.stdout):
                sys.exit("The server did not start.")
            yield Endpoint(url, None)
        finally:
            server.terminate()


def measure(endpoint, workload, models):
    def run(load):
        # The load's processes take every second, third or fourth body, and each should get every model.
        bodies = load.bodies([], {})
        bodies = [body | {"model": models[(at + at // 4) % len(models)]} for at, body in enumerate(bodies)]
        return figures_of(run_load(endpoint, load.streams, bodies, load.turns))

    run(replace(workload, requests=workload.streams, output_tokens=16))
    return run(workload)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument(
        "--workload", choices=[name for name in WORKLOADS if name != "budget"], default="chat"
    )
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    options, others = parser.parse_known_args()
    shape, names = define_decoder(options.model, 16384), [f"a{at}" for at in range(options.adapters)]
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            write_adapter(shape, options.rank, Path(scratch, name))
        with serving(
            *("--model", options.model, "--served-model-name", "base", "--load-format", "dummy"),
            *("--max-model-len", 16384, "--data-dir", Path(scratch, "data"), "--enable-lora"),
            *("--max-loras", options.adapters, "--max-lora-rank", options.rank),
            *("--lora-modules", *(f"{name}={Path(scratch, name)}" for name in names), *others),
        ) as endpoint:
            base, adapted = (measure(endpoint, WORKLOADS[options.workload], one) for one in (["base"], names))
    print(HEADING, table_row("base", base), table_row("adapters", adapted), sep="\n")
    share = adapted["output_tokens_per_second"] / base["output_tokens_per_second"]
    print(f"{len(names)} adapters of rank {options.rank} keep {share:.1%}")


if __name__ == "__main__":
    main()
