import importlib.util
import inspect
import os
import re
import runpy
import shlex
import shutil
import site
import subprocess
import sys
import types
import zipfile
from dataclasses import fields

import pytest
from helpers import EXPORTS, ROOT

import onnxfix
from onnxfix._cli.flags import FLAGS
from onnxfix._pipeline.options import Options
from onnxfix._support.installing import install_command


def test_every_flag_is_a_keyword():
    keywords = set(inspect.signature(onnxfix.apply_passes).parameters) - {"model"}
    assert {flag.key for flag in FLAGS} == keywords == {field.name for field in fields(Options)}


def test_a_wheel_runs_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    for folder in ("onnxfix", "passes"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("setup.cfg", "setup.py", "pyproject.toml", "README.md"):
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


@pytest.mark.parametrize(
    ("installed", "chosen", "added"),
    [
        ({}, "", ["onnxruntime>=", "ml_dtypes!=0.7.0"]),
        ({"onnxruntime-1.17.0": "onnxruntime", "ml_dtypes-0.7.0": "ml_dtypes"}, "", ["onnxruntime>="]),
        ({"onnxruntime_gpu-1.20.2": "onnxruntime", "numpy-1.26.4": "numpy"}, "", ["onnxruntime_gpu", "numpy<2", "ml_"]),
        ({"onnxruntime-1.32.0": "onnxruntime", "onnxruntime_qnn-1.0": "onnxruntime"}, "", ["onnxruntime_qnn", "ml_"]),
        ({"onnxruntime_extensions-0.1": "onnxruntime_extensions", "numpy-2.1": "numpy"}, "", ["onnxruntime>=", "ml_"]),
        ({"ml_dtypes-0.6.0": "ml_dtypes"}, "", ["onnxruntime>=", "ml_dtypes!=0.7.0"]),
        ({}, "onnxruntime-gpu", ["onnxruntime-gpu", "ml_"]),
    ],
)
def test_the_requirements_keep_what_is_installed(installed, chosen, added, tmp_path, monkeypatch):
    for distribution, package in installed.items():
        name, version = distribution.split("-")
        (folder := tmp_path / f"{distribution}.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        (folder / "RECORD").write_text(f"{package}/__init__.py,,\n")
    given = {}
    monkeypatch.setitem(sys.modules, "setuptools", types.SimpleNamespace(setup=given.update))
    monkeypatch.setattr(site, "getsitepackages", lambda: [str(tmp_path)])
    monkeypatch.setattr(site, "PREFIXES", [])
    monkeypatch.setenv("ONNXFIX_ONNXRUNTIME", chosen)
    runpy.run_path(str(ROOT / "setup.py"))
    required = given["install_requires"]
    assert all(map(str.startswith, required[-len(added) :], added))
    assert sum(each.startswith("onnxruntime") for each in required) == 1
    assert any(each.startswith("onnx>=") for each in required)


def test_an_install_command_fits_the_environment(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setattr(sys, "executable", "/my env/python")
    monkeypatch.setitem(sys.modules, "pip", None)
    assert shlex.split(install_command("a>=1")) == ["uv", "pip", "install", "--python", "/my env/python", "a>=1"]
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: object())
    assert shlex.split(install_command("a")) == ["/my env/python", "-m", "pip", "install", "a"]
    (tmp_path / "pipx_metadata.json").write_text("{}")
    assert shlex.split(install_command("a", "b")) == ["pipx", "inject", tmp_path.name, "a", "b"]


def test_no_message_names_a_package_that_is_not_on_pypi():
    sources = (path for top in ("onnxfix", "passes") for path in (ROOT / top).rglob("*.py"))
    assert [path.name for path in sources if "onnxfix[" in path.read_text()] == []


def test_the_floors_that_are_tested_are_the_ones_required():
    declared = (ROOT / "setup.cfg").read_text().partition("[options.package_data]")[0] + (ROOT / "setup.py").read_text()
    tested = re.findall(r"(?m)^([\w-]+)==(\S+)", (ROOT / "tools" / "floors.txt").read_text())
    assert sorted(tested) == sorted(re.findall(r"([a-z][\w-]+)>=([\d.]+)", declared))
