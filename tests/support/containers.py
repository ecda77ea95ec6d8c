"""Running a container's own command line as a local process, on loopback."""

import re
import sys

from benchmarks.processes import TOKENWAY, free_port


class LocalNetwork:
    """Gives each port that containers use a free one, and turns every host into 127.0.0.1."""

    def __init__(self):
        self.ports = {str(port): str(free_port()) for port in (50051, 50061, 8000, 9090)}

    def address(self, port):
        return f"127.0.0.1:{self.ports[str(port)]}"

    def command(self, words, mounts):
        program = {"tokenway": TOKENWAY, "python": [sys.executable]}[words[0]]
        local = []
        for word in words[1:]:
            word = re.sub(
                r"[\w.-]+:(?=5006?5?1$)", "127.0.0.1:", word.replace("0.0.0.0", "127.0.0.1")
            )
            word = re.sub(r"(?<=[:=])\d+$", lambda port: self.ports.get(port[0], port[0]), word)
            for inside, outside in mounts.items():
                word = word.replace(inside, str(outside))
            local.append(word)
        return [*program, *local]
