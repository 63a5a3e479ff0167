"""The process's memory."""

import ctypes
import platform
import sys

import torch

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # from glibc's malloc.h


def reuse_freed_memory() -> None:
    """glibc hands large blocks back to the system at once, and each training step would fault them in again."""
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
