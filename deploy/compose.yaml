# A complete installation on one host, with demonstration data. See docs/how-to/deployment.md.
# No port is published: whoever can reach a Dask scheduler can run code on its workers.
name: bigglm

x-keys: &keys
  AWS_ACCESS_KEY_ID: ${BIGGLM_S3_KEY:?choose a key for the S3 server}
  AWS_SECRET_ACCESS_KEY: ${BIGGLM_S3_SECRET:?choose a secret for the S3 server}

x-storage: &storage
  <<: *keys
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"

x-bigglm: &bigglm
  image: bigglm:local
  pull_policy: never
  init: true
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  mem_limit: 2g
  # On disk, since rows that exceed the memory budget are spilled here.
  volumes: [/tmp]

services:
  s3:
    image: chrislusf/seaweedfs:4.18
    # Its other services are unauthenticated, so they listen only inside the container.
    command: >-
      server -dir=/data -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false
      -master.volumeSizeLimitMB=1024 -volume.max=32
      -s3 -s3.ip.bind=0.0.0.0 -s3.port=8333 -s3.port.iceberg=0
    environment: *keys
    volumes: ["lake:/data"]
    mem_limit: 1g
    restart: unless-stopped
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]
      interval: 3s
      retries: 40

  seed:
    <<: *bigglm
    command: python deploy/seed.py
    working_dir: /src
    environment: *storage
    volumes:
      - /tmp
      - ./seed.py:/src/deploy/seed.py:ro
      - ../examples/make_data.py:/src/examples/make_data.py:ro
    depends_on:
      s3: { condition: service_healthy }

  scheduler:
    <<: *bigglm
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command: >-
      dask scheduler --host 0.0.0.0 --port 8786
      --no-dashboard --dashboard-address 127.0.0.1:0
    restart: unless-stopped
    healthcheck:
      test: [CMD, python, -c, "import socket; socket.create_connection(('127.0.0.1', 8786))"]
      interval: 10s
      retries: 12

  worker:
    <<: *bigglm
    command: >-
      dask worker tcp://scheduler:8786 --nthreads 2 --memory-limit 3500MiB
      --no-dashboard --dashboard-address 127.0.0.1:0
    environment: *storage
    cpus: 2
    mem_limit: 4g
    scale: 2
    restart: unless-stopped
    depends_on:
      scheduler: { condition: service_healthy }

  job:
    <<: *bigglm
    command: bigglm run job.toml --scheduler tcp://scheduler:8786
    working_dir: /etc/bigglm
    environment: *storage
    volumes:
      - /tmp
      - ./job.toml:/etc/bigglm/job.toml:ro
    depends_on:
      seed: { condition: service_completed_successfully }
      scheduler: { condition: service_healthy }
      worker: { condition: service_started }

volumes:
  lake:
