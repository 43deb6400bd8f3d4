"""Headless Chromium, driven by its DevTools protocol over a pair of pipes."""

import fcntl
import itertools
import json
import os
import signal
import subprocess
import tempfile

# Its sandbox does not start as root. No host name resolves, so it reaches nothing but files.
FLAGS = ["--no-sandbox", "--disable-gpu", "--remote-debugging-pipe", "--hide-scrollbars"]
OFFLINE = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]


class Browser:
    """One page. `events` has all that it has reported, such as errors and requests."""

    def __init__(self, width=1280, height=900):
        self._profile = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        (its_input, commands), (answers, its_output) = os.pipe(), os.pipe()
        # Chromium reads descriptor 3 and writes 4, which must not be the ones passed.
        ends = [fcntl.fcntl(end, fcntl.F_DUPFD, 10) for end in (its_input, its_output)]
        start = f'exec chromium-headless-shell "$@" 3<&{ends[0]} 4>&{ends[1]}'
        self._process = subprocess.Popen(
            ["bash", "-c", start, "-", *FLAGS, *OFFLINE, f"--user-data-dir={self._profile.name}"],
            pass_fds=ends,
            start_new_session=True,
        )
        for end in (its_input, its_output, *ends):
            os.close(end)
        self._commands, self._answers, self._unread = commands, answers, b""
        self._ids, self._session, self.events = itertools.count(1), {}, []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Runtime", "Network"):
            self.call(f"{domain}.enable")
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        os.close(self._commands)
        os.close(self._answers)
        self._profile.cleanup()

    def _next_message(self):
        while b"\0" not in self._unread:
            more = os.read(self._answers, 1 << 20)
            assert more, "Chromium has ended; `make test` installs it"
            self._unread += more
        text, self._unread = self._unread.split(b"\0", 1)
        message = json.loads(text)
        if "method" in message:
            self.events.append(message)
            assert message["method"] != "Page.javascriptDialogOpening", message
        return message

    def call(self, method, **params):
        command = {"id": next(self._ids), "method": method, "params": params, **self._session}
        os.write(self._commands, json.dumps(command).encode() + b"\0")
        while (answer := self._next_message()).get("id") != command["id"]:
            pass
        assert "error" not in answer, answer
        return answer["result"]

    def open(self, path):
        self.call("Page.navigate", url=path.as_uri())
        while self.evaluate("location.protocol + document.readyState") != "file:complete":
            pass

    def evaluate(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def mouse(self, kind, x, y, **details):
        self.call("Input.dispatchMouseEvent", type=f"mouse{kind}", x=x, y=y, **details)
