"""Time what a user waits for, through the command line, on repositories made from a fresh seed.

python3 scripts/bench.py OSTLER
"""

from __future__ import annotations

import inspect
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Callable

OSTLER = os.path.abspath(sys.argv[1])
BARE_GIT = """git worktree add -q -b side ../side && cd ../side && date +%N >edited && git add -A && git commit -qm Edit
true && cd - >/dev/null && git merge -q side && git worktree remove ../side && git branch -qd side"""


def sh(script: str, folder: Path) -> str:
    return subprocess.check_output(["sh", "-ec", script], cwd=folder, text=True)


def ostler(folder: Path, *arguments: str) -> str:
    return subprocess.check_output([OSTLER, *arguments], cwd=folder, text=True, stderr=subprocess.DEVNULL)


def median_ms(action: Callable[[], object], times: int) -> float:
    def once() -> float:
        started = time.perf_counter()
        action()
        return (time.perf_counter() - started) * 1000

    return statistics.median(once() for _ in range(times))


def report(what: str, figure: float, unit: str = "ms") -> None:
    print(f"{what:58} {figure:9.2f} {unit}", flush=True)


def repository(folder: Path, files: int) -> Path:
    for number in range(files):
        file = folder / f"d{number // 1000}" / f"d{number // 50}" / f"f{number}.txt"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(os.urandom(random.randrange(50, 2000)).hex())
    (folder / "ostler.toml").write_text('[checks]\ntest = "true"\n')
    sh("git init -q -b main && git add -A && git -c gc.auto=0 commit -qm Start && git gc -q", folder)
    return folder


def time_runs(folder: Path, size: str, times: int) -> None:
    def run() -> None:
        ostler(folder, "run", "Edit", "--quick", "--land", "--agent-cmd", "date +%N >edited")

    report(f"first run --quick --land, {size}", median_ms(run, 1))
    report(f"run --quick --land, {size}", median_ms(run, times))
    report("  the same steps in bare git", median_ms(lambda: sh(BARE_GIT, folder), times))
    run()  # Leaves a signed commit at HEAD.


def time_queue(folder: Path, runs: int) -> None:
    def together() -> None:
        names = [os.urandom(6).hex() for _ in range(runs)]
        run = [OSTLER, "run", "Add", "--quick", "--land", "--agent-cmd"]
        quiet = subprocess.DEVNULL
        started = [subprocess.Popen([*run, f"touch {name}"], cwd=folder, stdout=quiet, stderr=quiet) for name in names]
        assert [process.wait() for process in started] == [0] * runs
        assert all((folder / name).exists() for name in names)

    def checks() -> int:
        return len(json.loads(ostler(folder, "ops", "--verb", "queue_checked", "--limit", "9999", "--json")))

    before = checks()
    report(f"{runs} runs started together, until all have landed", median_ms(together, 5))
    report("  queue checks, on average", (checks() - before) / 5, "")
    ostler(folder, "run", "Edit", "--quick", "--agent-cmd", "date +%N >edited")
    report("land --dry-run", median_ms(partial(ostler, folder, "land", "--dry-run"), 11))
    report("land, and then undo", median_ms(lambda: (ostler(folder, "land"), ostler(folder, "undo", "HEAD")), 11))


class Model(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = 65536

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        reply = b'data: {"type":"message_delta","usage":{"input_tokens":10,"output_tokens":1}}\n\n'
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("content-length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, format: str, *args: object) -> None:
        pass


def first_byte_client() -> None:
    """Prints the median milliseconds to a reply's first byte. It is also run as an agent, and so stands alone."""
    import http.client
    import json
    import os
    import statistics
    import sys
    import time

    host, _, prefix = os.environ["ANTHROPIC_BASE_URL"][len("http://") :].partition("/")
    messages = [{"role": "user", "content": f"{n:09} " * 100} for n in range(int(sys.argv[1]))]
    body = json.dumps({"model": "claude-sonnet-5", "max_tokens": 100, "stream": True, "messages": messages}).encode()
    connection, times = http.client.HTTPConnection(host), []
    for _ in range(500):
        started = time.perf_counter()
        path = f"/{prefix}/v1/messages".replace("//", "/")
        connection.request("POST", path, body, {"x-api-key": os.environ["ANTHROPIC_API_KEY"]})
        response = connection.getresponse()
        response.read(1)
        times.append((time.perf_counter() - started) * 1000)
        response.read()
        assert response.status == 200
        time.sleep(0.002)
    print(statistics.median(times))


def time_gateway(folder: Path) -> None:
    server = ThreadingHTTPServer(("127.0.0.1", 0), Model)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    os.environ.update(ANTHROPIC_API_KEY="made-up", ANTHROPIC_BASE_URL=f"http://127.0.0.1:{server.server_port}")
    (folder / "client.py").write_text(inspect.getsource(first_byte_client) + "first_byte_client()\n")
    sh("git add -A && git commit -qm 'Add a client'", folder)
    for kilobytes in (1, 50, 500):
        client = f"python3 client.py {kilobytes}"
        direct = float(sh(client, folder))
        ostler(folder, "run", "Time", "--quick", "--land", "--agent-cmd", f"{client} >timed")
        report(f"the gateway adds to the first byte, {kilobytes} kB request", float(sh("cat timed", folder)) - direct)
    del os.environ["ANTHROPIC_API_KEY"], os.environ["ANTHROPIC_BASE_URL"]


def daemon_mib(folder: Path, field: str) -> float:
    pid = json.loads(ostler(folder, "daemon", "start", "--json"))["pid"]
    return int(Path(f"/proc/{pid}/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024


def time_crowd(folder: Path, runs: int) -> None:
    """Every agent is at work at the same moment, in a daemon that has done nothing else."""
    ostler(folder, "daemon", "stop")
    (Path(os.environ["OSTLER_HOME"]) / "config.toml").write_text(f"max_runs = {runs}\n")

    def start(number: int) -> str:
        script = f"sleep 20.01; echo {number} >crowd{number}"
        started = ostler(folder, "run", "Edit", "--quick", "--land", "--detach", "--json", "--agent-cmd", script)
        return str(json.loads(started)["id"])

    ids = [start(number) for number in range(runs)]
    working = [0]
    while working[-1] or not any(working):
        working.append(int(sh("grep -lsaxz '20[.]01' /proc/[0-9]*/cmdline | wc -l", folder)))
        time.sleep(0.5)
    for run_id in ids:
        ostler(folder, "wait", run_id)
    report(f"{runs} runs at once: agents at work together", max(working), "")
    report("  landed", sum((folder / f"crowd{number}").exists() for number in range(runs)), "")
    report("  the daemon's peak", daemon_mib(folder, "VmHWM"), "MiB")


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="ostler-bench-") as scratch:
        root = Path(scratch)
        for name in [name for name in os.environ if name.endswith(("_API_KEY", "_BASE_URL"))]:
            del os.environ[name]
        (root / "gitconfig").write_text("[user]\nname = Bench\nemail = bench@example.com\n")
        os.environ.update(OSTLER_HOME=str(root / "state"), GIT_CONFIG_GLOBAL=str(root / "gitconfig"))
        small = repository(root / "small" / "repo", 20)
        try:
            report("idle daemon, just started", daemon_mib(small, "VmRSS"), "MiB")
            report("demo", median_ms(lambda: ostler(small, "demo"), 3))
            time_runs(small, "20 files", 21)
            for command in ("list", "show", "--help", "verify HEAD", "evidence", "why edited:1"):
                report(command, median_ms(partial(ostler, small, *command.split()), 51))
            time_queue(repository(root / "queue" / "repo", 20), 16)
            time_gateway(small)
            time_crowd(small, 100)
            time_runs(repository(root / "large" / "repo", 50_000), "50,000 files", 5)
        finally:
            ostler(small, "daemon", "stop")


if __name__ == "__main__":
    main()
