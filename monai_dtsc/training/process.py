"""The process that trains: its device and ranks, its global settings, and its memory."""

import atexit
import ctypes
import os
import platform
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
import torch.distributed as dist

from monai_dtsc.data.parallel import usable_cores

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # from glibc's malloc.h


def join_ranks(device: torch.device) -> torch.device:
    """Under torchrun, join the other ranks. Returns this rank's own device."""
    launched = int(os.environ.get("WORLD_SIZE", 1)) > 1
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) if launched else device.index or 0)
    if launched and not dist.is_initialized():
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(dist.destroy_process_group)
    return device


@contextmanager
def training_on(device: torch.device) -> Iterator[None]:
    """Set threads and cuDNN for training. Afterwards they, and the random number generators, are as they were."""
    threads, benchmark = torch.get_num_threads(), torch.backends.cudnn.benchmark
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpu = device if device.type == "cuda" else None
    torch.set_num_threads(min(threads, usable_cores()))
    torch.backends.cudnn.benchmark = benchmark or gpu is not None
    try:
        with torch.random.fork_rng([gpu] if gpu else []), torch.cuda.device(gpu or -1):
            yield
    finally:
        torch.set_num_threads(threads)
        torch.backends.cudnn.benchmark = benchmark
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def reuse_freed_memory() -> None:
    """Keep glibc from returning large blocks to the system, since each training step would fault them in again.

    This cannot be undone, so only a process that was started for our command does it.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((_MMAP_MAX, 0), (_TRIM_THRESHOLD, 2**31 - 1)):
            ctypes.CDLL(None).mallopt(option, value)


def peak_megabytes(device: torch.device) -> float | None:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (20 if sys.platform == "darwin" else 10)
