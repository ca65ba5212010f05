# Postgres, a collector and the dashboard on one machine. docs/deploying.md shows how to make .env.
name: tailgauge

x-tailgauge: &tailgauge
  image: tailgauge:0.1.0
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 30s
  # The folder, as a mounted file would not follow an editor's save.
  volumes: ["./config:/etc/tailgauge:ro"]

# The containers speak plain HTTP. That is safe while their ports are published on loopback, as tokens
# then stay on this machine. With TAILGAUGE_ADDRESS this is no "true", so they refuse to start until .env
# states that the network is encrypted. Compose 2 would demand a nested required variable in every case.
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
      # Over TCP, as the server that sets a new database up listens on its socket alone.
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
