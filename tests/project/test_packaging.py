import os
import re
import shutil
import subprocess
import sys
import zipfile

from helpers import EXPORTS, ROOT


def test_a_wheel_runs_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    for folder in ("onnxfix", "passes"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    build = "import sys, setuptools.build_meta as backend; backend.build_wheel(sys.argv[1])"
    subprocess.run([sys.executable, "-c", build, tmp_path], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        packed = {name.replace("onnxfix/passes/", "passes/") for name in wheel.namelist()}
    written = {str(p.relative_to(source)) for top in ("onnxfix", "passes") for p in (source / top).rglob("*.*")}
    assert {name for name in written if "__pycache__" not in name} <= packed
    script = "import sys, onnxfix; onnxfix.apply_passes(sys.argv[1], 'tensorrt'); print(sys.modules['onnxfix.passes'].__file__)"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    used = subprocess.check_output(
        [sys.executable, "-c", script, EXPORTS / "unit_opset9.onnx"], cwd=tmp_path, env=environment, text=True
    )
    assert used.startswith(str(tmp_path / "site"))


def test_no_message_names_a_package_that_is_not_on_pypi():
    sources = (path for top in ("onnxfix", "passes") for path in (ROOT / top).rglob("*.py"))
    assert [path.name for path in sources if "onnxfix[" in path.read_text()] == []


def test_the_floors_that_are_tested_are_the_ones_required():
    declared = (ROOT / "setup.cfg").read_text().partition("[options.package_data]")[0]
    tested = re.findall(r"(?m)^([\w-]+)==(\S+)", (ROOT / "tools" / "floors.txt").read_text())
    assert sorted(tested) == sorted(re.findall(r"([a-z][\w-]+)>=([\d.]+)", declared))
