#!/usr/bin/env bash
# An environment for each runtime that cannot share onnxfix's own: make_environments.sh FOLDER NAME...
# The interpreters come from conda-forge, through micromamba, and the runtimes from their makers' packages on PyPI.
set -euo pipefail
folder=$1
shift

interpreter() { micromamba create -qy -p "$folder/$name" -c conda-forge pip "$@"; }
add() { "$folder/$name/bin/python" -m pip install -q --only-binary :all: "$@"; }

for name in "$@"; do
  [ ! -f "$folder/$name/ready" ] || continue
  case $name in
    onnxruntime-1.1) interpreter python=3.7; add onnxruntime==1.1.2 'numpy<1.20' 'protobuf<3.21' ;;
    onnxruntime-1.10) interpreter python=3.6; add onnxruntime==1.10.0 ;;
    opencv-4.6) interpreter python=3.8; add opencv-python-headless==4.6.0.66 ;;
    opencv-4.8) interpreter python=3.8; add opencv-python-headless==4.8.0.76 ;;
    opencv-4.14) interpreter python=3.11; add 'opencv-python-headless==4.14.*' ;;
    opencv-5.1) interpreter python=3.11; add 'opencv-python-headless==5.1.*' ;;
    # Without its telemetry package.
    openvino) interpreter python=3.11; add --no-deps 'openvino==2026.5.*' numpy packaging ;;
    # It imports only beside PyTorch 2.4 or older. conda-forge's CPU build saves 3 GB of CUDA wheels.
    rknn)
      interpreter python=3.11 'pytorch=2.4.0=cpu_generic*' numpy=1.26.4
      add --no-deps rknn-toolkit2==2.5.0
      add protobuf==4.25.4 psutil ruamel.yaml scipy tqdm 'opencv-python-headless<4.12' fast-histogram numpy==1.26.4 \
        onnx==1.18.0 onnxruntime 'setuptools<81'
      ;;
    qnn) interpreter python=3.11; add onnx 'onnxruntime==1.32.*' 'onnxruntime-qnn==2.7.*' ;;
    # It also needs the Vulkan loader, Debian's libvulkan1. Debian 12's own lavapipe is too old for it.
    webgpu)
      interpreter python=3.11
      add onnx 'onnxruntime==1.32.*' onnxruntime-ep-webgpu
      micromamba create -qy -p "$folder/$name/vulkan" -c conda-forge mesa-lavapipe
      ;;
    # onnxruntime-web, for a Chromium on PATH.
    browser) npm install --silent --ignore-scripts --prefix "$folder/$name" onnxruntime-web@1.31.1 ;;
    *) echo "unknown runtime: $name" >&2; exit 2 ;;
  esac
  touch "$folder/$name/ready"
done
