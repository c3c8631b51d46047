import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDERS = ["app", "events", "models", "producers", "reports", "stream"]


def test_the_wheel_holds_every_source_file(tmp_path):
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    sources = [path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.py")]
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if name.endswith(".py")}
    assert packed == {f"nextcell/{source.removeprefix('app/')}" for source in sources}
