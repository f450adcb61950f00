"""Opens many silent connections to the monitor, prints the last one's answer, and keeps them."""

import os
import resource
import socket
import sys

most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
crowd = []
for _ in range(min(int(sys.argv[1]), most - 20)):
    crowd.append(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
    crowd[-1].connect(os.environ["MEMWARDEN_RUN_DIR"] + "/clients/socket")
print(crowd[-1].recv(4096).decode(), flush=True)
if os.fork() == 0:
    os.close(1)
    crowd[0].recv(1)  # Returns when the monitor hangs up.
