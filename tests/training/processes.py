"""Real processes for the tests. Each is forked from a server that has already imported torch, which saves seconds."""

import gc
import multiprocessing
import os
import sys
from contextlib import contextmanager

from torch.distributed import TCPStore

_CONTEXT = multiprocessing.get_context("forkserver")
_PRELOADED = """moe_ft.cli.train moe_ft.workflows.train moe_ft.training.preference matplotlib.backends.backend_agg
torch.distributed.fsdp transformers.models.granitemoe.modeling_granitemoe"""
_CONTEXT.set_forkserver_preload(_PRELOADED.split())


def _command(arguments, environment, log, prepare):
    from moe_ft.cli.main import main

    gc.freeze()
    os.environ.update(environment)
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1), os.dup2(file.fileno(), 2)
    if prepare:
        prepare()
    sys.exit(main(arguments))


@contextmanager
def started(arguments, log, ranks=1, prepare=None):
    """Run `moe-ft ARGUMENTS` on each rank, with the environment that torchrun would give. `prepare` runs first."""
    shared = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)  # like torchrun's, it outlives each rank
    shared |= {"MASTER_ADDR": store.host, "MASTER_PORT": store.port, "TORCHELASTIC_USE_AGENT_STORE": True}
    processes = []
    for rank in range(ranks):
        own = (
            {key: str(value) for key, value in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}
            if ranks > 1
            else {}
        )
        processes.append(_CONTEXT.Process(target=_command, args=(arguments, dict(os.environ) | own, log, prepare)))
        processes[-1].start()
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.join()


def run(arguments, log, ranks=1, prepare=None, status=0):
    with started(arguments, log, ranks, prepare) as processes:
        for process in processes:
            process.join(120)
            assert process.exitcode == status, log.read_text()[-3000:]
    return log.read_text()
