"""Survive a bad page of a mapped file, which would otherwise end the process with SIGBUS.

A page is bad if the file was cut short, its sector cannot be read, or the disk has no room for it.
No check can rule that out beforehand. So a handler notes the fault and puts private memory in the
page's place, as libwayland's does, and whoever watched that range throws its work away.

The handler is machine code, since a thread that faults cannot go on until it has run.
"""

import ctypes
import mmap
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from pulsenet._os.libc import MAP_FIXED, libc

_SA_SIGINFO = 4

# The signal goes to the thread that faulted, so each thread's own `Watch` needs no lock.
_HANDLER = """
declare i64* @pthread_getspecific(i32)
declare i64 @mmap(i64, i64, i32, i32, i32, i64)
declare i32 @sigaction(i32, i64, i64)
declare i32 @raise(i32)

define void @handle(i32 %signal, i64* %info, i64* %context) {{
  %watch = call i64* @pthread_getspecific(i32 {key})
  %is_watching = icmp ne i64* %watch, null
  br i1 %is_watching, label %compare, label %pass_on
compare:
  %address_at = getelementptr i64, i64* %info, i64 2
  %address = load i64, i64* %address_at
  %start = load i64, i64* %watch
  %size_at = getelementptr i64, i64* %watch, i64 1
  %size = load i64, i64* %size_at
  %offset = sub i64 %address, %start
  %is_inside = icmp ult i64 %offset, %size
  br i1 %is_inside, label %replace, label %pass_on
replace:
  %faulted_at = getelementptr i64, i64* %watch, i64 2
  store atomic i64 1, i64* %faulted_at seq_cst, align 8
  %page = and i64 %address, -{page}
  %got = call i64 @mmap(i64 %page, i64 {page}, i32 {protection}, i32 {flags}, i32 -1, i64 0)
  %is_replaced = icmp eq i64 %got, %page
  br i1 %is_replaced, label %resume, label %pass_on
pass_on:
  call i32 @sigaction(i32 %signal, i64 {previous}, i64 0)
  call i32 @raise(i32 %signal)
  br label %resume
resume:
  ret void
}}
"""


class Watch(ctypes.Structure):
    """A range of addresses, and whether any page of it has been replaced."""

    _fields_ = [(name, ctypes.c_uint64) for name in ("start", "size", "has_faulted")]


class _Action(ctypes.Structure):
    """The C library's `struct sigaction`."""

    _fields_ = (
        ("handler", ctypes.c_uint64),
        ("mask", ctypes.c_uint64 * 16),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_uint64),
    )


_installing = threading.Lock()


@contextmanager
def watching(watch: Watch) -> Iterator[None]:
    """Survive this thread's faults in the range. Any other SIGBUS does what it did before."""
    with _installing:
        key = _install()
    outer = libc.pthread_getspecific(key)
    libc.pthread_setspecific(key, ctypes.addressof(watch))
    try:
        yield
    finally:
        libc.pthread_setspecific(key, outer)


@cache
def _install() -> int:
    """Install the handler for good, and return the key of each thread's `Watch`."""
    from llvmlite import binding as llvm

    key, previous = ctypes.c_uint(), _Action()
    if libc.pthread_key_create(ctypes.byref(key), None):
        raise MemoryError
    source = _HANDLER.format(
        key=key.value,
        page=mmap.PAGESIZE,
        protection=mmap.PROT_READ | mmap.PROT_WRITE,
        flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_FIXED,
        previous=ctypes.addressof(previous),
    )
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(source, llvm.create_context()), machine)
    engine.finalize_object()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((engine, previous)))  # They outlast Python's exit.
    action = _Action(engine.get_function_address("handle"), flags=_SA_SIGINFO)
    libc.sigaction(signal.SIGBUS, ctypes.byref(action), ctypes.byref(previous))
    return key.value
