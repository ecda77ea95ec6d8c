import subprocess
import sys

import psutil

WORKER = """
import subprocess
from tokenway_worker.engines.external.reaper import start_reaper

engine = subprocess.Popen(["sleep", "60"], start_new_session=True)
print(engine.pid, flush=True)
start_reaper().communicate()
engine.wait()
"""


def test_an_engines_processes_end_when_the_reapers_input_closes():
    done = subprocess.run([sys.executable, "-c", WORKER], capture_output=True, timeout=50)
    assert done.returncode == 0
    assert not psutil.pid_exists(int(done.stdout))
