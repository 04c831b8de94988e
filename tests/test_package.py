import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import PIL.Image
import pytest

from tests.loading import waves

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_import_is_light():
    code = """if True:
        import sys, torch
        before = set(sys.modules)
        import gpuaug
        print(torch.cuda.is_initialized(), *set(sys.modules) - before)
    """
    cuda_is_up, *modules = run(sys.executable, "-c", code).split()
    heavy = {"nvidia", "kornia", "numba", "triton", "torchvision", "matplotlib", "imagecodecs"}
    heavy |= {"albumentations", "cv2", "skimage", "timm", "transformers"}
    assert cuda_is_up == "False"
    assert {module.partition(".")[0] for module in modules} & heavy == set()


@pytest.fixture
def source(tmp_path):
    """A copy of what a release holds."""
    copy = tmp_path / "source"
    shutil.copytree(ROOT / "gpuaug", copy / "gpuaug", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    return copy


def test_a_wheel_and_a_git_url_install_the_same_working_package(source, tmp_path):
    pip = (
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
    )
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, source)
    run(*pip, "--no-compile", "--target", tmp_path / "wheel", *tmp_path.glob("*.whl"))
    git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com")
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Release"]):
        run(*git, *arguments)
    run(*pip, "--no-compile", "--target", tmp_path / "git", f"git+{source.as_uri()}")

    def files(root):
        paths = (path for path in (root / "gpuaug").rglob("*") if path.is_file())
        return {path.relative_to(root): path.read_bytes() for path in paths}

    assert files(tmp_path / "wheel") == files(tmp_path / "git") == files(source)
    assert Path("gpuaug/py.typed") in files(source)

    (photos := tmp_path / "photos").mkdir()
    for number in range(4):
        PIL.Image.fromarray(waves(240, 320)).save(photos / f"{number}.jpg")
    outside = {"cwd": photos, "env": {**os.environ, "PYTHONPATH": str(tmp_path / "wheel")}}
    where = run(sys.executable, "-c", "import gpuaug; print(gpuaug.__file__)", **outside)
    assert Path(where.strip()).is_relative_to(tmp_path / "wheel")
    report = run(
        tmp_path / "wheel/bin/gpuaug",
        "bench",
        photos,
        "--json",
        "--rounds=1",
        "--seconds=0.01",
        **outside,
    )
    results = json.loads(report)["results"]
    assert any(row["name"].startswith("gpuaug") and row["images_per_second"] for row in results)
