"""What the training jobs share: their flags, their ranks on this host, their faults, and the digest of a result."""

import argparse
import contextlib
import hashlib
import multiprocessing
import os
import sys
import tempfile
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def parser(description):
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument("--ranks", type=int, default=2)
    flags.add_argument("--local_rank", help=argparse.SUPPRESS)  # DeepSpeed's launcher passes it
    flags.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    flags.add_argument("--steps", type=int, default=12)
    flags.add_argument("--dtype", choices=DTYPES, default="bf16")
    flags.add_argument("--attach", metavar="OUT", help="call msprobe.attach, with this folder for its reports")
    flags.add_argument("--fault", help="a key of msprobe_lite.testing.FAULTS, 'recv' or 'nan'; the last rank gets it")
    flags.add_argument("--fault-rank", type=int)
    flags.add_argument("--fault-from", type=int, default=0, metavar="STEP")
    return flags


def run_ranks(train, args):
    """Fork a process for each rank, unless a launcher has. They meet through a file, and talk over loopback."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    if "RANK" in os.environ:
        args.ranks = int(os.environ["WORLD_SIZE"])
        _run_rank(train, args, int(os.environ["RANK"]), tempfile.gettempdir())
        return
    start = multiprocessing.get_context("fork" if args.device == "cpu" else "spawn")
    with tempfile.TemporaryDirectory() as folder:
        if args.ranks == 1:
            _run_rank(train, args, 0, folder)
            return
        running = [start.Process(target=_run_rank, args=(train, args, rank, folder)) for rank in range(args.ranks)]
        for process in running:
            process.start()
        while running:
            ended = wait([process.sentinel for process in running])[0]
            process = next(each for each in running if each.sentinel == ended)
            running.remove(process)
            process.join()
            if process.exitcode:
                for other in running:
                    other.terminate()
                sys.exit(1)


def _run_rank(train, args, rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(args.ranks))
    if args.device == "cuda":
        torch.cuda.set_device(rank)
    backend = "gloo" if args.device == "cpu" else "nccl"
    store = f"file://{folder}/ranks-of-{os.getppid()}"
    dist.init_process_group(backend, init_method=store, rank=rank, world_size=args.ranks)
    train(args)
    dist.barrier()
    dist.destroy_process_group()


def attached(args, model):
    if not args.attach:
        return contextlib.nullcontext()
    import msprobe

    return msprobe.attach(model, out=args.attach, run="job")


def faulty_device(args):
    """Return a function that gives the context of a step, in which one rank may have a wrong kernel."""
    rank = args.ranks - 1 if args.fault_rank is None else args.fault_rank
    if not args.fault or dist.get_rank() != rank:
        return lambda step: contextlib.nullcontext()
    from msprobe_lite.testing import FAULTS, Fault, inject

    FAULTS["recv"] = Fault("a receive loses its last element", None, {"recv_": _short_receive})
    FAULTS["nan"] = Fault("a gradient gets a NaN", None, {"native_layer_norm_backward": _nan_in_gradient})
    fault = inject(args.fault)
    return lambda step: fault if step >= args.fault_from else contextlib.nullcontext()


def _short_receive(correct, tensors, *args):
    """Receive all but the last element. The sender's message is as long as before, so it goes to a buffer first."""
    (tensor,) = tensors
    whole = torch.empty_like(tensor)
    dist.Work.unbox(correct([whole], *args)).wait()
    tensor.copy_(whole).view(-1)[-1] = 0
    done = torch.futures.Future()
    done.set_result([tensor])
    return torch._C._distributed_c10d._create_work_from_future(done).boxed()


def _nan_in_gradient(correct, *args):
    results = correct(*args)
    results[1][0] = torch.nan
    return results


def print_digest(losses, tensors, skipped):
    """Print a line that differs if any bit of the losses or of the final weights does."""
    digest = hashlib.sha256(repr(losses).encode())
    for tensor in tensors:
        digest.update(tensor.detach().cpu().contiguous().view(torch.uint8).numpy().tobytes())
    os.write(1, f"digest of rank {dist.get_rank()}: {digest.hexdigest()[:16]}, {skipped} skipped updates\n".encode())
