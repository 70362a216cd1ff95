# One image for the scheduler, the workers and the job, which must have the same versions.
#   docker build -f deploy/Dockerfile -t bigglm:local .
FROM python:3.15-slim AS build
WORKDIR /src
COPY README.md pyproject.toml ./
COPY bigglm bigglm
RUN python -m venv /opt/bigglm && /opt/bigglm/bin/pip install --no-cache-dir ".[s3,csv]"

FROM python:3.15-slim
COPY --from=build /opt/bigglm /opt/bigglm
RUN useradd --no-log-init --uid 10001 --user-group --home-dir /tmp bigglm
# Everything that is written goes under /tmp, so the root filesystem can be read-only.
ENV PATH=/opt/bigglm/bin:$PATH NUMBA_CACHE_DIR=/tmp/numba PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /tmp
CMD ["bigglm", "--help"]
