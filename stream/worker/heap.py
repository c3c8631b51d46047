"""The C heap of a worker, which holds its windows."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # of glibc's mallopt


def share_one_heap() -> None:
    """One thread recovers a window and another replaces it. With a heap each, that doubles its memory.

    It must be called before any import that starts a thread, since heaps that exist stay in use.
    """
    if platform.libc_ver()[0] == "glibc":
        set_option = ctypes.CDLL(None).mallopt
        set_option(_M_ARENA_MAX, 1)
        # What a batch or a checkpoint frees is kept for the next, which would otherwise fault it in again.
        set_option(_M_TRIM_THRESHOLD, 256 * 2**20)
        set_option(_M_MMAP_THRESHOLD, 32 * 2**20)
