"""Put a repository's latest commits through `ostler check`, each against its parent, to count false alarms.

python3 scripts/replay.py OSTLER REPOSITORY COUNT [FLAG...]
"""

from __future__ import annotations

import json
import subprocess
import sys
import time
from collections import Counter


def main() -> None:
    ostler, repository, count, *flags = sys.argv[1:]
    log = ["git", "log", "--first-parent", "--reverse", f"--max-count={count}", "--format=%h %s"]
    outcomes: Counter[str] = Counter()
    for line in subprocess.check_output(log, cwd=repository, text=True).splitlines():
        commit = line.split()[0]
        started = time.monotonic()
        command = [ostler, "check", commit, "--base", f"{commit}~1", "--json", *flags]
        verdict = json.loads(subprocess.run(command, cwd=repository, capture_output=True, text=True).stdout)
        findings = verdict.get("findings", [])
        only_protected = bool(findings) and all(finding["kind"] == "protected_path" for finding in findings)
        outcome = "protected" if only_protected else verdict.get("outcome", "error")
        outcomes[outcome] += 1
        checks = "; ".join(check["detail"] for check in verdict.get("checks", []))
        print(f"{outcome:10} {time.monotonic() - started:5.1f}s {line[:70]} [{checks}]", flush=True)
        for finding in [] if only_protected else findings[:5]:
            print(f"    {finding['kind']} {finding['subject']}: {finding['detail'].splitlines()[0]}", flush=True)
        if "error" in verdict:
            print(f"    {verdict['error']['message']}", flush=True)
    print(dict(outcomes))


if __name__ == "__main__":
    main()
