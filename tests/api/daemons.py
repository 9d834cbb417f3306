"""Real daemons for tests, each in a home of its own."""

import json
import os
import ssl
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

COMMAND = (sys.executable, "-m", "edgeserve")
PATIENCE_SECONDS = 120
# Else each client reads all the system's authorities.
_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def eventually(condition):
    start = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - start
        assert waited < PATIENCE_SECONDS, "the condition never held"
        # Each look takes a core from what is waited for.
        time.sleep(min(0.05 + waited / 10, 0.3))
    return result


def user(text):
    return [{"role": "user", "content": text}]


class Home:
    """Runs commands as a user does, and knows every process that they left running."""

    def __init__(self, path):
        self.path, self.command = path, COMMAND
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("EDGESERVE_")}
        inherited["EDGESERVE_KERNEL_CACHE"] = os.environ["EDGESERVE_KERNEL_CACHE"]
        inherited["EDGESERVE_PROGRESS"] = "off"
        # The pool would announce itself on the real network.
        inherited["EDGESERVE_INTERFACES"] = inherited["EDGESERVE_GPUS"] = "none"
        # Other programs' models are served too, so the developer's own must be out of sight.
        inherited |= {"HOME": str(path / "user"), "HF_HUB_CACHE": str(path / "hub")}
        self.env = inherited | {"EDGESERVE_HOME": str(path), "EDGESERVE_PORT": "0", "EDGESERVE_THREADS": "1"}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def start(self, *arguments, **options):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [*self.command, *map(str, arguments)]
        return subprocess.Popen(command, env=self.env, encoding="utf-8", start_new_session=True, **streams | options)

    def run(self, *arguments, piped=""):
        process = self.start(*arguments, stdin=subprocess.PIPE)
        output = process.communicate(piped, timeout=PATIENCE_SECONDS)
        return subprocess.CompletedProcess(arguments, process.returncode, *output)

    def up(self, *arguments, **options):
        process = self.start("up", *arguments, **options)
        # It says all that it has to say in one write.
        said = process.stdout.buffer.read1().decode()
        assert said, process.communicate()[1]
        return Daemon(self, process, said.splitlines()[0].split()[-1].removesuffix("/v1"), said)

    def url(self):
        with suppress(OSError, ValueError):
            return json.loads((self.path / "daemon.json").read_text())["url"]

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.pid != os.getpid() and process.environ().get("EDGESERVE_HOME") == str(self.path):
                    found.append(process)
        return found

    def engines(self):
        pids = set()
        for process in self.processes():
            with suppress(psutil.Error):
                if "edgeserve.engine.main" in process.cmdline():
                    pids.add(process.pid)
        return pids


class Daemon:
    def __init__(self, home, process, url, said=""):
        self.home, self.process, self.said, self.url = home, process, said, url
        self.http = httpx.Client(base_url=url, trust_env=False, timeout=PATIENCE_SECONDS, verify=_TLS)
        self.sdk = openai.OpenAI(
            base_url=f"{url}/v1",
            api_key="unused",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False, verify=_TLS),
            _strict_response_validation=True,
        )

    def post(self, **fields):
        return self.http.post("/v1/chat/completions", json={"messages": user("Hi"), "max_tokens": 1} | fields)

    def endless_stream(self):
        """A stream that has begun to give text."""
        stream = self.sdk.chat.completions.create(
            model="", messages=user("Hi"), stream=True, extra_body={"ignore_eos": True}
        )
        next(chunk for chunk in stream if chunk.choices[0].delta.content)
        return stream

    def status(self):
        return self.http.get("/edgeserve/status").json()

    def metrics(self):
        """By name and sorted labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        found = {(s.name.removeprefix("edgeserve_"), *sorted(s.labels.values())): s.value for s in samples}
        assert len(found) == len(samples)
        return found

    def stop_quietly(self):
        self.process.terminate()
        # Whatever the tests sent, it logged nothing: no traceback, and no prompt.
        assert self.process.communicate(timeout=PATIENCE_SECONDS) == ("", "")
        assert not self.home.processes()


@contextmanager
def serving(path, *arguments):
    with Home(path) as home:
        daemon = home.up(*arguments)
        yield daemon
        daemon.stop_quietly()
