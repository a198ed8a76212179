# Two images: `--target tuner` measures on a GPU; `--target server`, the default, collects and has no torch.
# tests/server/check_image.py runs the server stage's commands where there is no Docker engine.

FROM python:3.12-slim AS tuner
# Triton builds its launcher with the C compiler.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
WORKDIR /src
COPY . .
RUN pip install --no-cache-dir .
RUN useradd --uid 10001 --create-home --home-dir /data fusetune
USER 10001
WORKDIR /data
ENTRYPOINT ["fusetune"]
CMD ["doctor"]

FROM python:3.12-slim AS server
WORKDIR /src
COPY server/requirements.txt server/requirements.txt
RUN pip install --no-cache-dir -r server/requirements.txt
COPY . .
RUN pip install --no-cache-dir --no-deps .
RUN useradd --uid 10001 --create-home --home-dir /data fusetune
USER 10001
WORKDIR /data
EXPOSE 8000
# It holds with FUSETUNE_ROOT_PATH too, since the server answers without its prefix as well.
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1:8000'); c.request('GET', '/api/v1/health/ready'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["fusetune"]
CMD ["serve", "--host", "0.0.0.0", "--port", "8000"]
