"""Makes one tenant after another, each from a process of its own, until the monitor says no."""

import json
import os
import socket
import sys

request = json.loads(sys.argv[1])
alive, keeper = os.pipe()
for count in range(10_000):
    answers, answer = os.pipe()
    if os.fork() == 0:
        os.close(keeper)
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as monitor:
            monitor.connect(os.environ["MEMWARDEN_RUN_DIR"] + "/clients/socket")
            monitor.send(json.dumps(request | {"name": f"inner-{count}"}).encode())
            os.write(answer, monitor.recv(4096))
        os.read(alive, 1)  # Returns when the parent ends.
        os._exit(0)
    os.close(answer)
    with os.fdopen(answers) as lines:
        said = json.loads(lines.readline())
    if "error" in said:
        print(f"after {count}: {said['error']}")
        break
