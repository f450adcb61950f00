"""Runs a command under `memwarden run` on a terminal, and types Ctrl-C."""

import os
import pty
import sys

COMMAND = """
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
print("ready", flush=True)
signal.sigwaitinfo([signal.SIGINT])
count = 1 + (signal.sigtimedwait([signal.SIGINT], 0.5) is not None)
print(f"\\nterminal: {os.tcgetpgrp(0) == os.getpgrp()}, interrupts: {count}")
"""

pid, terminal = pty.fork()
if pid == 0:
    os.execv(sys.argv[1], ["memwarden", "run", "--", sys.executable, "-c", COMMAND])
screen = os.fdopen(terminal)
for line in screen:
    if line.startswith("ready"):
        os.write(terminal, b"\x03")
    if line.startswith("terminal"):
        print(line.strip())
        break
sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
