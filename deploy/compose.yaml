# A server on PostgreSQL, with Temporal and two workers. docs/cluster.md has the steps.
name: ostler

x-ostler: &ostler
  image: ostler
  build: { context: .., dockerfile: deploy/Containerfile }
  restart: unless-stopped
  # Bubblewrap makes namespaces, and mounts a /proc of its own.
  security_opt: [seccomp=unconfined, apparmor=unconfined, systempaths=unconfined]

services:
  postgres:
    image: docker.io/library/postgres:18
    restart: unless-stopped
    environment:
      POSTGRES_USER: ostler
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?give it letters and digits}
    healthcheck: { test: [CMD, pg_isready, -h, 127.0.0.1, -U, ostler], interval: 2s, retries: 30 }
    networks: [store]
    volumes: ["database:/var/lib/postgresql"]

  # It has no volume, since it holds nothing that Ostler needs again.
  temporal:
    image: docker.io/temporalio/temporal
    restart: unless-stopped
    command: [server, start-dev, --headless, --ip, 0.0.0.0]
    healthcheck: { test: [CMD, temporal, operator, cluster, health], interval: 2s, retries: 30 }

  server:
    <<: *ostler
    command: [serve, --listen, "0.0.0.0:8443", --url, "https://${OSTLER_HOST:?name the server}", --temporal, "temporal:7233"]
    environment:
      OSTLER_STORE: postgres://ostler:${POSTGRES_PASSWORD}@postgres/ostler?sslmode=disable
    # Its own certificate covers the machine's name, by which the workers reach it.
    hostname: server
    ports: ["443:8443"]
    networks: [default, store]
    volumes: ["state:/var/lib/ostler"]
    stop_grace_period: 40s
    depends_on:
      postgres: { condition: service_healthy }
      temporal: { condition: service_healthy }

  worker:
    <<: *ostler
    command: [worker, --temporal, "temporal:7233"]
    environment:
      OSTLER_URL: https://server:8443
      OSTLER_TOKEN: ${WORKER_TOKEN:-}
      OSTLER_CA: /etc/ostler/certificate.pem
    volumes: ["./certificate.pem:/etc/ostler/certificate.pem:ro"]
    deploy: { replicas: 2 }
    stop_grace_period: 30m
    depends_on: [server]

networks:
  store: { internal: true }

volumes:
  database:
  state:
