"""One rank. It runs the jobs whose paths arrive on standard input, and ends when that closes."""

import os
import queue
import shutil
import sys
import threading
import traceback
from datetime import timedelta
from pathlib import Path

import cloudpickle
import torch
import torch.distributed as dist

from precaudit.experiments import processes


def _listen(jobs: "queue.SimpleQueue[str]", folder: Path) -> None:
    for line in sys.stdin:
        jobs.put(line.rstrip("\n"))
    # The caller was killed, and neither its ranks nor its files may outlive it.
    processes.end(processes.descendants(os.getpid()), grace=0)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def main(folder: Path, rank: int, size: int, backend: str, timeout: float) -> None:
    jobs: queue.SimpleQueue[str] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(jobs, folder), daemon=True).start()
    try:
        if backend == "nccl":
            torch.cuda.set_device(rank)
        store = dist.FileStore(str(folder / "store"), size)
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=timeout)
        )
        while True:
            job = Path(jobs.get())
            cloudpickle.loads(job.read_bytes())().save(f"{job}.{rank}")
    except BaseException:
        (folder / f"error{rank}").write_text(traceback.format_exc())
        sys.stdout.flush()
        os._exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4], float(sys.argv[5]))
