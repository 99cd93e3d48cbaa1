"""A package index on loopback, with wheels that the test makes."""

import hashlib
import io
import os
import tarfile
import threading
import zipfile
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from askmesh.client import sandbox_packages

TOKEN = "path-token"
PASSWORD = "index-password"


def wheel_of(name, version, requires=(), files=None, tag="py3-none-any"):
    info = f"{name}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    contents = {
        f"{name}/__init__.py": f"VERSION = {version!r}\ndef main(): print(VERSION)\n",
        f"{info}/METADATA": metadata + "".join(f"Requires-Dist: {one}\n" for one in requires),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
        **(files or {}),
    }
    contents[f"{info}/RECORD"] = "".join(f"{p},,\n" for p in (*contents, f"{info}/RECORD"))
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as wheel:
        for path, text in contents.items():
            wheel.writestr(path, text)
    return data.getvalue()


class PackageIndex(BaseHTTPRequestHandler):
    def do_GET(self):
        index, name = self.server, self.path.rstrip("/").rpartition("/")[2]
        index.requests.append(f"{self.command} {name}")
        if index.status != 200:
            self.send_error(index.status)
            return
        if name in index.files:
            if not index.may_download.is_set() and self.command == "GET":
                index.downloading.set()
                index.may_download.wait()
            body = index.files[name]
        elif name.endswith(".metadata"):
            wheel = zipfile.ZipFile(io.BytesIO(index.files[name.removesuffix(".metadata")]))
            body = wheel.read(next(one for one in wheel.namelist() if one.endswith("METADATA")))
        else:
            files = [one for one in index.files if one.startswith(f"{name}-")]
            if not files:
                self.send_error(404)
                return
            link = '<a href="/files/{0}" data-core-metadata="true">{0}</a>'
            body = "".join(map(link.format, files)).encode()
        with suppress(ConnectionError):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class IndexServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), PackageIndex)
        self.files, self.requests, self.status = {}, [], 200
        self.downloading, self.may_download = threading.Event(), threading.Event()
        self.may_download.set()
        self.url = f"http://user:{PASSWORD}@127.0.0.1:{self.server_port}/{TOKEN}/simple"

    def add_wheel(self, name, version, requires=(), files=None, tag="py3-none-any"):
        """Returns its SHA-256."""
        data = wheel_of(name, version, requires, files, tag)
        self.files[f"{name}-{version}-{tag}.whl"] = data
        return hashlib.sha256(data).hexdigest()

    def add_sdist(self, name, version, backend):
        """Its build backend is its own, so that building it needs no other package."""
        system = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
        data = io.BytesIO()
        with tarfile.open(fileobj=data, mode="w:gz") as archive:
            for path, text in {"pyproject.toml": system, "backend.py": backend}.items():
                member = tarfile.TarInfo(f"{name}-{version}/{path}")
                member.size = len(text)
                archive.addfile(member, io.BytesIO(text.encode()))
        self.files[f"{name}-{version}.tar.gz"] = data.getvalue()

    def variables(self, home):
        """Those of a user whose uv knows only this index, and downloads no Python."""
        return {
            "HOME": str(home),
            "PATH": str(home / "bin"),
            "UV_DEFAULT_INDEX": self.url,
            "UV_NO_SYSTEM_CONFIG": "1",
            "UV_PYTHON_DOWNLOADS": "never",
            "UV_HTTP_RETRIES": "0",
        }


@contextmanager
def package_index():
    with IndexServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.may_download.set()
            server.shutdown()


@contextmanager
def buyers_index(home, monkeypatch):
    """An index that this process's uv uses. Its cache of packs starts empty."""
    with package_index() as server:
        variables = server.variables(home) | {"UV_CACHE_DIR": str(home / "uv")}
        for name in [name for name in os.environ if name.startswith("UV_")]:
            monkeypatch.delenv(name)
        for name in variables.keys() - {"PATH", "HOME"}:
            monkeypatch.setenv(name, variables[name])
        monkeypatch.setattr(sandbox_packages, "user_cache_path", lambda _: home / "cache")
        yield server
