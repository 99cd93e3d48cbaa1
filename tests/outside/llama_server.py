"""A real llama.cpp server on loopback, with a model of 135M parameters."""

import os
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.hubs import free_port

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CONTEXT_TOKENS = 4096
HERE = Path(__file__).parent
CACHE = HERE.parent.parent / ".cache" / "llama"
START_TIMEOUT_S = 120


def installed_server():
    program = CACHE / "server" / "bin" / "llama-server"
    if not program.exists():
        create = ["micromamba", "create", "-y", "-q", "-p", CACHE / "server", "-c", "conda-forge"]
        subprocess.run([*create, "llama.cpp=*=cpu*"], check=True)
    return program


def converted_model(model=MODEL, converter="llama_convert.py", name="model.gguf"):
    weights = CACHE / name
    if not weights.exists():
        uv, tools = [sys.executable, "-m", "uv"], CACHE / "convert"
        packages = ["gguf", "huggingface_hub", "ml_dtypes", "safetensors"]
        subprocess.run([*uv, "venv", "-q", "--allow-existing", tools], check=True)
        subprocess.run([*uv, "pip", "install", "-q", "-p", tools, *packages], check=True)
        python = tools / "bin" / "python"
        subprocess.run([python, HERE / converter, model, weights], check=True)
    return weights


def embedding_model():
    return converted_model(EMBEDDING_MODEL, "bert_convert.py", "minilm.gguf")


def llama_server(log):
    """Gives the URL under which both APIs are served."""
    template = ["--chat-template-file", HERE / "llama_chat.jinja"]
    sizes = ["--parallel", "1", "--ctx-size", str(CONTEXT_TOKENS)]
    return serving(log, "--model", converted_model(), *template, *sizes)


@contextmanager
def serving(log, *options):
    command = [installed_server(), *options, "--offline", "--no-ui"]
    port = free_port()
    command += ["--host", "127.0.0.1", "--port", str(port), "--threads", "1"]
    with (
        log.open("wb") as out,
        subprocess.Popen(command, stdout=out, stderr=out, start_new_session=True) as process,
    ):
        try:
            _wait_until_loaded(process, f"http://127.0.0.1:{port}/health", log)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # a router has a child for each model


def _wait_until_loaded(process, url, log):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + START_TIMEOUT_S
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), direct.open(url, timeout=5):
            return
        time.sleep(0.2)
    raise RuntimeError(f"llama.cpp did not start:\n{log.read_text()[-2000:]}")
