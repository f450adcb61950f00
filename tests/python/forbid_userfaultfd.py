"""Runs a command under a seccomp filter that forbids userfaultfd, as container runtimes do."""

import ctypes
import errno
import os
import struct
import sys

USERFAULTFD, IOCTL, USERFAULTFD_IOC_NEW = 323, 16, 0xAA00
LOAD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
DENY, ALLOW = 0x50000 | errno.EPERM, 0x7FFF0000
SET_NO_NEW_PRIVS, SET_SECCOMP, FILTER = 38, 22, 2

steps = [
    (LOAD, 0, 0, 0),
    (JUMP_IF_EQUAL, 3, 0, USERFAULTFD),
    (JUMP_IF_EQUAL, 0, 3, IOCTL),
    (LOAD, 0, 0, 24),
    (JUMP_IF_EQUAL, 0, 1, USERFAULTFD_IOC_NEW),
    (RETURN, 0, 0, DENY),
    (RETURN, 0, 0, ALLOW),
]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
program = struct.pack("HP", len(steps), ctypes.addressof(code))
libc = ctypes.CDLL(None)
assert libc.prctl(SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0
assert libc.prctl(SET_SECCOMP, FILTER, program) == 0
os.execvp(sys.argv[1], sys.argv[1:])
