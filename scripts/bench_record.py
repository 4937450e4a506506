"""Time the record through the command line, on a Claude Code stream of source text made from a fresh seed.

python3 scripts/bench_record.py OSTLER [STREAM]
"""

from __future__ import annotations

import hashlib
import json
import os
import random
import sqlite3
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

from bench import OSTLER, median_ms, ostler, report


def write_stream(file: Path, calls: int) -> Path:
    library = "".join(path.read_text(errors="replace") for path in Path(sysconfig.get_path("stdlib")).glob("*.py"))
    with file.open("w") as out:
        for number in range(calls):
            start, call_id = random.randrange(len(library)), f"toolu_{number}"
            use = {"type": "tool_use", "id": call_id, "name": "Read", "input": {"file_path": f"file{start % 200}.py"}}
            usage = {"input_tokens": random.randrange(9000), "output_tokens": random.randrange(500)}
            reply = {"id": f"msg_{number}", "model": "claude-sonnet-4-5", "content": [use], "usage": usage}
            text = library[start : start + random.randrange(1660)]
            result = {"content": [{"type": "tool_result", "tool_use_id": call_id, "content": text}]}
            for kind, message in (("assistant", reply), ("user", result)):
                print(json.dumps({"type": kind, "message": message, "session_id": file.name}), file=out)
    return file


def sha256_pass(file: Path) -> None:
    digest = hashlib.sha256()
    with file.open("rb") as source:
        while piece := source.read(1 << 20):
            digest.update(piece)


def peak_mib(*arguments: str) -> float:
    """Read while it runs, because a child's `ru_maxrss` starts at its parent's size."""
    peak, process = 0, subprocess.Popen([OSTLER, *arguments], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        fields = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()
        peak = int(fields[0]) if fields else peak
        time.sleep(0.002)
    return peak / 1024


def time_stream(root: Path, stream: Path) -> None:
    imports = []
    for _ in range(3):
        home = Path(tempfile.mkdtemp(dir=root))
        os.environ["OSTLER_HOME"] = str(home)
        imports.append(median_ms(partial(ostler, root, "record", "import", str(stream)), 1))
        ostler(root, "daemon", "stop")
    calls = json.loads(ostler(root, "record", "show", "--json"))["tool_calls"]
    report(f"{calls:,} calls: one SHA-256 pass", median_ms(partial(sha256_pass, stream), 5))
    report("  record import, with the daemon's start", sorted(imports)[1])
    report("  verify", median_ms(partial(ostler, root, "verify", "--all"), 5))
    report("  verify's peak", peak_mib("verify", "--all"), "MiB")
    report("  stored for each call", sum(file.stat().st_size for file in home.glob("ostler.db*")) / calls, "bytes")


def time_operations(root: Path) -> None:
    """The rows are put in directly, and so would not verify."""
    verbs = ["note"] * 50 + ["created"] * 5 + ["attested"]
    with closing(sqlite3.connect(Path(os.environ["OSTLER_HOME"]) / "ostler.db")) as db, db:
        start = int(time.time() * 1000)
        for seq in range(1000, 1_001_000):
            verb, path = random.choice(verbs), f"src/{random.randrange(300)}.rs"
            body = json.dumps({"verb": verb, "text": "Words", "title": "Task", "commit": "c", "paths": [path]})
            actor = "person" if verb == "created" else "ostler"
            db.execute("INSERT INTO operations VALUES (?, ?, ?, NULL, ?, x'')", (seq, start + seq * 1000, actor, body))
            if verb == "attested":
                db.executemany("INSERT INTO operation_paths VALUES (?, ?)", [("src", seq), (path, seq)])
    middle = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(start / 1000 + 500_000))
    filters = ["--actor person", "--actor person --verb note", f"--verb attested --until {middle}", "--path src/7.rs"]
    for flags in [*filters, "--path src --verb note", "--path src --actor person", "--before 300000"]:
        report(f"ops {flags}", median_ms(partial(ostler, root, "ops", "--json", *flags.split()), 31))


def main() -> None:
    os.environ.update({f"BENCH{number}_TOKEN": os.urandom(12).hex() for number in range(5)})
    with tempfile.TemporaryDirectory(prefix="ostler-bench-") as scratch:
        root = Path(scratch)
        given = [Path(name).resolve() for name in sys.argv[2:]]
        for stream in given or [write_stream(root / f"{calls}.jsonl", calls) for calls in (20_000, 200_000)]:
            time_stream(root, stream)
        time_operations(root)


if __name__ == "__main__":
    main()
