"""Keeps what a shim sends, and later sends it again to the daemon at HEAPD_SOCKET.

`shim.py record FILE COMMAND...` stands in for the daemon. `shim.py replay FILE` stands in for the host.
The file has the length of what came over the socket, those bytes, and then the shared memory if there was any.
"""

import fcntl
import gzip
import os
import socket
import subprocess
import sys

action, path, *command = sys.argv[1:]
line = socket.socket(socket.AF_UNIX)

if action == "record":
    line.bind(os.environ["HEAPD_SOCKET"])
    line.listen()
    subprocess.run(command, check=True)
    os.unlink(os.environ["HEAPD_SOCKET"])
    host, _ = line.accept()
    sent, descriptors, _, _ = socket.recv_fds(host, 1 << 16, 1)
    sent += host.makefile("rb").read()
    memory = b"".join(os.pread(it, 1 << 30, 0) for it in descriptors)
    with gzip.open(path, "wb") as file:
        file.write(len(sent).to_bytes(8, "little") + sent + memory)
else:
    with gzip.open(path) as file:
        sent, memory = file.read(int.from_bytes(file.read(8), "little")), file.read()
    descriptors = [os.memfd_create("heapshim", os.MFD_ALLOW_SEALING)] if memory else []
    for it in descriptors:
        os.write(it, memory)
        fcntl.fcntl(it, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
    line.connect(os.environ["HEAPD_SOCKET"])
    socket.send_fds(line, [sent], descriptors)
