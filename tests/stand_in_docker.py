"""A stand-in for Docker. Its daemon starts the work, which gets no variable and outlives its client.

`daemon` serves at $STAND_IN_SOCKET. `run` knows `--name=value`, `-v X` and switches, and mounts nothing.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading

ADDRESS = os.environ["STAND_IN_SOCKET"]
running = {}


def serve(connection):
    message, fds, *_ = socket.recv_fds(connection, 1 << 20, 1)
    verb, *words = json.loads(message)
    code, options = 0, {}
    while words[0].startswith("-"):
        flag, _, value = words.pop(0).partition("=")
        options[flag] = words.pop(0) if flag in ("-v", "-w") else value
    if verb == "run":
        env = {"PATH": os.environ["PATH"], "PYTHONPATH": "/of/the/image"}
        process = subprocess.Popen(words[1:], env=env, stdout=fds[0], stderr=fds[0], start_new_session=True)
        running[options.get("--name")] = process
        os.close(fds.pop())
        code = process.wait()
    for name in running.keys() & words if verb == "rm" else ():
        with contextlib.suppress(ProcessLookupError):
            os.killpg(running[name].pid, signal.SIGKILL)
        running[name].wait()
    for fd in fds:
        os.close(fd)
    with contextlib.suppress(OSError), connection:
        connection.sendall(bytes([code % 256]))


with socket.socket(socket.AF_UNIX) as own:
    if sys.argv[1] == "daemon":
        own.bind(ADDRESS)
        own.listen()
        while True:
            threading.Thread(target=serve, args=[own.accept()[0]], daemon=True).start()
    own.connect(ADDRESS)
    socket.send_fds(own, [json.dumps(sys.argv[1:]).encode()], [1])
    sys.exit(own.recv(1)[0])
