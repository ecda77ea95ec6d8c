"""A program that was written against the release keeps working."""

import json

from tests.support import surface
from tests.support.engines import Scripted
from tests.support.programs import ROOT, program, run
from tests.support.release import FIXTURES

WIDER_NARGS = {None: ("?", "+", "*"), "?": ("*",), "+": ("*",), 0: ("?",)}
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")
ROUTES = [
    *("POST /v1/chat/completions", "POST /v1/completions", "POST /tokenize", "POST /detokenize"),
    *("GET /v1/models", "GET /v1/models/tiny", "GET /health", "GET /ready", "GET /metrics"),
]


def pinned(name):
    return json.loads((FIXTURES / name).read_text())


def test_every_flag_remains_and_takes_what_it_took():
    before = pinned("commands.json")
    now = surface.describe_commands()
    assert not before.keys() - now.keys()
    for name, old in before.items():
        new = now[name]
        assert new["nargs"] in (old["nargs"], *WIDER_NARGS.get(old["nargs"], ())), name
        assert old["required"] or not new["required"], name
        if new["choices"]:
            assert old["choices"], name
            assert set(old["choices"]) <= set(new["choices"]), name


def test_no_released_command_has_a_new_required_argument():
    before = pinned("commands.json")
    commands = {name.rpartition(" ")[0] for name in before}
    for name, argument in surface.describe_commands().items():
        if name not in before and name.rpartition(" ")[0] in commands:
            assert not argument["required"], name


def test_every_python_name_remains():
    assert not pinned("python.json").keys() - surface.describe_python().keys()


def test_every_released_call_still_binds_and_has_the_same_defaults():
    now = surface.describe_python()
    for name, old in pinned("python.json").items():
        if old is None:
            continue
        new = now[name]
        positional = [parameter for parameter in old if "POSITIONAL" in parameter["kind"]]
        assert new[: len(positional)] == positional, name
        assert [parameter for parameter in old if parameter not in new] == [], name
        for added in (parameter for parameter in new if parameter not in old):
            assert added["default"] or added["kind"] in VARIADIC, name


def test_the_protocols_have_no_breaking_change():
    done = run(program("buf"), "breaking", "--against", FIXTURES / "protos.binpb", cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr


async def test_every_route_remains(fleet):
    client = await fleet.serving(Scripted())
    session = await fleet.http(client.server)
    for route in ROUTES:
        method, path = route.split()
        async with session.request(method, path) as response:
            assert response.status == (200 if method == "GET" else 400), route
