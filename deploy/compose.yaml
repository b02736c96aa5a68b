# One machine: Kafka, ClickHouse, the worker, the console and the gateway. See README.md in this directory to start it.
name: tokenbook

x-ledger: &ledger
  TOKENBOOK_KAFKA: kafka:19092
  TOKENBOOK_CLICKHOUSE: http://tokenbook:${CLICKHOUSE_PASSWORD:?make one with openssl rand -hex 24}@clickhouse:8123/tokenbook

x-role: &role
  build: { context: .., dockerfile: deploy/Dockerfile }
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  init: true
  stop_grace_period: 30s

x-after-migration: &after-migration
  kafka: { condition: service_started }
  migrate: { condition: service_completed_successfully }

services:
  kafka:
    image: apache/kafka:4.4.0
    restart: unless-stopped
    stop_grace_period: 30s
    ports: ["127.0.0.1:9092:9092"] # no authentication, so loopback only
    volumes: ["kafka:/var/lib/kafka/data"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: INSIDE://0.0.0.0:19092,HOST://0.0.0.0:9092,CONTROLLER://127.0.0.1:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      # The worker creates the topic, with its own partitions and retention.
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      # There is no replica, and producers delete what Kafka acknowledges.
      KAFKA_LOG_FLUSH_INTERVAL_MESSAGES: 1

  clickhouse:
    image: clickhouse/clickhouse-server:26.8
    restart: unless-stopped
    stop_grace_period: 60s
    volumes: ["clickhouse:/var/lib/clickhouse"]
    ulimits: { nofile: 262144 }
    environment:
      CLICKHOUSE_DEFAULT_ACCESS_MANAGEMENT: 1 # lets this user create roles and users
      CLICKHOUSE_USER: tokenbook
      CLICKHOUSE_PASSWORD: ${CLICKHOUSE_PASSWORD:?make one with openssl rand -hex 24}
    healthcheck:
      test: [CMD, wget, --quiet, --output-document=-, "http://127.0.0.1:8123/ping"]
      interval: 5s
      start_period: 120s

  migrate:
    <<: *role
    command: [migrate]
    environment: *ledger
    depends_on:
      clickhouse: { condition: service_healthy }

  worker:
    <<: *role
    command: [worker, --rules, /etc/tokenbook/rules.toml, --port, "8711"]
    restart: unless-stopped
    environment: *ledger
    env_file: [{ path: worker.env, required: false }] # the alert channels' secrets, and providers' admin keys
    volumes: ["./rules.toml:/etc/tokenbook/rules.toml:ro"]
    depends_on: *after-migration
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8711/healthz')"]
      interval: 10s
      start_period: 60s

  console:
    <<: *role
    command: [serve, --host, 0.0.0.0, --port, "8710"]
    restart: unless-stopped
    ports: ["127.0.0.1:8710:8710"]
    environment:
      <<: *ledger
      TOKENBOOK_TOKEN: ${TOKENBOOK_TOKEN:?make one with openssl rand -hex 24}
    depends_on: *after-migration
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8710/healthz')"]
      interval: 10s
      start_period: 60s

  gateway:
    <<: *role
    command: [gateway, --host, 0.0.0.0, --port, "8712"]
    restart: unless-stopped
    stop_grace_period: 80s # 60 s of draining, and the final flush
    ports: ["127.0.0.1:8712:8712"]
    environment:
      TOKENBOOK_KAFKA: kafka:19092
      TOKENBOOK_URL: http://console:8710 # checks the callers' tokens
      TOKENBOOK_JOURNAL: /var/lib/tokenbook
    env_file: [{ path: gateway.env, required: false }] # upstreams, and a token to enforce budgets
    volumes: ["journal:/var/lib/tokenbook"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8712/healthz')"]
      interval: 10s
      start_period: 60s

volumes:
  journal:
  kafka:
  clickhouse:
