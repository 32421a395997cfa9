"""A web proxy, an application and PostgreSQL, from Debian's packages, as a Compose project."""

import hashlib
import subprocess
import sys
from pathlib import Path

_PACKAGES = "nginx-light,postgresql,python3-minimal,python3-psycopg2,libpython3-stdlib"
FILES = {
    "compose.yaml": """\
x-check: &check {interval: 2s, timeout: 60s, retries: 150}
services:
  proxy:
    build: proxy
    ports: ["${PORT:-8080}:80"]
    volumes: ["./proxy/site.conf:/etc/nginx/sites-enabled/default:ro"]
    depends_on: {app: {condition: service_healthy}}
    networks: [front]
    mem_limit: 256m
  app:
    build: app
    environment: [GREETING]
    secrets: [password]
    depends_on: {db: {condition: service_healthy}}
    healthcheck: {<<: *check, test: "exec 3<>/dev/tcp/127.0.0.1/8000"}
    networks: [front, back]
    mem_limit: 256m
  db:
    build: db
    secrets: [password]
    volumes: ["data:/var/lib/postgresql/data"]
    healthcheck: {<<: *check, test: [CMD, pg_isready, -qh, 127.0.0.1]}
    stop_grace_period: 1m
    networks: {back: {aliases: [postgres]}}
    deploy: {resources: {limits: {memory: 512m}}}
networks:
  front:
  back: {internal: true}
volumes:
  data:
secrets:
  password: {file: password.txt}
""",
    ".env": "GREETING=visit\n",
    "password.txt": "open sesame",
    "proxy/Dockerfile": """\
FROM packages
RUN ln -sf /dev/stdout /var/log/nginx/access.log && ln -sf /dev/stderr /var/log/nginx/error.log
STOPSIGNAL SIGQUIT
CMD ["nginx", "-g", "daemon off;"]
""",
    "proxy/site.conf": "server { listen 80; location / { proxy_pass http://app:8000; } }\n",
    "app/Dockerfile": """\
FROM packages
COPY app.py /srv/
USER www-data
SHELL ["/bin/bash", "-c"]
CMD ["python3", "/srv/app.py"]
""",
    "app/app.py": """\
import http.server, os, psycopg2

password = open("/run/secrets/password").read()
database = psycopg2.connect(host="postgres", user="postgres", password=password)
database.autocommit, rows = True, database.cursor()
rows.execute("create table if not exists visits (at timestamp)")

class Counter(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        rows.execute("insert into visits values (now()); select count(*) from visits")
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"{os.environ['GREETING']} {rows.fetchone()[0]}".encode())

http.server.HTTPServer(("", 8000), Counter).serve_forever()
""",
    "db/Dockerfile": """\
FROM packages
RUN ln -s /usr/lib/postgresql/*/bin /opt/postgresql
ENV PATH=/opt/postgresql:$PATH PGDATA=/var/lib/postgresql/data
COPY --chmod=755 <<'END' /start
#!/bin/sh -e
install -d -o postgres -g postgres -m 700 $PGDATA /run/postgresql
as='setpriv --reuid postgres --regid postgres --init-groups'
if [ ! -e $PGDATA/PG_VERSION ]; then
    $as initdb --auth scram-sha-256 --pwfile /run/secrets/password
    echo 'host all all all scram-sha-256' >>$PGDATA/pg_hba.conf
fi
exec $as postgres -h '*'
END
STOPSIGNAL SIGINT
CMD ["/start"]
""",
}


def packages():
    """The tar of a Debian root with all the packages, since no guest may fetch them. Needs root."""
    key = hashlib.sha256(_PACKAGES.encode()).hexdigest()[:12]
    path = Path(sys.prefix, "debian", f"stack-{key}.tar")
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        argv = ["unshare", "--mount", "--pid", "--fork", "mmdebstrap", "--quiet", "--variant=apt"]
        argv += [f"--include={_PACKAGES}", "--dpkgopt=path-exclude=/usr/share/locale/*"]
        unfinished = path.with_name("unfinished.tar")
        subprocess.run([*argv, "bookworm", unfinished], stdin=subprocess.DEVNULL, check=True)
        unfinished.rename(path)
    return path
