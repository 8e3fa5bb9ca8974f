"""Launching the ranks of `--nproc`: this process is rank 0, and starts the others on this machine.

torchrun would do too, but it hides a rank's exit status and its message behind a traceback of its own.
"""

import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from gptcli.training.distributed.ranks import RankLost, Ranks

_SECONDS_TO_EXIT = 5
_WORKER = "import os, sys; from gptcli.training.worker import main; os._exit(main(*sys.argv[1:]))"


@contextmanager
def launched(ranks: Ranks) -> Iterator[None]:
    """Inside, this process is joined to the other ranks. Afterwards, none that it started is left."""
    if ranks.by_torchrun:
        with ranks.joined():
            yield
        return
    with _on_loopback(), tempfile.TemporaryDirectory(prefix="gptcli-") as folder, ExitStack() as stack:
        address = Path(folder, "store").as_uri()
        workers = [stack.enter_context(_worker(rank, ranks.size, address)) for rank in range(1, ranks.size)]
        for rank, worker in enumerate(workers, 1):
            assert worker.stdout is not None
            if not worker.stdout.readline():  # or else we would wait for it for hours
                raise RankLost(f"Rank {rank} could not start: it ended with status {worker.wait()}.")
            threading.Thread(target=_abort_if_it_fails, args=(worker, ranks), daemon=True).start()
        with ranks.joined(address):
            try:
                yield
            except BaseException:
                for worker in workers:  # before they fail too, and add to the message
                    worker.kill()
                raise


@contextmanager
def _worker(rank: int, size: int, address: str) -> Iterator["subprocess.Popen[bytes]"]:
    # -P keeps the working directory, and any torch.py in it, off its path. Ours may be only on our own.
    command = [sys.executable, "-P", "-c", _WORKER, str(rank), str(size), address]
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[3])]))
    # In a session of its own it misses Ctrl-C, which rank 0 passes on at the end of a step.
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
        env=os.environ | {"PYTHONPATH": path},
    ) as worker:
        try:
            yield worker
        finally:
            assert worker.stdin is not None
            worker.stdin.close()  # which it takes as the sign to exit
            try:
                worker.wait(_SECONDS_TO_EXIT)
            except subprocess.TimeoutExpired:
                worker.kill()


def _abort_if_it_fails(worker: "subprocess.Popen[bytes]", ranks: Ranks) -> None:
    if worker.wait():
        ranks.abort()


@contextmanager
def _on_loopback() -> Iterator[None]:
    """Bind to the loopback interface, as ranks on one machine have no reason to listen to the network."""
    interface = {"linux": "lo", "darwin": "lo0"}.get(sys.platform)
    names = [name for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if name not in os.environ]
    if interface is not None:
        os.environ.update(dict.fromkeys(names, interface))
    try:
        yield
    finally:
        for name in names:
            os.environ.pop(name, None)
