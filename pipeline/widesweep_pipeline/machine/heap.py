"""Let the process reuse the memory of its work arrays.

glibc hands large blocks back to the system and faults their pages in again, which can cost more
than the arithmetic. These limits are within those that it takes by itself once it has freed a large
block. Dask's workers never get there, since their environment fixes the threshold at 64 kB.
"""

import ctypes
import platform
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_KEPT = 2**24


@cache
def keep_freed_blocks() -> None:
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT)
        libc.mallopt(_M_TRIM_THRESHOLD, 4 * _LARGEST_KEPT)
