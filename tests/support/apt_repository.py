"""A signed repository of packages for the real apt, which reaches it only through a proxy."""

import gzip
import hashlib
import subprocess
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


class _Proxy(SimpleHTTPRequestHandler):
    def do_GET(self):
        self.path = urlsplit(self.path).path
        self.server.asked.append(self.path)
        del self.headers["If-Modified-Since"]
        super().do_GET()

    def log_message(self, *_):
        pass


def _run(*argv, **options):
    return subprocess.run(argv, check=True, capture_output=True, **options).stdout


class Repository:
    def __init__(self, path, server):
        self.pool = path / "pool"
        self.configuration = path / "apt.conf"  # for APT_CONFIG
        self.asked = server.asked = []
        self._path, self._entries = path, {}
        self._gpg = ("gpg", "--homedir", path / "keys", "--batch", "--passphrase", "")
        for name in ("pool", "keys", "etc/apt.conf.d", "etc/preferences.d"):
            (path / name).mkdir(0o700, parents=True)
        for name in ("trusted", "stranger"):
            _run(*self._gpg, "--quick-generate-key", name, "ed25519")
        (path / "key.gpg").write_bytes(_run(*self._gpg, "--export", "trusted"))
        self.sources = path / "etc/sources.list"
        self.sources.write_text(f"deb [signed-by={path}/key.gpg] http://packages.invalid/ ./\n")
        self.configuration.write_text(
            f'Dir::Etc "{path}/etc"; APT::Sandbox::User "root"; Acquire::Retries "0";\n'
            f'Acquire::http::Proxy "http://127.0.0.1:{server.server_port}";\n'
            f'APT::Update::Post-Invoke {{"touch {path}/hook-has-run";}};\n'
        )

    def add(self, name, files, version="1", depends=""):
        """`files` has the content of each path, or for a link its target as a string."""
        tree = self._path / "trees" / name / version
        control = f"Package: {name}\nVersion: {version}\nArchitecture: all\n"
        control += f"Depends: {depends}\n" if depends else ""
        control += "Maintainer: Test <test@localhost>\nDescription: test\n"
        for place, content in {**files, "DEBIAN/control": control.encode()}.items():
            (tree / place).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, str):
                (tree / place).symlink_to(content)
            else:
                (tree / place).write_bytes(content)
                (tree / place).chmod(0o755)
        (tree / "DEBIAN").chmod(0o755)
        _run("dpkg-deb", "-Znone", "--build", tree, package := self.pool / f"{name}.deb")
        data = package.read_bytes()
        self._entries[name] = (
            f"{control}Filename: {package.name}\nSize: {len(data)}\n"
            f"SHA256: {hashlib.sha256(data).hexdigest()}\n"
        )
        self.publish()

    def publish(self, key="trusted"):
        index = "".join(f"{entry}\n" for entry in self._entries.values()).encode()
        release = "Date: Sat, 01 Jan 2000 00:00:00 UTC\nSHA256:\n"
        for name, data in (("Packages", index), ("Packages.gz", gzip.compress(index))):
            (self.pool / name).write_bytes(data)
            release += f" {hashlib.sha256(data).hexdigest()} {len(data)} {name}\n"
        signed = _run(*self._gpg, "--local-user", key, "--clearsign", input=release.encode())
        (self.pool / "InRelease").write_bytes(signed)


@contextmanager
def running(path):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Proxy, directory=path / "pool")) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield Repository(path, server)
        finally:
            server.shutdown()
            _run("gpgconf", "--homedir", path / "keys", "--kill", "gpg-agent")
