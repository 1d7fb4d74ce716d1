"""The command of faulty_runtime.py: faulty_client.py SOCKET FAULT,... MODEL IN OUT."""

import json
import os
import signal
import socket
import sys
import time

with socket.socket(socket.AF_UNIX) as server:
    server.connect(sys.argv[1])
    server.sendall(json.dumps(sys.argv[2:]).encode() + b"\n")
    outcome = server.makefile().read()
if outcome == "crash":
    os.kill(os.getpid(), signal.SIGSEGV)
if outcome == "hang":
    time.sleep(600)
if outcome != "ran":
    sys.exit("Error.")
