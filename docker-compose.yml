# Postgres and the server; with `--profile gpu`, a tuner too. See docs/server.md.
#
#   echo "POSTGRES_PASSWORD=$(openssl rand -hex 24)" >> .env
#   docker compose run --rm server token create admin --role publish
#   docker compose up --detach --wait
name: fusetune

x-password: &password ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD in .env; there is no default}

services:
  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: fusetune
      POSTGRES_DB: fusetune
      POSTGRES_PASSWORD: *password
    volumes:
      - postgres:/var/lib/postgresql/data
    shm_size: 256m
    healthcheck:
      # Over TCP: while it creates the database, Postgres answers on its socket and then restarts.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=fusetune]
      interval: 5s
      timeout: 5s
      retries: 12
    restart: unless-stopped

  server: # its health check is in the Dockerfile
    build: { context: ., target: server }
    environment:
      FUSETUNE_DB: postgresql://fusetune@postgres/fusetune
      PGPASSWORD: *password # outside the URL, so that it may hold any character
      FUSETUNE_ROOT_PATH: ${FUSETUNE_ROOT_PATH:-} # the health check and the tuner connect directly, and need no prefix
    ports:
      - ${FUSETUNE_LISTEN:-127.0.0.1:8000}:8000
    depends_on:
      postgres: { condition: service_healthy }
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped

  tuner:
    profiles: [gpu]
    build: { context: ., target: tuner }
    command: [run, "${FUSETUNE_SPEC:-demo}", --server, "http://server:8000"]
    environment:
      FUSETUNE_TOKEN: ${FUSETUNE_TOKEN:-}
    volumes:
      - tuner:/data # its own database and the compiler's cache, so that a sweep resumes
    depends_on:
      server: { condition: service_healthy }
    init: true
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }

volumes:
  postgres:
  tuner:
