"""Runs the functions of sharded_scenarios.py and the like on processes that talk over loopback.

It imports torch once, never uses it, and forks the ranks. Each line of its input is a launch in
JSON, and it answers with a line that has each rank's exit code.
"""

import json
import os
import pkgutil
import signal
import sys
import tempfile
import traceback

import ml_dtypes  # noqa: F401  (once here, and not in every rank)
import sharded_scenarios  # noqa: F401
import torch
import torch.distributed as dist

DEADLINE = 120  # seconds, after which a rank that hangs is killed


def run_rank(store, rank, ranks, scenario, arguments):
    signal.alarm(DEADLINE)
    os.dup2(2, 1)
    try:
        torch.set_num_threads(1)
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
        dist.barrier()  # so that all are connected before one leaves
        pkgutil.resolve_name(scenario)(rank, ranks, *arguments)
    except BaseException:
        print(f"rank {rank}: {traceback.format_exc()}", file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)


def launch(ranks, scenario, arguments):
    with tempfile.TemporaryDirectory() as folder:
        children = [
            os.fork() or run_rank(f"{folder}/store", rank, ranks, scenario, arguments)
            for rank in range(ranks)
        ]
        statuses = {child: os.waitpid(child, os.WUNTRACED)[1] for child in children}
        for child in [child for child in children if os.WIFSTOPPED(statuses[child])]:
            os.kill(child, signal.SIGKILL)
            statuses[child] = os.waitpid(child, 0)[1]
    return list(map(os.waitstatus_to_exitcode, statuses.values()))


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(launch(*json.loads(line))), flush=True)
