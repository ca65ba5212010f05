# Runs Postgres, a collector and the dashboard on one machine.
# It reads its secrets from .env, and docs/guides/deploying.md shows how to create that file.
name: tailgauge

x-tailgauge: &tailgauge
  image: tailgauge:0.1.0
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 30s
  # Mount the folder and not the file: a mounted file goes stale when an editor replaces it on save.
  volumes: ["./config:/etc/tailgauge:ro"]

# The containers use plain HTTP. That is safe while their ports are published on loopback, because tokens
# then stay on this machine, so this value defaults to "true". If TAILGAUGE_ADDRESS is set, the value becomes
# that address instead, which the programs reject. They then do not start until .env states that the network
# is encrypted. A nested required variable would be clearer, but Compose 2 demands it even when it is unused.
x-encrypted-elsewhere: &encrypted-elsewhere ${TAILGAUGE_ENCRYPTED_ELSEWHERE:-${TAILGAUGE_ADDRESS:-true}}

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    shm_size: 256mb
    environment:
      POSTGRES_USER: tailgauge
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      # Check over TCP: the temporary server that initializes a new database listens only on its Unix socket.
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, tailgauge]
      interval: 2s
      retries: 30

  collector:
    <<: *tailgauge
    build: {context: .., dockerfile: deploy/Dockerfile}
    command: [collector, --host=0.0.0.0, --config=/etc/tailgauge/tailgauge.toml]
    environment:
      TAILGAUGE_DATABASE_URL: postgresql://tailgauge@postgres:5432/tailgauge
      PGPASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
      TAILGAUGE_ENCRYPTED_ELSEWHERE: *encrypted-elsewhere
      TAILGAUGE_ADMIN_TOKEN: ${TAILGAUGE_ADMIN_TOKEN:?set it in .env}
      TAILGAUGE_INGEST_TOKEN: ${TAILGAUGE_INGEST_TOKEN:?set it in .env}
      # The token or password of a [[prometheus]] source in the config file, if it needs one.
      PROMETHEUS_SECRET: ${PROMETHEUS_SECRET:-}
    # This name lets such a source be a Prometheus on this machine.
    extra_hosts: ["host.docker.internal:host-gateway"]
    ports:
      - ${TAILGAUGE_ADDRESS:-127.0.0.1}:4317:4317
      - ${TAILGAUGE_ADDRESS:-127.0.0.1}:4318:4318
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:4318/readyz', timeout=8)"]
      interval: 10s
      start_period: 1m

  dashboard:
    <<: *tailgauge
    pull_policy: never
    command: [dashboard, --host=0.0.0.0, --config=/etc/tailgauge/tailgauge.toml]
    environment:
      TAILGAUGE_URL: http://collector:4318
      TAILGAUGE_ENCRYPTED_ELSEWHERE: *encrypted-elsewhere
      TAILGAUGE_COOKIE_SECRET: ${TAILGAUGE_COOKIE_SECRET:?set it in .env}
    ports:
      - ${TAILGAUGE_ADDRESS:-127.0.0.1}:8501:8501
    depends_on:
      collector: {condition: service_healthy}

volumes:
  postgres:
