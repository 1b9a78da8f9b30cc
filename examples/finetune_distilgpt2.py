"""Fine-tunes distilgpt2 on a few paragraphs, with its operator calls checked by a server.

    pip install transformers
    msprobe-server --port 8000 --tls certs/
    python examples/finetune_distilgpt2.py --server localhost:8000 --tls certs/

It trains twice from one seed, without and with `attach`, and confirms that the results are bit-identical.
"""

import argparse
import contextlib
import hashlib
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import msprobe_lite as msprobe

MODEL = "distilbert/distilgpt2"
BATCH, LENGTH = 2, 48


def fine_tune(model: torch.nn.Module, batches: torch.Tensor) -> list[float]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    losses = []
    for tokens in batches:
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def digest(tensors: list[torch.Tensor]) -> str:
    hashed = hashlib.sha256()
    for tensor in tensors:
        hashed.update(tensor.detach().cpu().contiguous().numpy())
    return hashed.hexdigest()[:16]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--server", help="HOST:PORT; without it, a server is started on this machine")
    parser.add_argument("--tls", help="the folder with the client's certificate")
    parser.add_argument("--device", default="cpu", help="npu, cuda or cpu")
    options = parser.parse_args()

    text = Path(__file__).with_name("lighthouse.txt").read_text()
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[0]
    batches = tokens[: len(tokens) // (BATCH * LENGTH) * BATCH * LENGTH].view(-1, BATCH, LENGTH).to(options.device)

    outcomes = []
    for attached in (False, True):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_pretrained(MODEL).to(options.device).train()
        session = (
            msprobe.attach(model, server=options.server, tls=options.tls) if attached else contextlib.nullcontext()
        )
        with session:
            losses = fine_tune(model, batches)
        generators = {torch, torch if options.device == "cpu" else getattr(torch, model.device.type)}
        states = [generator.get_rng_state() for generator in sorted(generators, key=str)]
        outcomes.append({"losses": losses, "weights": digest(list(model.parameters())), "random state": digest(states)})
        print("attached:" if attached else "plain:   ", outcomes[-1])

    summary = session.summary
    print(f"bit-identical: {outcomes[0] == outcomes[1]}")
    print(f"checked: {summary.checked / max(summary.tally.sent, 1):.1%} of {summary.tally.sent} sampled calls")
    return summary.exit_status or (0 if outcomes[0] == outcomes[1] else 2)


if __name__ == "__main__":
    sys.exit(main())
