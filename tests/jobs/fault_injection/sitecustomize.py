"""An audit hook for the processes under test: it logs reads and writes, and injects a fault."""

import fcntl
import json
import os
import re
import signal
import sys
import time
from pathlib import Path

EVENT_DIRECTORY = Path(os.environ["TEST_EVENT_DIRECTORY"])


def handle_audit_event(event, arguments):
    if event == "open" and "/in/" in str(arguments[0]):
        is_hashed = sys._getframe(2).f_globals["__name__"].endswith("inputs.content")
        record_event(f"{'hashed' if is_hashed else 'read'} {arguments[0]}")
    elif event == "os.rename" and ".kmeans-dask" not in str(arguments[1]):
        record_event(f"wrote {arguments[1]}")


def record_event(event):
    """Append `event` to the log, and then pause, block or kill this process if the fault says."""
    with open(EVENT_DIRECTORY / "log", "a+", errors="surrogateescape") as log:
        fcntl.flock(log, fcntl.LOCK_EX)
        print(event, file=log)
        log.seek(0)
        events = log.readlines()
    try:
        fault = json.loads((EVENT_DIRECTORY / "fault").read_text())
    except FileNotFoundError:
        return
    if not re.search(fault["pattern"], event):
        return
    match_count = sum(bool(re.search(fault["pattern"], line)) for line in events)
    if match_count == fault["pause_at"]:
        time.sleep(1.2)
    if match_count > fault["after"]:
        if fault["kill_process"]:
            os.kill(os.getpid(), signal.SIGKILL)
        (EVENT_DIRECTORY / f"blocked-{os.getpid()}").touch()
        while (EVENT_DIRECTORY / "fault").exists():
            time.sleep(0.02)


sys.addaudithook(handle_audit_event)
