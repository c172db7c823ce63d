"""The seccomp allowlist of a confined process. Every other system call fails with EPERM."""

import errno
import fcntl
import functools
import os
import tempfile

_BASE_SYSCALLS = (
    *("read", "write", "close", "brk", "mmap", "mprotect", "mremap", "munmap", "futex", "getrandom", "getpid"),
    *("gettid", "clock_getres", "clock_gettime", "clock_nanosleep", "gettimeofday", "nanosleep", "sched_yield"),
    *("restart_syscall", "rt_sigaction", "rt_sigprocmask", "rt_sigreturn", "exit", "exit_group", "getcwd"),
)
_IMPORT_SYSCALLS = ("stat", "fstat", "newfstatat", "getdents64", "lseek", "pread64")


@functools.cache
def compile_filter(may_open_files: bool, extra_syscalls: tuple[str, ...] = ()) -> bytes:
    """Return the allowlist as a BPF program.

    `may_open_files` allows opening any file for reading, so it is safe only under Landlock, which restricts the paths.
    """
    import pyseccomp as seccomp  # This raises RuntimeError where libseccomp is missing.

    syscall_filter = seccomp.SyscallFilter(seccomp.ERRNO(errno.EPERM))
    for name in (*_BASE_SYSCALLS, *extra_syscalls):
        syscall_filter.add_rule(seccomp.ALLOW, name)
    if may_open_files:
        for name in _IMPORT_SYSCALLS:
            syscall_filter.add_rule(seccomp.ALLOW, name)
        # Landlock ignores O_PATH, and its first versions let a file that is opened for reading be truncated.
        forbidden_flags = os.O_ACCMODE | os.O_CREAT | os.O_TRUNC | os.O_PATH
        syscall_filter.add_rule(seccomp.ALLOW, "openat", seccomp.Arg(2, seccomp.MASKED_EQ, forbidden_flags, 0))
        syscall_filter.add_rule(seccomp.ALLOW, "fcntl", seccomp.Arg(1, seccomp.EQ, fcntl.F_GETFD))
    with tempfile.TemporaryFile() as file:
        syscall_filter.export_bpf(file)
        file.seek(0)
        return file.read()
