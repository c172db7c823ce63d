"""Applies Landlock, seccomp and resource limits to the calling process, which cannot lift them afterwards."""

import ctypes
import os
import resource
import signal
import struct
import sysconfig
from pathlib import Path

_libc = ctypes.CDLL(None, use_errno=True)

# From <linux/prctl.h> and <linux/seccomp.h>.
_PR_SET_PDEATHSIG = 1
_PR_SET_SECCOMP = 22
_PR_SET_NO_NEW_PRIVS = 38
_SECCOMP_MODE_FILTER = 2
_BPF_INSTRUCTION_BYTES = 8

# From <linux/landlock.h>. Landlock's system calls have the same numbers on all architectures.
_SYS_LANDLOCK_CREATE_RULESET = 444
_SYS_LANDLOCK_ADD_RULE = 445
_SYS_LANDLOCK_RESTRICT_SELF = 446
_LANDLOCK_RULE_PATH_BENEATH = 1
_ACCESS_READ_FILE = 1 << 2
_ACCESS_READ_DIR = 1 << 3
_ACCESS_ALL = (1 << 13) - 1
"""Every file system access right of Landlock's first ABI version."""

_MAX_OPEN_FILES = 32


def _call_libc(function_name: str, *args: int | bytes) -> int:
    c_args = [ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args]
    result: int = getattr(_libc, function_name)(*c_args)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def forbid_new_privileges() -> None:
    """Set `no_new_privs`, without which an unprivileged process can apply neither Landlock nor seccomp."""
    _call_libc("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def die_with_parent() -> None:
    """Make the kernel send SIGKILL to this process when its parent exits."""
    _call_libc("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def apply_landlock(*readable_paths: Path) -> None:
    """Deny all file access, except for reading the standard library and `readable_paths`.

    The site-packages directory is excluded from the standard library, because a package can contain task files.
    """
    stdlib_directory = Path(sysconfig.get_path("stdlib"))
    rules = [(stdlib_directory, _ACCESS_READ_DIR)]
    rules += [(path, _ACCESS_READ_FILE) for path in stdlib_directory.iterdir() if not path.name.endswith("-packages")]
    for path in readable_paths:
        rules.append((path, (_ACCESS_READ_FILE | _ACCESS_READ_DIR) if path.is_dir() else _ACCESS_READ_FILE))

    ruleset_attributes = struct.pack("=Q", _ACCESS_ALL)
    ruleset_fd = _call_libc("syscall", _SYS_LANDLOCK_CREATE_RULESET, ruleset_attributes, len(ruleset_attributes), 0)
    for path, access_rights in rules:
        if path.exists():
            path_fd = os.open(path, os.O_PATH)
            rule_attributes = struct.pack("=Qi", access_rights, path_fd)
            _call_libc("syscall", _SYS_LANDLOCK_ADD_RULE, ruleset_fd, _LANDLOCK_RULE_PATH_BENEATH, rule_attributes, 0)
            os.close(path_fd)
    _call_libc("syscall", _SYS_LANDLOCK_RESTRICT_SELF, ruleset_fd, 0)
    os.close(ruleset_fd)


def apply_seccomp(seccomp_filter: bytes) -> None:
    """Load a BPF program from `syscalls.compile_filter`."""
    address = ctypes.cast(ctypes.c_char_p(seccomp_filter), ctypes.c_void_p).value
    sock_fprog = struct.pack("HP", len(seccomp_filter) // _BPF_INSTRUCTION_BYTES, address)
    _call_libc("prctl", _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, sock_fprog, 0, 0)


def apply_rlimits(memory_bytes: int) -> None:
    """Limit the address space and the number of open files, and disable core dumps.

    The memory limit is a soft limit, so that the host can raise it. Under seccomp, the process itself cannot.
    """
    _, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
    if hard_limit != resource.RLIM_INFINITY:
        memory_bytes = min(memory_bytes, hard_limit)
    resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, hard_limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_NOFILE, (_MAX_OPEN_FILES, _MAX_OPEN_FILES))
