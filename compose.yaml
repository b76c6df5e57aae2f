# Postgres, Redis, a web process and two workers. See docs/operations.md.
name: timetravel

x-timetravel: &timetravel
  build:
    context: .
    args:
      APP_PACKAGES: ${APP_PACKAGES:-}
      PYTHON_VERSION: ${PYTHON_VERSION:-3.11}
  init: true # reaps what graphs' nodes leave behind
  restart: unless-stopped
  stop_grace_period: 1h # a worker stops as soon as its running nodes have finished
  env_file: .env # also the stores' URLs and the graphs' own secrets
  environment:
    TIMETRAVEL_DATABASE_URL: postgresql://timetravel:${POSTGRES_PASSWORD:?set it in .env}@postgres/timetravel
    TIMETRAVEL_BROKER_URL: redis://redis:6379/0
    TIMETRAVEL_SECRET_KEY: ${TIMETRAVEL_SECRET_KEY:?set it in .env}
    TIMETRAVEL_BASE_URL: ${TIMETRAVEL_BASE_URL:-http://127.0.0.1:8000}
  volumes:
    - ${APP_FOLDER:?name the folder of timetravel.toml and the graphs in .env}:/app:ro
  depends_on:
    postgres:
      condition: service_healthy
    redis:
      condition: service_started

services:
  web:
    <<: *timetravel
    command: [serve, --host, 0.0.0.0]
    ports:
      - 127.0.0.1:8000:8000
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request as web; web.urlopen("http://127.0.0.1:8000/healthz", timeout=5)
      interval: 10s
      start_period: 60s

  runs:
    <<: *timetravel
    command: [worker, --queues, "runs,chores"]

  ingest:
    <<: *timetravel
    command: [worker, --queues, "ingest,chores"]

  postgres:
    image: postgres:15
    restart: unless-stopped
    shm_size: 256mb
    command: [postgres, -c, max_connections=200]
    environment:
      POSTGRES_USER: timetravel
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes:
      - archive:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, since the server that first sets the database up has only a socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, timetravel]
      interval: 2s
      retries: 30

  redis:
    image: redis:7
    restart: unless-stopped
    command: [redis-server, --save, ""] # it holds nothing that is needed again

volumes:
  archive:
