"""Checks the Docker files with no Docker engine: `python tests/server/check_image.py [--compose PROGRAM]`.

Compose itself validates docker-compose.yml. Then the server stage's own COPY, pip, CMD and HEALTHCHECK lines run in a
new virtual environment. Not covered: the base images, `useradd`, the container's limits, and the tuner stage.
It needs a package index, and nothing but the standard library.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import urllib.request
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def run(command, status=0, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    wanted = done.returncode != 0 if status is None else done.returncode == status
    assert wanted, f"{command} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
    return done


def check_compose(compose):
    config = [*compose, "--env-file", os.devnull, "--profile", "gpu", "config", "--format", "json"]
    environment = {name: value for name, value in os.environ.items() if name != "POSTGRES_PASSWORD"}
    refusal = run(config, status=None, cwd=ROOT, env=environment).stderr
    assert "there is no default" in refusal, f"expected Compose to ask for a password. Is it installed?\n{refusal}"
    printed = run(config, cwd=ROOT, env={**environment, "POSTGRES_PASSWORD": "p@ss/word"}).stdout
    services = json.loads(printed)["services"]
    assert services["server"]["environment"]["PGPASSWORD"] == services["postgres"]["environment"]["POSTGRES_PASSWORD"]
    assert "ports" not in services["postgres"]
    assert all(stage(services[name]["build"]["target"]) for name in ("server", "tuner"))
    print("ok: docker-compose.yml is valid, and is refused without a password")


def stage(name):
    """The instructions of one stage of the Dockerfile, as (keyword, argument)."""
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", " ")
    body = re.search(rf"^FROM \S+ AS {name}\n(.*?)(?=^FROM |\Z)", text, re.DOTALL | re.MULTILINE)[1]
    return [tuple(line.split(None, 1)) for line in body.splitlines() if line.strip() and not line.startswith("#")]


def copy(source, target):
    """COPY, from the context that .dockerignore leaves."""
    allowed = [line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")]
    assert source == "." or Path(source).parts[0] in allowed, f".dockerignore leaves out {source}"
    for path, to in [(name, target / name) for name in allowed] if source == "." else [(source, target)]:
        to.parent.mkdir(parents=True, exist_ok=True)
        if (ROOT / path).is_dir():
            shutil.copytree(ROOT / path, to, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)
        else:
            shutil.copy(ROOT / path, to)


def install(folder, environment):
    venv.create(folder / "venv", with_pip=True)
    for keyword, argument in stage("server"):
        if keyword == "COPY":
            source, target = argument.split()
            copy(source, folder / "src" / target)
        elif keyword == "RUN" and not argument.startswith("useradd "):
            assert argument.startswith("pip "), f"this check cannot run: {argument}"
            run(argument, shell=True, cwd=folder / "src", env=environment)
    shutil.rmtree(folder / "src")
    assert "No module named 'torch'" in run(["python", "-c", "import torch"], 1, cwd=folder, env=environment).stderr
    print("ok: the server installs, without torch")


def check_start(**options):
    last = dict(stage("server"))
    assert last["USER"] not in ("0", "root")
    tune, arguments = json.loads(last["ENTRYPOINT"]), json.loads(last["CMD"])
    assert "`fusetune token create" in run([*tune, *arguments], 2, **options).stderr
    token = run([*tune, "token", "create", "check", "--role", "publish"], **options).stdout.strip()
    on_loopback = [*tune, *arguments, "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(on_loopback, stdout=subprocess.PIPE, text=True, **options) as server:
        try:
            address = re.search(r"http://([\d.:]+)", server.stdout.readline())[1]
            health = json.loads(last["HEALTHCHECK"].partition("CMD")[2].replace("127.0.0.1:8000", address))
            run(health, **options)
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            opener.addheaders = [("Authorization", f"Bearer {token}")]
            for path in ("/", "/explore", "/releases", "/api/v1/table", "/api/v1/openapi.json", "/metrics"):
                page = opener.open(f"http://{address}{path}", timeout=60).read().decode()
                for asset in re.findall(r'(?:src|href)="(/static/[^"]+)"', page):
                    assert opener.open(f"http://{address}{asset}", timeout=60).read()
        finally:
            server.terminate()
    assert server.returncode == 0
    print("ok: the server refuses to start without a token, then starts, is healthy, serves its pages and stops")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    found = shutil.which("docker-compose") or "docker compose"
    parser.add_argument("--compose", default=found, help="the Compose program (default: %(default)s)")
    check_compose(shlex.split(parser.parse_args().compose))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        environment = {key: value for key, value in os.environ.items() if not key.startswith(("FUSETUNE_", "PYTHON"))}
        environment["PATH"] = f"{folder / 'venv' / 'bin'}{os.pathsep}{environment['PATH']}"
        install(folder, environment)
        check_start(cwd=folder, env=environment)


if __name__ == "__main__":
    main()
