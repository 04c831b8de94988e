import itertools
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

from gpuaug import GpuaugWarning
from gpuaug.backends.kornia import KorniaBackend, fused
from gpuaug.loader.threads import is_compiling
from tests.backends.kornia.triton_cases import compare_with_cpu
from tests.backends.programs import image_job, rendered

triton = pytest.importorskip("triton", minversion="3.6")

NAMES = {
    torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16",
    torch.uint8: "u8", torch.int16: "i16", torch.int32: "i32", torch.int64: "i64",
}  # fmt: skip


@triton.jit
def _breaks_only_when_compiled(table, like):
    total, k = 0, 0
    while k < 2:
        total, k = total + triton.language.load(table), k + 1  # The loop changes its type.


def compile_for(capability, kernel, dtype, **constants):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    signature = {"table": "*fp64", "like": f"*{NAMES[dtype]}"} | dict.fromkeys(
        constants, "constexpr"
    )
    source = ASTSource(kernel, signature, constants)
    return triton.compile(source, target=GPUTarget("cuda", capability, 32)).asm["cubin"]


def test_interpreted_kernels_match_the_cpu_backend():
    # Triton chooses its interpreter when a kernel is defined, so it takes a process of its own.
    ended = subprocess.run(
        [sys.executable, "-m", "tests.backends.kornia.triton_cases"],
        cwd=Path(__file__).parents[3],
        env={**os.environ, "TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, ended.stderr


@pytest.mark.gpu
def test_compiled_kernels_match_the_cpu_backend():
    compare_with_cpu(torch.device("cuda", 0))


@pytest.mark.parametrize("turn", range(4), ids=["sm_75", "sm_80", "sm_89", "sm_90"])
def test_kernels_compile(turn):
    """Each card gets every image dtype, and every value of each option, in its own pairings."""
    from gpuaug.backends.kornia import kernels

    capability = (75, 80, 89, 90)[turn]
    options = [(3, 3, False, False), (3, 1, True, False), (1, 3, False, True), (3, 3, True, True)]
    names = "INPUTS", "OUTPUTS", "BICUBIC", "CHANNELS_LAST"
    rotated = itertools.islice(itertools.cycle(options), turn, None)
    for dtype, values in zip(fused.IMAGE_TYPES, rotated, strict=False):
        constants = dict(zip(names, values, strict=True))
        assert compile_for(capability, kernels.images, dtype, **constants, TILE=fused.TILE)
    for dtype in (torch.int64, fused.LABEL_TYPES[1 + turn]):
        assert compile_for(capability, kernels.labels, dtype, TILE=fused.TILE)


def test_compiling_catches_a_planted_mistake():
    with pytest.raises(triton.CompilationError, match="total"):
        compile_for(75, _breaks_only_when_compiled, torch.float32)


def build_a_kernel():
    from gpuaug.backends.kornia import kernels

    compile_for(75, kernels.labels, torch.int64, TILE=fused.TILE)


def build_a_c_helper():
    """As Triton does before its first launch. It fails, but only after calling the compiler."""
    from triton.runtime.build import compile_module_from_src

    with pytest.raises(subprocess.CalledProcessError):
        compile_module_from_src("", "helper")


@pytest.mark.parametrize("build", [build_a_kernel, build_a_c_helper])
def test_the_loaders_timeout_sees_triton_compile(build, monkeypatch, tmp_path):
    seen, start = [], subprocess.Popen.__init__

    def watched(*arguments, **options):
        seen.append(is_compiling(threading.get_ident()))
        start(*arguments, **options)

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CC", "false")
    monkeypatch.setattr(subprocess.Popen, "__init__", watched)
    build()
    assert seen[-1]
    assert not is_compiling(threading.get_ident())


def test_torch_takes_over_where_a_kernel_cannot_launch(monkeypatch):
    def no_compiler(*_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(fused, "_launch", no_compiler)
    backend = KorniaBackend(torch.device("cpu"), torch.contiguous_format, use_triton=True)
    pixels = np.full((4, 4, 3), 9, np.uint8)
    with pytest.warns(GpuaugWarning, match="C compiler"):
        first = rendered(backend, [image_job(pixels)])
    assert (torch.stack(first + rendered(backend, [image_job(pixels)])) == 9).all()
    assert len(backend.notes) == 1
    assert backend.route(image_job(pixels))[1] == ("resample", "torch on cpu")
