"""Fine-tunes Hugging Face's distilgpt2, unchanged, on a text file, and kills a worker on the way.

    export TAPEFLEET_EXTRAS=transformers
    scripts/python scripts/examples/distilgpt2.py [FILE]
    scripts/tapefleet train scripts/examples/distilgpt2.py --set text=FILE

Without a file it reads Python's own `argparse.py`. The first run downloads the model (350 MB).
With `--kill-after 0` no worker is killed, and the fingerprint is the same.
"""

import argparse
import json
import os
import signal
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from parameter_server import optim
from workers import Job, train

MODEL = "distilbert/distilgpt2"
TEXT = argparse.__file__
BATCH_SIZE = 4


def loss(model: Any, batch: dict[str, torch.Tensor]) -> Any:
    return model(input_ids=batch["tokens"], labels=batch["tokens"], use_cache=False)


def job(
    text: str = TEXT, name: str = MODEL, steps: int = 30, lr: float = 1e-4, context: int = 64
) -> Job:
    """`name` is a model on the hub, or a folder. The text's last rows are held out."""
    words = " ".join(Path(text).expanduser().read_text().split())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(words, verbose=False).input_ids)
    if len(tokens) < (needed := 2 * BATCH_SIZE * context):
        raise ValueError(f"{text} has {len(tokens)} tokens, and this job needs {needed}.")
    rows = tokens.unfold(0, context, context)
    return Job(
        model=AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        loss=loss,
        optimizer=optim.chain(optim.ClipByGlobalNorm(1.0), optim.AdamW(lr)),
        train={"tokens": rows[:-BATCH_SIZE]},
        validation={"tokens": rows[-BATCH_SIZE:]},
        batch_size=BATCH_SIZE,
        steps=steps,
        validate_every=10,
        micro_batches=2,
    )


def sample(model: Any, name: str, prompt: str) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(name)
    torch.manual_seed(0)
    tokens = model.generate(
        **tokenizer(prompt, return_tensors="pt"),
        max_new_tokens=40,
        do_sample=True,
        pad_token_id=tokenizer.eos_token_id,
    )
    return tokenizer.decode(tokens[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", default=TEXT)
    parser.add_argument("--name", default=MODEL, help="a model on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--kill-after", type=int, default=5, metavar="STEP")
    parser.add_argument("--prompt", default="The parser")
    flags = parser.parse_args()

    def on_step(row: dict[str, Any]) -> None:
        held_out = f", held out {row['validation']['loss']:.3f}" if "validation" in row else ""
        print(f"step {row['step']}: loss {row['loss']:.3f}{held_out}", flush=True)
        if row["step"] == flags.kill_after:
            pid = json.loads(Path(run_dir, "status.json").read_text())["workers"][0]["pid"]
            os.kill(pid, signal.SIGKILL)
            print(f"Killed the worker in process {pid}.")

    with tempfile.TemporaryDirectory() as run_dir:
        made = job(flags.text, flags.name, flags.steps)
        result = train(made, workers=2, run_dir=run_dir, on_step=on_step, progress=False)
        print(sample(result.model, flags.name, flags.prompt))
        print("fingerprint:", result.fingerprint)


if __name__ == "__main__":
    main()
