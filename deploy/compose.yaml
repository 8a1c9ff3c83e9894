# One machine: the API, workers, PostgreSQL and an S3 server. See docs/operations.md.
name: seamline

x-seamline: &seamline
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  env_file:
    - path: settings.env
      required: false
  environment:
    SEAMLINE_DATABASE_URL: postgresql://seamline:${POSTGRES_PASSWORD:?copy env.example to .env and fill it in}@postgres/seamline
    SEAMLINE_AUTO_MIGRATE: "false"
    SEAMLINE_BLOB_URL: s3://seamline
    SEAMLINE_S3_ENDPOINT: http://s3:8333
    SEAMLINE_S3_REGION: us-east-1
    SEAMLINE_S3_ACCESS_KEY_ID: seamline
    SEAMLINE_S3_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?copy env.example to .env and fill it in}
    SEAMLINE_DEFAULT_BACKEND: ${SEAMLINE_DEFAULT_BACKEND:-tensorrt}

x-lasting: &lasting
  <<: *seamline
  restart: unless-stopped
  stop_grace_period: 60s
  depends_on:
    migrate: {condition: service_completed_successfully}
    bucket: {condition: service_completed_successfully}

services:
  api:
    <<: *lasting
    build: {context: .., target: api}
    ports: ["${API_ADDRESS:-127.0.0.1:8000}:8000"]

  worker:
    <<: *lasting
    build: {context: .., target: worker}

  gpu-worker:
    <<: *lasting
    profiles: [gpu]
    build:
      context: ..
      target: gpu-worker
      args: [TENSORRT_VERSION]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  migrate:
    <<: *seamline
    build: {context: .., target: worker}
    command: [migrate]
    depends_on:
      postgres: {condition: service_healthy}

  postgres:
    image: postgres:18
    restart: unless-stopped
    command: [postgres, -c, max_connections=300]
    environment:
      POSTGRES_USER: seamline
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    volumes: ["postgres:/var/lib/postgresql"]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, seamline]
      interval: 2s
      retries: 60

  s3:
    image: &seaweedfs chrislusf/seaweedfs:4.18
    restart: unless-stopped
    entrypoint: [weed]
    # Only the S3 port asks for credentials, so the other parts of SeaweedFS stay on loopback.
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
      - -s3.config=/s3.json
    configs: [{source: s3, target: /s3.json}]
    volumes: ["s3:/data"]

  bucket:
    image: *seaweedfs
    network_mode: service:s3
    entrypoint: [sh, -c]
    command:
      - >-
        until echo s3.bucket.list | weed shell -master 127.0.0.1:9333 | grep -qw seamline;
        do echo s3.bucket.create -name seamline | weed shell -master 127.0.0.1:9333; sleep 1; done

configs:
  s3:
    content: |
      {"identities": [{"name": "seamline", "actions": ["Read", "Write", "List"],
                       "credentials": [{"accessKey": "seamline", "secretKey": "${S3_SECRET_KEY}"}]}]}

volumes:
  postgres:
  s3:
