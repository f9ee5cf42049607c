"""Stands in for the interpreter under Make: it asks test_make.py, which has imported torch already, to run a stage."""

import json
import os
import socket
import sys

if not os.path.basename(sys.argv[1])[:2].isdigit():  # not a stage
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
with socket.create_connection(("127.0.0.1", int(os.environ["STAGE_PORT"]))) as connection:
    connection.sendall(json.dumps(sys.argv[1:]).encode() + b"\n")
    failure = json.loads(connection.makefile().readline())
sys.exit(failure)
