"""The C library's calls that Python lacks, or makes without letting other threads run."""

from ctypes import CDLL, c_int, c_int64, c_size_t, c_uint, c_void_p

MAP_FIXED, MAP_FAILED = 0x10, c_void_p(-1).value
MADV_POPULATE_READ, MADV_POPULATE_WRITE = 22, 23

libc = CDLL(None)
libc.mmap.argtypes = c_void_p, c_size_t, c_int, c_int, c_int, c_int64
libc.munmap.argtypes = c_void_p, c_size_t
libc.madvise.argtypes = c_void_p, c_size_t, c_int
libc.mincore.argtypes = c_void_p, c_size_t, c_void_p
libc.pthread_setspecific.argtypes = c_uint, c_void_p
libc.mmap.restype = libc.pthread_getspecific.restype = c_void_p
