"""A server process that only relays to a stand-in engine, so that it starts quickly."""

import json
import time
from contextlib import suppress
from pathlib import Path

import psutil

RELAY = """
import json, os, socket, socketserver, subprocess, sys, threading

options = dict(zip(sys.argv, sys.argv[1:]))
if "--fail" in sys.argv:
    sys.exit("ValueError: no room for the cache\\nRuntimeError: a worker failed")
deaf = "import signal, time; signal.signal(15, signal.SIG_IGN); time.sleep(300)"
worker = subprocess.Popen([sys.executable, "-S", "-c", deaf])
print("settings:", os.environ.get("HF_TOKEN"), os.environ.get("SGLANG_ADMIN_API_KEY"), flush=True)
seen = {k: v for k, v in os.environ.items() if k.startswith(("VLLM", "SGLANG", "DO_NOT", "RANK"))}
with open("started.jsonl", "a") as file:
    started = {"pids": [os.getpid(), worker.pid], "options": options, "variables": seen}
    file.write(json.dumps(started) + "\\n")

gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
port = options.get("--to") or options[f"--to-gpu-{gpus[0]}"]

def pipe(source, target):
    while data := source.recv(65536):
        target.sendall(data)
    target.shutdown(socket.SHUT_WR)

class Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(("127.0.0.1", int(port))) as other:
            threading.Thread(target=pipe, args=(self.request, other), daemon=True).start()
            pipe(other, self.request)

socketserver.TCPServer.request_queue_size = 64
if "--uds" in options:
    server = socketserver.ThreadingUnixStreamServer(options["--uds"], Relay)
else:
    server = socketserver.ThreadingTCPServer((options["--host"], int(options["--port"])), Relay)
server.serve_forever()
"""


def started():
    return [json.loads(line) for line in Path("started.jsonl").read_text().splitlines()]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def all_ended():
    def is_running(pid):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    return not any(is_running(pid) for server in started() for pid in server["pids"])
