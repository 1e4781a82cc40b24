"""Compiling the C kernels, running them on other instruction sets, and replaying their calls."""

import functools
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from paths import SUPPORT, TESTS

from drafthead.kernels import backends
from drafthead.kernels.cpu import build, replay

PRINT_A_MATMUL_SUM = (
    "import torch; from drafthead.kernels.backends import kernels_for as f; k = f(torch.device('cpu'), torch.float32)"
)
PRINT_A_MATMUL_SUM += "; print(k.name, int(k.pack_linear(torch.ones(3, 5))(torch.ones(2, 5)).sum()))"


@pytest.mark.parametrize("missing", ["compiler", "Python.h"])
def test_the_reference_kernels_run_if_triton_lacks_its_toolchain(monkeypatch, tmp_path, caplog, missing):
    pytest.importorskip("triton")
    monkeypatch.delenv("CC", raising=False)
    if missing == "compiler":
        monkeypatch.setenv("PATH", str(tmp_path))
    else:
        monkeypatch.setattr("sysconfig.get_path", lambda name: str(tmp_path))
    assert backends._compiled_or_reference.__wrapped__("cuda").name == "reference"
    assert missing in caplog.text


@pytest.mark.parametrize(
    ("capability", "hip", "name"), [((7, 5), None, "reference"), ((8, 0), None, "Triton"), ((7, 0), "6.4", "Triton")]
)
def test_a_gpu_below_sm_80_runs_pytorchs_kernels_and_says_so_once(monkeypatch, caplog, capability, hip, name):
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(backends, "_predates_triton", functools.cache(backends._predates_triton.__wrapped__))
    monkeypatch.setattr(backends, "_compiled_or_reference", lambda _: backends.triton_kernels())
    for _ in range(2):
        kernels = backends.kernels_for(torch.device("cuda", 0), torch.float16)
    assert (kernels.name, kernels.exact) == (name, name == "Triton")
    assert caplog.text.count("Tesla T4 has compute capability 7.5") == (name == "reference")


def python(code, **environment):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", code], env=os.environ | environment, **pipes)


@pytest.mark.slow
def test_processes_may_compile_at_once(tmp_path):
    racing = [python(PRINT_A_MATMUL_SUM, XDG_CACHE_HOME=str(tmp_path), DRAFTHEAD_CFLAGS="-O0") for _ in range(3)]
    assert [process.communicate() for process in racing] == [("C 30\n", "")] * 3
    assert [path.suffix for path in (tmp_path / "drafthead").iterdir()] == [".so"]


@pytest.fixture
def small_library(tmp_path, monkeypatch):
    """Replace the kernels with one function, and return the path at which they are cached."""
    (tmp_path / "kernels.c").write_text("int answer(void) { return 42; }")
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    monkeypatch.setattr(build, "_fingerprint", lambda command: "0")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "drafthead/kernels-0.so"


def test_the_cached_kernels_may_be_cut_short_at_any_time(small_library, monkeypatch):
    built = build.library.__wrapped__()
    with monkeypatch.context() as patch:
        patch.delattr(build, "_compile")
        cached = build.library.__wrapped__()
    whole = small_library.read_bytes()
    small_library.write_bytes(whole[:1000])
    assert (built.answer(), cached.answer(), build.library.__wrapped__().answer()) == (42, 42, 42)
    assert small_library.stat().st_size == len(whole)


@pytest.mark.parametrize("obstacle", ["unwritable cache", "no home", "no memfd"])
def test_the_kernels_build_in_a_bare_container(small_library, monkeypatch, tmp_path, obstacle):
    monkeypatch.chdir(tmp_path)
    if obstacle == "unwritable cache":
        small_library.parent.write_text("not a folder")
    elif obstacle == "no home":
        monkeypatch.delenv("XDG_CACHE_HOME")
        monkeypatch.setattr(os.path, "expanduser", lambda path: path)  # which it does if it finds no home
    else:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    assert (build.library.__wrapped__().answer(), Path("~").exists()) == (42, False)


def test_triton_gets_a_cache_that_it_can_write_to(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    for folder, is_kept in ((tmp_path / "cache", True), (tmp_path / "file/cache", False)):
        monkeypatch.setenv("TRITON_CACHE_DIR", str(folder))
        backends._ensure_triton_cache()
        chosen = Path(os.environ["TRITON_CACHE_DIR"])
        assert (chosen == folder, chosen.is_dir()) == (is_kept, True)


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_a_missing_compiler_gives_one_warning(compiler):
    printed, logged = python(PRINT_A_MATMUL_SUM, CC=compiler).communicate()
    assert printed == "reference 30\n"
    assert (logged.count("\n"), "install gcc" in logged) == (1, True)


WITHOUT_AMX = "-march=native -mno-amx-tile -mno-amx-int8 -mno-amx-bf16"
# Each entry has the compiler's flags, the CPU feature without which they would test nothing new, and the test files to
# run. The pattern of files must never match this one.
INSTRUCTION_SETS = {
    "avx2": ("-march=native -mno-avx512f -mno-avxvnni", "avx512bw", "test_*kernels.py"),
    "portable": ("-march=x86-64", "sse2", "test_*kernels.py"),
    "avx2-vnni": ("-march=native -mno-avx512f", "avx_vnni", "test_quantized_kernels.py"),
    "avx512": (f"{WITHOUT_AMX} -mno-avx512vnni -mno-avx512bf16", "avx512bw", "test_quantized_kernels.py"),
    "vnni-without-bf16": (f"{WITHOUT_AMX} -mno-avx512bf16", "avx512_bf16", "test_quantized_kernels.py"),
    "vnni-without-amx": (WITHOUT_AMX, "amx_tile", "test_quantized_kernels.py"),
    "emulated-amx": (
        f"{WITHOUT_AMX} -include {SUPPORT / 'amx_emulation.h'}",
        "avx512_vnni",
        "test_quantized_kernels.py",
    ),
}


on_x86 = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="these instruction sets are x86's"
)


@pytest.mark.slow
@on_x86
@pytest.mark.parametrize("cpu", ["x86-64", "haswell", "alderlake", "skylake-avx512", "cascadelake", "sapphirerapids"])
def test_the_kernels_are_valid_c_for_other_cpus(cpu):
    build._run(["gcc", "-fsyntax-only", *build.FLAGS, f"-march={cpu}", str(build.SOURCES / "kernels.c")])


@pytest.mark.slow
@on_x86
@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_other_instruction_sets(name):
    flags, feature, files = INSTRUCTION_SETS[name]
    if feature not in Path("/proc/cpuinfo").read_text().split():
        pytest.skip(f"this CPU has no {feature}")
    command = [sys.executable, "-m", "pytest", "-q", *(TESTS / "kernels").glob(files), "-k", "not triton"]
    result = subprocess.run(command, env=os.environ | {"DRAFTHEAD_CFLAGS": flags}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:]


def test_a_replay_follows_its_inputs():
    """This covers every operation that the recording translates to C, and two that it leaves to PyTorch."""
    table, index, written = torch.zeros(5, 4), torch.zeros(3, dtype=torch.long), torch.zeros(9, 4)

    def work():
        rows = torch.cat((table.index_select(0, index), table.T.contiguous()[:3, :4]), 1)
        picks = torch.where(index < 2, index * 2 + 1, (index - 1).clamp(2, 3)).minimum(torch.arange(3) + 5)
        written.index_copy_(0, picks.clamp(min=0) + torch.arange(3) * 2, rows[:, 2:6])
        total = torch.zeros(3, 1).add_(rows.gather(1, picks[:, None]))
        return [rows, picks, total.sin(), table.index_select(1, picks), written.clone()]

    again = replay.capture(work)
    for picked in ([4, 0, 2], [0, 1, 3]):
        table.normal_(), index.copy_(torch.tensor(picked)), written.zero_()
        found = [tensor.clone() for tensor in again()]
        written.zero_()
        torch.testing.assert_close(found, work(), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="on the host"):
        replay.capture(lambda: int(index[0]))
