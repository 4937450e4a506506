"""A GitHub Enterprise with one repository, o/r. It prints its port.

    fake_github.py DESCRIPTION FOLDER

FOLDER holds the bare repository o/r.git, which git's own back end serves. Each request and each reply is validated
against GitHub's OpenAPI description, and what does not fit is written to FOLDER/invalid. Lists come two items a page.
POST /control runs Python on the state.
"""

import base64
import json
import os
import re
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from openapi_schema_validator import OAS30Validator

SPEC, FOLDER, TOKEN = json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]), "made-up-forge-token"
REPO = "/repos/{owner}/{repo}/"
S = dict(issues={}, pulls={}, statuses={}, runs=[], reviews=[], comments=[], lines=[], troubles=[], requests=[])


def git(*arguments):
    return subprocess.run(["git", "-C", FOLDER / "o/r.git", *arguments], capture_output=True, text=True)


def tip(branch):
    return git("rev-parse", f"refs/heads/{branch}").stdout.strip()


def resolve(node):
    while "$ref" in node:
        _, _, kind, name = node["$ref"].split("/")
        node = SPEC["components"][kind][name]
    return node


def complete(schema, given=None):
    """`given`, with each required field that it lacks."""
    schema = resolve(schema)
    for choice in ("oneOf", "anyOf", "allOf"):
        if choice in schema and "properties" not in schema:
            return complete(schema[choice][0], given)
    if given is None and schema.get("nullable") and "enum" not in schema:
        return None
    if schema.get("type") == "array":
        return [complete(schema["items"], item) for item in given or []]
    if "properties" in schema:
        given, fields = given or {}, schema["properties"]
        names = {*schema.get("required", []), *given} & fields.keys()
        return {**given, **{name: complete(fields[name], given.get(name)) for name in names}}
    blank = {"string": "x", "integer": 1, "number": 1, "boolean": False}.get(schema.get("type"), {})
    return given if given is not None else schema.get("enum", [blank])[0]


def validate(what, schema, value):
    for error in OAS30Validator({**schema, "components": SPEC["components"]}).iter_errors(value):
        complain(f"{what}: {error.json_path}: {error.message[:300]}")


def complain(words):
    with open(FOLDER / "invalid", "a") as invalid:
        print(words, file=invalid)


def show(pull):
    head = tip(pull["head"])
    # As on GitHub, the first answers after a push do not know yet.
    pull["looks"] = pull.get("looks", 0) + 1 if pull.get("seen") == head else 0
    pull["seen"] = head
    merges = git("merge-tree", "--write-tree", tip(pull["base"]), head).returncode == 0
    return {
        **{key: pull[key] for key in ("number", "title", "body", "state")},
        "html_url": f"https://forge.example/o/r/pull/{pull['number']}",
        "user": {"login": "me"},
        "head": {"ref": pull["head"], "sha": head},
        "base": {"ref": pull["base"]},
        "mergeable": merges if pull["looks"] > 1 else None,
        "merged": "merged" in pull,
        "merge_commit_sha": pull.get("merged"),
    }


def merge(pull, body):
    base, head = tip(pull["base"]), tip(pull["head"])
    merged = git("merge-tree", "--write-tree", base, head)
    if body["sha"] != head or merged.returncode:
        return 409, {"message": "Head branch was modified"}
    parents = ["-p", base] + (["-p", head] if body["merge_method"] == "merge" else [])
    commit = git("commit-tree", merged.stdout.strip(), *parents, "-m", body["commit_message"]).stdout.strip()
    git("update-ref", f"refs/heads/{pull['base']}", commit)
    pull.update(state="closed", merged=commit)
    return 200, {"sha": commit, "merged": True}


def open_pull(body):
    if any(pull["head"] == body["head"] for pull in S["pulls"].values()):
        return 422, {"message": "Validation Failed", "errors": [{"message": "A pull request already exists"}]}
    number = len(S["pulls"]) + 100
    S["pulls"][str(number)] = {**body, "number": number, "state": "open"}
    return 201, show(S["pulls"][str(number)])


def post_status(commit, body):
    S["statuses"].setdefault(commit, {})[body["context"]] = body
    return 201, body


def with_head(query):
    return [show(pull) for pull in S["pulls"].values() if [f"o:{pull['head']}"] == query["head"]]


ROUTES = {
    ("get", "issues/{issue_number}"): lambda n, **_: (200, S["issues"][n]) if n in S["issues"] else (404, {}),
    ("get", "issues/{issue_number}/comments"): lambda n, **_: (200, S["comments"]),
    ("get", "assignees"): lambda **_: (200, [{"login": name} for name in ("me", "someone", "member")]),
    ("get", "pulls"): lambda query, **_: (200, with_head(query)),
    ("post", "pulls"): lambda body, **_: open_pull(body),
    ("get", "pulls/{pull_number}"): lambda n, **_: (200, show(S["pulls"][n])),
    ("patch", "pulls/{pull_number}"): lambda n, body, **_: S["pulls"][n].update(body) or (200, show(S["pulls"][n])),
    ("put", "pulls/{pull_number}/merge"): lambda n, body, **_: merge(S["pulls"][n], body),
    ("get", "pulls/{pull_number}/reviews"): lambda n, **_: (200, S["reviews"]),
    ("get", "pulls/{pull_number}/comments"): lambda n, **_: (200, S["lines"]),
    ("post", "statuses/{sha}"): lambda n, body, **_: post_status(n, body),
    ("get", "commits/{ref}/status"): lambda n, **_: (200, {"statuses": list(S["statuses"].get(n, {}).values())}),
    ("get", "commits/{ref}/check-runs"): lambda n, **_: (
        200,
        {"check_runs": [run for run in S["runs"] if run["head_sha"] == n]},
    ),
}


class Handler(BaseHTTPRequestHandler):
    def reply(self, status, body, headers=()):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for header in [("content-length", len(body)), *headers]:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def handle_any(self):
        url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("content-length", 0)))
        if url.path == "/control":
            return self.reply(200, eval(body))
        if url.path.startswith("/o/r.git/"):
            return self.serve_git(url, body)
        if not url.path.startswith("/api/v3/repos/o/r/"):
            if self.headers["authorization"]:
                complain(f"a token was sent to {url.path}")
            return self.reply(404, {"message": "Not Found"})
        if self.headers["authorization"] != f"Bearer {TOKEN}":
            return self.reply(401, {"message": "Bad credentials"})
        self.serve_api(url.path[len("/api/v3/repos/o/r/") :], parse_qs(url.query), json.loads(body or "null"))

    def serve_api(self, path, query, body):
        method = self.command.lower()
        found = [(key, re.fullmatch(re.sub("{.*?}", "([^/]+)", key[1]), path)) for key in ROUTES if key[0] == method]
        key, match = next((key, match) for key, match in found if match)
        operation, what = SPEC["paths"][REPO + key[1]][method], f"{method} {key[1]}"
        parameters = {parameter["name"]: parameter["schema"] for parameter in map(resolve, operation["parameters"])}
        for name, [value] in query.items():
            validate(f"{what}?{name}", parameters.get(name, {"enum": []}), int(value) if value.isdigit() else value)
        if body is not None:
            validate(what, operation["requestBody"]["content"]["application/json"]["schema"], body)
        S["requests"].append(what)
        trouble = S["troubles"].pop(0)[1] if S["troubles"] and S["troubles"][0][0] == what else None
        limits = {
            "secondary": (429, [("retry-after", 1)]),
            "primary": (403, [("x-ratelimit-remaining", 0), ("x-ratelimit-reset", int(time.time()) + 1)]),
            "long": (403, [("x-ratelimit-remaining", 0), ("x-ratelimit-reset", int(time.time()) + 3000)]),
        }
        if trouble in limits:
            return self.reply(limits[trouble][0], {"message": "API rate limit exceeded"}, limits[trouble][1])
        status, value = ROUTES[key](n="".join(match.groups()), query=query, body=body)
        if trouble == "lost":
            return self.reply(502, b"Bad gateway")
        page, headers = int(query.get("page", [1])[0]), []
        items = next((value[field] for field in ("statuses", "check_runs") if field in value), value)
        if isinstance(items, list):
            headers = [("link", f'<{self.path}>; rel="next"')] * (len(items) > 2 * page)
            shown = items[2 * page - 2 : 2 * page]
            value = shown if items is value else dict.fromkeys(value, shown)
        schema = resolve(operation["responses"][str(status)])["content"]["application/json"]["schema"]
        value = complete(schema, value)
        validate(f"the reply to {what}", schema, value)
        self.reply(status, value, headers)

    def serve_git(self, url, body):
        if self.headers["authorization"] != "Basic " + base64.b64encode(f"x-access-token:{TOKEN}".encode()).decode():
            return self.reply(401, b"")
        variables = dict(
            GIT_PROJECT_ROOT=str(FOLDER),
            GIT_HTTP_EXPORT_ALL="1",
            REMOTE_USER="me",
            REQUEST_METHOD=self.command,
            PATH_INFO=url.path,
            QUERY_STRING=url.query,
            CONTENT_TYPE=self.headers.get("content-type", ""),
            HTTP_CONTENT_ENCODING=self.headers.get("content-encoding", ""),
        )
        output = subprocess.check_output(["git", "http-backend"], input=body, env={**os.environ, **variables})
        head, _, content = output.partition(b"\r\n\r\n")
        self.reply(200, content, [line.split(": ", 1) for line in head.decode().splitlines()])

    do_GET = do_POST = do_PATCH = do_PUT = handle_any

    def log_message(self, *_):
        pass


server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
print(server.server_port, flush=True)
server.serve_forever()
