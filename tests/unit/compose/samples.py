"""Projects that use the corners of the Compose specification."""

EVERY_KEY = """
name: My.Shop
version: "3.9"
x-base: &base
  restart: on-failure:3
  environment: &env {A: "1", B: two}
x-more: &more {restart: always, user: "7:8", tty: yes}
services:
  web:
    <<: [*base, *more]
    image: app:${TAG:-1.10}
    pull_policy: if_not_present
    command: sh -c 'echo "$$HOME" ${COMPOSE_PROJECT_NAME}' a\\ b ""
    entrypoint: []
    environment:
      <<: *env
      B: 22:22
      C: no
      D: 010
      E: 1.10
      F:
      GIVEN:
      G: True
      H: !!str 010
      I: |
        two
        lines
    working_dir: /srv
    hostname: www
    domainname: example.test
    container_name: front
    group_add: [audio, "44"]
    stdin_open: true
    read_only: "true"
    stop_signal: SIGUSR1
    stop_grace_period: 1m30.5s
    depends_on:
      db: {condition: service_healthy, restart: true}
      idle: {condition: service_started}
      extra: {condition: service_started, required: false}
    links: ["cache:redis", db]
    ports:
      - 22:22
      - 3000
      - "4000-4002"
      - 127.0.0.1:8000-8001:80-81/udp
      - "[::1]:9000:90"
      - 127.0.0.1::91
      - 7000-7010:70
      - {target: 443, published: "8443", host_ip: 0.0.0.0, mode: host, name: tls}
    expose: [80, 53/udp, 100-110]
    extra_hosts: ["a:10.0.0.1", "b=::1", "c:[::2]", "a=10.0.0.2"]
    dns: 192.0.2.1
    dns_search: [a.test, b.test]
    dns_opt: ["ndots:2"]
    sysctls: [net.core.somaxconn=1024]
    ulimits: {nproc: 100, nofile: {soft: 10, hard: 20}, memlock: -1}
    cpus: 1.5
    mem_limit: 1.5g
    shm_size: 64M
    tmpfs: ["/run", "/tmp:size=1m,mode=1777"]
    volumes:
      - data:/data:ro,nocopy
      - ./src/../www/:/www/:z
      - ~/x:/x
      - /anonymous
      - {type: bind, source: token, target: /etc/token, read_only: true}
      - {type: bind, source: new, target: /new, bind: {selinux: z}}
      - {type: bind, source: ., target: /here, bind: {create_host_path: false}}
      - {type: volume, source: named, target: /named, volume: {subpath: a/b}}
      - {type: tmpfs, target: /fast, tmpfs: {size: 1k, mode: 0o1777}}
      - outer:/outer
    secrets: [token, {source: key, target: other, uid: "5", gid: "6", mode: 0440}]
    configs: [site, {source: site, target: /etc/site, mode: "0400"}]
    networks:
      default:
      back: {aliases: [w, w2], ipv4_address: 172.20.0.5}
    privileged: true
    cap_add: [NET_ADMIN]
    labels: [a=b, c]
  db:
    build:
      context: db
      dockerfile: ../Other
      target: last
      args: [X=1, GIVEN, UNSET]
      no_cache: true
    healthcheck: {test: pg_isready -q, interval: 500ms, timeout: 1h, retries: 3, start_period: 2s}
    networks: [back]
    deploy:
      resources: {limits: {cpus: "0.25", memory: 100000k}, reservations: {memory: 20M}}
      restart_policy: {condition: on-failure, delay: 5s, max_attempts: 2}
  cache:
    build: {dockerfile_inline: "FROM x\\nRUN echo $$A\\n"}
    command: ""
    healthcheck: {disable: true}
    network_mode: none
    scale: 3
    mem_reservation: 1073741824
  idle: {image: app, deploy: {replicas: 0}}
  extra: {image: app, profiles: [more], network_mode: bridge, restart: unless-stopped}
networks:
  back: {internal: true, driver: bridge, ipam: {config: [{subnet: 172.20.0.0/24}]}}
  unused:
volumes:
  data:
  named: {name: "kept-${TAG:-x}"}
  outer: {external: true}
secrets:
  token: {file: ./token}
  key: {environment: GIVEN}
configs:
  site: {content: "a=${GIVEN}\\n"}
"""
KEYS = {"compose.yaml": EVERY_KEY, "token": "secret"}

OVERRIDES = {
    "compose.yaml": """
        services:
          web:
            image: app
            build: ./one
            command: [a, b]
            entrypoint: /init
            user: me
            environment: [A=1, B=2, D=4]
            env_file: a.env
            ports: ["80:80", "81:81"]
            dns: 192.0.2.1
            tmpfs: /a
            volumes: ["./a:/a2:ro", "data:/data"]
            healthcheck: {test: [CMD, a], interval: 1s}
            depends_on: {db: {condition: service_healthy}, other: {condition: service_healthy}}
            networks: {front: {aliases: [a]}}
            ulimits: {nofile: {soft: 1, hard: 2}}
            extra_hosts: {a: 10.0.0.1}
            sysctls: {net.a: 1}
          db: {image: db, ports: ["1:1"], volumes: ["data:/x"], pid: host}
          other: {image: other, user: me, environment: {A: a}}
          gone: {image: x}
          last: {image: x, environment: {A: a, B: b}, volumes: ["./a:/mnt:shared"]}
        networks: {front: , back: }
        volumes: {data: }
    """,
    "compose.override.yaml": """
        services:
          web:
            build: {target: dev}
            command: c
            entrypoint:
            user:
            environment: {B: changed, D: null, E: 5}
            env_file: [b.env, {path: none.env, required: false}]
            ports: [{target: 80, published: "80"}, "82:81"]
            dns: [192.0.2.2, 192.0.2.1]
            tmpfs: [/b]
            volumes: ["./b:/a2"]
            healthcheck: {test: [CMD, b], retries: 2}
            depends_on: [db]
            networks: {front: {aliases: [b]}, back: }
            ulimits: {nofile: 5}
            extra_hosts: ["a=10.0.0.2"]
            sysctls: [net.a=2, net.b=3]
          db: {ports: !override ["2:2"], volumes: !reset [], pid: !reset null}
          other: !override {image: new}
          gone: !reset null
          last: {environment: {A: !reset null}, volumes: ["./b:/mnt"]}
        ---
        services: {db: {hostname: second-document}}
    """,
    "a.env": "A=file\nD=file\nF=a\nG=${F}-${B}-${GIVEN}\nGIVEN\n",
    "b.env": "F=b${F}\n",
}

EXTENDS = {
    "compose.yaml": """
        include:
          - part/compose.yaml
          - {path: [more/a.yaml, more/b.yaml], project_directory: part, env_file: more/vars}
        services:
          one:
            extends: {file: lib/base.yaml, service: middle}
            environment: {B: one}
            ports: !override ["9:9"]
            depends_on: [included]
          two: {extends: one, command: two, volumes: ["./mine:/lib2"], user: !reset null}
    """,
    ".env": "WHO=top\n",
    "lib/base.yaml": """
        services:
          root:
            build: ./image
            user: root
            environment: {A: $WHO, B: root}
            env_file: [{path: raw.env, format: raw}]
            volumes: ["./files:/lib2", "../up:/up"]
            ports: ["1:1"]
          middle: {extends: root, command: middle}
          unused: {image: x, devices: [/dev/fuse]}
    """,
    "lib/raw.env": '# note\nRAW="$a" # kept\n  GIVEN\n',
    "part/.env": "WHO=part\nWHERE=part\n",
    "part/compose.yaml": """
        name: ignored
        services:
          included:
            build: {target: x}
            environment: ["A=$WHO $WHERE", WHERE]
            volumes: ["./here:/here", "kept:/kept"]
        volumes: {kept: }
    """,
    "more/a.yaml": "services: {third: {image: 'x:${V}', volumes: ['./v:/v']}}",
    "more/b.yaml": "services: {third: {user: '${WHERE:-nobody}'}}",
    "more/vars": "V=7",
}

SETTINGS = {
    "docker-compose.yml": """
        name: from-file
        services:
          a: {image: a, profiles: [x], environment: {N: $COMPOSE_PROJECT_NAME, V: $V}}
          b: {image: b, profiles: [y, z], volumes: ["vol:/v"]}
          c: {image: c}
          d: {image: d, profiles: ["", w]}
        volumes: {vol: }
    """,
    ".env": "COMPOSE_PROJECT_NAME=from-env\nCOMPOSE_PROFILES=x, z\nV=1",
    "other.env": "V=2\nW=3",
    "last.env": "V=$V$W",
}
