"""What the kernels compile to, for cards that are not here.

OLDEST_TRITON names a folder with the oldest Triton that the package allows:
pip install --no-deps --target FOLDER triton==3.6.0
"""

import json
import os
import sys

import pytest

from tests.support.programs import ROOT, run

pytestmark = pytest.mark.slow

SHARED_KIB = {80: 163, 89: 99, 90: 227, 100: 227}
WIDE_INSTRUCTION = {80: "mma.sync", 89: "mma.sync", 90: "wgmma.mma_async", 100: "tcgen05.mma"}
MULTIPLYING = {"_product_kernel", "_expert_product_kernel", "_walk_kernel", "_split_kernel"}


def compile_kernels(*arguments, **env):
    command = (sys.executable, "-m", "tests.support.compile_kernels", *arguments)
    done = run(*command, env={"TRITON_INTERPRET": "0", **env}, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    *logged, report = done.stdout.splitlines()
    return json.loads(report), "".join(logged)


@pytest.mark.parametrize("capability", SHARED_KIB)
@pytest.mark.parametrize("version", ["installed", "oldest"])
def test_every_form_compiles_to_tensor_core_instructions_and_spills_nothing(version, capability):
    env = {}
    if version == "oldest":
        env["PYTHONPATH"] = os.environ.get("OLDEST_TRITON") or pytest.skip(
            "OLDEST_TRITON is not set"
        )
    report, _ = compile_kernels(capability, **env)
    if version == "oldest":
        assert report["triton"].startswith("3.6.")
    compiled = report["compiled"]
    assert {each["kernel"] for each in compiled} == set(report["defined"])
    for each in compiled:
        assert each["stack_bytes"] == 0, each
        assert each["shared_bytes"] <= 1024 * SHARED_KIB[capability], each
        assert each["scratch_bytes"] == 0, each  # It would need an allocator, inside a graph too.
        assert each["waits_first"] == (capability >= 90), each
        assert each["tma"] == ("tma=True" in each["form"].get("TILE", "")), each
        if each["kernel"] in MULTIPLYING and each["part"] != "float32":
            assert each["loads_ahead"], each
            expected = WIDE_INSTRUCTION[capability] if each["left_rows"] >= 64 else "mma.sync"
            assert each["tensor_cores"] == [expected], each
    assert any(each["tma"] for each in compiled) == (capability >= 90)


def test_kernels_compile_whatever_is_wrong_with_tritons_cache(tmp_path):
    def logged_with(cache):
        report, logged = compile_kernels(80, "rows", TRITON_CACHE_DIR=str(cache))
        assert len(report["compiled"]) == 3
        return logged

    cache = tmp_path / "cache"
    assert logged_with(cache) == ""
    for path in cache.rglob("*_kernel.json"):
        if not path.name.startswith("__grp__"):  # Triton itself survives damage to those.
            path.write_text('{"cut sho')
    assert "cache is unusable" in logged_with(cache)
    (tmp_path / "file").touch()
    assert "cache is unusable" in logged_with(tmp_path / "file" / "cache")
