"""Time a team server through git, gh and HTTPS, on commits made from a fresh seed.

python3 scripts/bench_server.py OSTLER
"""

from __future__ import annotations

import json
import os
import ssl
import statistics
import subprocess
import tempfile
from functools import partial
from http.client import HTTPSConnection
from pathlib import Path

from bench import OSTLER, median_ms, ostler, report, repository, sh


def commit(folder: Path, count: int) -> None:
    script = ""
    for number in range(count):
        text, parent = os.urandom(300).hex(), "from refs/heads/work^0\n" * (number == 0)
        script += f"commit refs/heads/work\ncommitter Bench <bench@example.com> now\ndata 5\nEdit\n{parent}"
        script += f"M 100644 inline edits/{text[0]}\ndata {len(text)}\n{text}\n"
    subprocess.run(
        ["git", "fast-import", "--quiet", "--date-format=now"], cwd=folder, input=script.encode(), check=True
    )


def time_pushes(folder: Path, remote: str, count: int, times: int) -> float:
    def once() -> float:
        commit(folder, count)
        return median_ms(partial(subprocess.run, ["git", "push", "-q", remote, "work"], cwd=folder, check=True), 1)

    sh(f"git push -q {remote} work", folder)
    return statistics.median(once() for _ in range(times))


def time_repository(root: Path, host: str, files: int) -> None:
    connection = HTTPSConnection(host, context=ssl.create_default_context())

    def call(method: str, path: str, body: object = None) -> bytes:
        token = {"authorization": f"Bearer {os.environ['GH_ENTERPRISE_TOKEN']}"}
        connection.request(method, path, None if body is None else json.dumps(body).encode(), token)
        response = connection.getresponse()
        reply = response.read()
        assert response.status < 300, reply
        return reply

    folder, name = repository(root / f"r{files}", files), f"dev/r{files}"
    sh(f"gh repo create {name} --private && git remote add origin https://{host}/{name}.git && git branch work", folder)
    report(f"{files:,} files: the first push", median_ms(partial(sh, "git push -q origin main", folder), 1))
    sh(f"git clone -q --bare . ../bare{files}", folder)
    for count, times in ((1, 21), (1000, 5)):
        report(f"  a push of {count:,}", time_pushes(folder, "origin", count, times))
        report("    to a bare repository on this disk", time_pushes(folder, f"../bare{files}", count, times))

    def propose() -> float:
        branch = os.urandom(4).hex()
        sh(f"git checkout -qb {branch} && touch {branch} && git add {branch} && git commit -qm Add", folder)
        sh(f"git push -q origin {branch}", folder)
        number = f'gh pr create -t Add -b Add -H {branch} -B main | grep -o "[0-9]*$"'
        return median_ms(partial(sh, f'gh pr merge --merge "$({number})" 2>&1', folder), 1)

    os.environ["GH_REPO"] = f"{host}/{name}"
    report("  gh pr create, and then merge", statistics.median(propose() for _ in range(7)))
    api = f"/api/v3/repos/{name}"
    for _ in range(5000):
        call("POST", f"{api}/issues", {"title": os.urandom(20).hex(), "body": os.urandom(400).hex()})
    for command in ("issue list", "issue view 99", "issue list --search absent", "pr view 1", "pr checks 1"):
        report(f"  gh {command}", median_ms(partial(sh, f"gh {command}", folder), 11))
    connection.close()
    for page in ("", "/issues", "/pull/1", "/commit/main"):
        report(f"  page OWNER/NAME{page}", median_ms(partial(call, "GET", f"/{name}{page}"), 21))

    def append() -> None:
        event = {"kind": "tool_call", "name": "Bash", "payload": os.urandom(400).hex()}
        call("POST", f"{api}/sessions/bench/events", {"events": [event]})

    report("  one event appended", median_ms(append, 2001))


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="ostler-bench-") as scratch:
        root = Path(scratch)
        (root / "gitconfig").write_text("[user]\nname = Bench\nemail = bench@example.com\n")
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            del os.environ[name]
        os.environ.update(OSTLER_HOME=str(root / "state"), GIT_CONFIG_GLOBAL=str(root / "gitconfig"), HOME=scratch)
        serve = [OSTLER, "serve", "--listen", "127.0.0.1:0", "--json"]
        with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
            try:
                assert server.stdout
                started = json.loads("".join(server.stdout.readline() for _ in range(4)))
                host, certificate = started["url"].removeprefix("https://"), started["certificate"]
                token = ostler(root, "token", "create", "--user", "dev").strip()
                os.environ.update(GH_HOST=host, GH_ENTERPRISE_TOKEN=token, GH_TELEMETRY="0")
                os.environ.update(SSL_CERT_FILE=certificate, GIT_SSL_CAINFO=certificate)
                helper = "!f() { echo username=token; echo password=$GH_ENTERPRISE_TOKEN; }; f"
                sh(f"git config --global credential.helper '{helper}'", root)
                sh(f"git config --global http.https://{host}/.sslCAPath /dev/null", root)  # As `serve` advises.
                for files in (20, 50_000):
                    time_repository(root, host, files)
                report("backup", median_ms(partial(ostler, root, "backup", "copy"), 1))
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
