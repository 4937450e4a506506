"""Time hooks, the inbox and the cockpit, with 10,000 runs and a 200,000-event session stored.

python3 scripts/bench_attention.py OSTLER
"""

from __future__ import annotations

import json
import os
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from bench import OSTLER, median_ms, ostler, report, repository
from bench_record import write_stream

RUNS = 10_000


def copy_run(run: str) -> None:
    """The copies are put in directly, with one charge each."""
    with closing(sqlite3.connect(Path(os.environ["OSTLER_HOME"]) / "ostler.db")) as db, db:
        for number in range(RUNS):
            names = {"run": run, "copy": f"c{number:05}"}
            for statement in (
                "runs SELECT NULL, :copy, repo, created_at, NULL, at_rest, reason, agent, delivered, 0,"
                " replace(state, :run, :copy) FROM runs WHERE id = :run",
                "watches SELECT :copy, rank, changed_at, 0, reason, replace(state, :run, :copy)"
                " FROM watches WHERE id = :run",
                "charges SELECT changed_at, :copy, 'claude', 'model', 900, 90, 9, 0, 0 FROM watches WHERE id = :run",
            ):
                db.execute(f"INSERT INTO {statement}", names)


def hook(folder: Path) -> None:
    command = {"command": os.urandom(20).hex()}
    payload = {"hook_event_name": "PreToolUse", "session_id": "s", "tool_name": "Bash", "tool_input": command}
    subprocess.run([OSTLER, "hook", "claude"], cwd=folder, input=json.dumps(payload).encode(), check=True)


def time_pages(folder: Path, run: str, session: str) -> None:
    root = json.loads(ostler(folder, "ui", "--json"))["url"].removesuffix("/board")
    opener = build_opener(ProxyHandler({}))

    def load(page: str) -> None:
        opener.open(f"{root}/{page.replace('RUN', run).replace('ID', session)}").read()

    pages = ["board", "inbox", "new", "queue", "log", "spend", "runs/RUN", "runs/RUN/trajectory", "runs/RUN/lineage"]
    for page in [*pages, "runs/RUN/evidence", "sessions/ID", "sessions/ID?after=150000", "sessions/ID?text=absent!"]:
        report(f"page {page}", median_ms(partial(load, page), 21))
    browser = ["node", str(Path(__file__).with_name("bench_screen.cjs").resolve()), OSTLER, f"{root}/board"]
    report("from a hook's start to the board in Chromium", float(subprocess.check_output(browser, cwd=folder)))


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="ostler-bench-") as scratch:
        root = Path(scratch)
        (root / "gitconfig").write_text("[user]\nname = Bench\nemail = bench@example.com\n")
        os.environ.update(OSTLER_HOME=str(root / "state"), GIT_CONFIG_GLOBAL=str(root / "gitconfig"))
        folder = repository(root / "repo", 20)
        try:
            run = json.loads(ostler(folder, "run", "Edit", "--quick", "--json", "--agent-cmd", "seq 300 >edited"))["id"]
            stream = str(write_stream(root / "stream", 200_000))
            session = json.loads(ostler(folder, "record", "import", stream, "--json"))["session"]
            ostler(folder, "daemon", "stop")
            copy_run(run)
            report("inbox", median_ms(partial(ostler, folder, "inbox"), 51))
            time_pages(folder, run, session)
            report("hook", median_ms(partial(hook, folder), 201))
        finally:
            ostler(folder, "daemon", "stop")


if __name__ == "__main__":
    main()
