"""Whether a target's runtime is in onnxfix's own Python. Every repair asks, so no runtime is imported to find out."""

from __future__ import annotations

import importlib.util
import re
from dataclasses import dataclass
from pathlib import Path

from onnxfix._targets.target import Target


@dataclass(frozen=True)
class _Package:
    module: str
    # How the names of the distributions that hold it begin.
    distribution: str
    # The release that a target means if it names none.
    release: str


# The runtimes that are asked by default: those whose adapter has really run models.
PACKAGES = {
    "onnxruntime": _Package("onnxruntime", "onnxruntime", "1.32"),
    "opencv": _Package("cv2", "opencv", "5.1"),
    "openvino": _Package("openvino", "openvino", "2026.5"),
    "qnn": _Package("onnxruntime_qnn", "onnxruntime_qnn", "2.7"),
    "rknn": _Package("rknn", "rknn_toolkit2", "2.5"),
    "tvm": _Package("tvm", "apache_tvm", "0.27"),
    "webgpu": _Package("onnxruntime_ep_webgpu", "onnxruntime_ep_webgpu", "0.5"),
}


def has_own_runtime(target: Target) -> bool:
    """False for generic, for which onnxruntime only stands in."""
    return bool(target.runtime) and not target.is_specification


def is_at_hand(target: Target) -> bool:
    """A package that was not installed by pip states no release, and counts until it has been started."""
    package = PACKAGES.get(target.runtime)
    spec = importlib.util.find_spec(package.module) if package and has_own_runtime(target) else None
    if package is None or spec is None or spec.origin is None:
        return False
    folder = Path(spec.origin).parents[1 if spec.submodule_search_locations else 0]
    names = [path.stem.partition("-") for path in folder.glob(f"{package.distribution}*.dist-info")]
    return not names or any(is_targets_release(target, release) for _, _, release in names)


def is_targets_release(target: Target, release: str) -> bool:
    return is_among(release, target.runtime_releases or PACKAGES[target.runtime].release)


def is_among(release: str, releases: str) -> bool:
    """`releases` is "8.2", "8.6-11.5" or "8.6-". Each end stands for all releases that begin with it."""
    oldest, dash, newest = releases.partition("-")
    low = _numbers(oldest)
    high = _numbers(newest) if dash else low
    found = _numbers(release)
    return low <= found[: len(low)] and found[: len(high)] <= high


def _numbers(release: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", release)))
