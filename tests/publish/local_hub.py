"""The parts of the Hub's HTTP API that huggingface_hub uses to upload and download, served from memory."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN, USER = "hf_local_test_token", "owner"
_LARGE, _PART = 20_000, 50_000  # bytes from which a file goes through LFS, and in each part of it


class LocalHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.private, self.parts, self.commits = {}, {}, {}, 0
        self.branches = {}  # files by repository and branch; `repos` holds those of main
        self.tags = {}  # names by repository
        self.snapshots = {}  # by repository and commit
        self.failures = []  # statuses with which the next commits are answered
        self.received = bytearray()  # every request body, with inline files decoded

    def files(self, name, revision):
        """None if there is no such revision."""
        if revision == "main":
            return self.repos[name]
        return self.snapshots.get((name, revision), self.branches.get(name, {}).get(revision))

    def pin(self, name, revision):
        """The commit that a revision stands at, under which the client then asks for its files."""
        commit = hashlib.sha1(f"{name} {revision} {self.commits}".encode()).hexdigest()
        commit = revision if (name, revision) in self.snapshots else commit
        self.snapshots[name, commit] = dict(self.files(name, revision))
        return commit

    def commit_hash(self):
        return f"{self.commits:040x}"


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def read_body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def do_GET(self):
        self.body, path = self.read_body(), urlsplit(self.path).path
        self.server.received += self.body
        if not path.startswith("/storage") and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.reply({"error": "Invalid credentials"}, 401)
        routes = {
            "/api/whoami-v2": lambda: self.reply(
                {"name": USER, "orgs": [], "auth": {"accessToken": {"role": "write"}}}
            ),
            "/api/validate-yaml": lambda: self.reply({}),
            "/api/repos/create": self.create,
            r"/\w+/\w+\.git/info/lfs/objects/batch": self.batch,
            r"/storage/(\w+)/(\w+)": self.store,
        }
        repository_routes = {
            r"/api/models/(\w+/\w+)/branch/([^/]+)": self.branch,
            r"/api/models/(\w+/\w+)/refs": self.refs,
        }
        revision_routes = {
            r"/api/models/(\w+/\w+)/preupload/([^/]+)": self.preupload,
            r"/api/models/(\w+/\w+)/commit/([^/]+)": self.commit,
            r"/api/models/(\w+/\w+)/tree/([^/]+)": self.tree,
            r"/api/models/(\w+/\w+)(?:/revision/([^/]+))?": self.info,
            r"/(\w+/\w+)/resolve/([^/]+)/(.*)": self.download,
        }
        for pattern, answer in (routes | repository_routes | revision_routes).items():
            if match := re.fullmatch(pattern, path):
                parts = [unquote(part) for part in match.groups("main")]
                if pattern not in routes and parts[0] not in self.server.repos:
                    return self.reply({"error": "Repository not found"}, 404, X_Error_Code="RepoNotFound")
                if pattern in revision_routes and self.server.files(*parts[:2]) is None:
                    return self.reply({"error": "Invalid rev id"}, 404, X_Error_Code="RevisionNotFound")
                return answer(*parts)
        self.reply({"error": "Not found"}, 404, X_Error_Code="EntryNotFound")

    do_POST = do_PUT = do_HEAD = do_GET

    def create(self):
        request = json.loads(self.body)
        name = f"{request['organization']}/{request['name']}"
        if name in self.server.repos:
            return self.reply({"error": "You already created this model repo", "url": f"{self.server.url}/{name}"}, 409)
        self.server.repos[name] = {}
        self.server.private[name] = request.get("visibility") == "private"
        self.reply({"url": f"{self.server.url}/{name}"})

    def branch(self, name, branch):
        if self.server.files(name, branch) is not None:
            return self.reply({"error": "Reference already exists"}, 409)
        start = json.loads(self.body).get("startingPoint", "main")
        self.server.branches.setdefault(name, {})[branch] = dict(self.server.files(name, start))
        self.reply({})

    def refs(self, name):
        def listed(kind, names):
            return [
                {"name": ref, "ref": f"refs/{kind}/{ref}", "targetCommit": self.server.commit_hash()} for ref in names
            ]

        branches, tags = ["main", *self.server.branches.get(name, ())], self.server.tags.get(name, ())
        self.reply({"branches": listed("heads", branches), "tags": listed("tags", tags), "converts": []})

    def preupload(self, *_):
        files = json.loads(self.body)["files"]
        modes = [
            {"path": f["path"], "shouldIgnore": False, "uploadMode": "lfs" if f["size"] > _LARGE else "regular"}
            for f in files
        ]
        self.reply({"files": modes})

    def batch(self):
        def action(item):
            place = f"{self.server.url}/storage/{item['oid']}"
            parts = {str(part + 1): f"{place}/{part}" for part in range(-(-item["size"] // _PART))}
            return item | {
                "actions": {"upload": {"href": f"{place}/done", "header": parts | {"chunk_size": str(_PART)}}}
            }

        self.reply({"objects": [action(item) for item in json.loads(self.body)["objects"]]})

    def store(self, oid, part):
        if part != "done":
            self.server.parts.setdefault(oid, {})[int(part)] = self.body
        self.reply({}, ETag=part)

    def commit(self, name, revision):
        if self.server.failures:
            return self.reply({"error": "Try again"}, self.server.failures.pop(0), Retry_After=0)
        files = self.server.files(name, revision)
        for line in map(json.loads, self.body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
                self.server.received += files[value["path"]]
            elif kind == "lfsFile":
                files[value["path"]] = b"".join(part for _, part in sorted(self.server.parts[value["oid"]].items()))
                assert hashlib.sha256(files[value["path"]]).hexdigest() == value["oid"]
            elif kind == "deletedFile":
                del files[value["path"]]
        self.server.commits += 1
        commit = self.server.commit_hash()
        self.reply({"commitOid": commit, "commitUrl": f"{self.server.url}/{name}/commit/{commit}"})

    def tree(self, name, revision):
        files = self.server.files(name, revision).items()
        self.reply(
            [
                {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for path, data in files
            ]
        )

    def info(self, name, revision):
        self.reply(
            {
                "id": name,
                "private": self.server.private.get(name, False),
                "sha": self.server.pin(name, revision),
                "siblings": [{"rfilename": path} for path in self.server.files(name, revision)],
            }
        )

    def download(self, name, revision, path):
        data, commit = self.server.files(name, revision).get(path), self.server.pin(name, revision)
        if data is None:
            return self.reply({"error": "Not found"}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        self.reply(data, ETag=hashlib.sha1(data).hexdigest(), X_Repo_Commit=commit)
