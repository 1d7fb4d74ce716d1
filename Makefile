PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
# An environment for each runtime that cannot share onnxfix's own.
RUNTIME_ENVS ?= $(abspath .cache/runtimes)
export RUNTIME_ENVS
export PATH := $(BIN):$(PATH)
export ORT_DISABLE_TELEMETRY ?= 1

.PHONY: demo test lint test-torch test-floors test-runtimes docs conformance corpus mutants advice examples
.PHONY: test-long test-browser runtime-coverage search-runs fuzz bench scaling zoo clean
.DELETE_ON_ERROR:

demo: $(VENV)/.base
	$(MAKE) --no-print-directory -C models -B generator.trt.onnx

# These have targets of their own.
APART := export $(addprefix real_runtimes/,test_other_environments.py test_qnn.py test_webgpu.py)
PYTEST := $(BIN)/python -m pytest -q -n auto --dist worksteal $(addprefix --ignore tests/,$(APART))
test: $(VENV)/.test
	$(PYTEST) -m "not long"

test-long: $(VENV)/.test
	$(PYTEST) -m long

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict onnxfix passes
	$(BIN)/mypy --strict --platform win32 --cache-dir .mypy_cache/win32 onnxfix passes

test-torch: $(VENV)/.test
	$(BIN)/python -m pip install -q torch==2.13.0 onnxscript transformers
	$(BIN)/python -m pytest -q tests/export

test-floors:
	$(PYTHON) -m venv .cache/floors
	.cache/floors/bin/pip install -q -r tools/floors.txt . pytest hypothesis
	.cache/floors/bin/python -m pytest -q tests/passes/repair tests/check/test_checking.py tests/commands tests/inputs \
		tests/files/test_safe_saving.py tests/cli/test_model_repo.py -k "not modelled"

# Old onnxruntime and OpenCV releases, RKNN and QNN. It needs micromamba, for the old Pythons.
test-runtimes: $(VENV)/.test
	tools/make_environments.sh $(RUNTIME_ENVS) onnxruntime-1.1 onnxruntime-1.10 opencv-4.6 opencv-4.8 opencv-4.14 rknn qnn
	$(BIN)/python -m pytest -q -n auto tests/real_runtimes/test_other_environments.py tests/real_runtimes/test_qnn.py

# WebGPU, in its plugin and in a page. It needs micromamba, npm, and Debian's chromium and libvulkan1.
test-browser: $(VENV)/.test
	tools/make_environments.sh $(RUNTIME_ENVS) webgpu browser
	$(BIN)/python -m pytest -q tests/real_runtimes/test_webgpu.py

docs: $(VENV)/.base
	$(BIN)/python tools/generate_docs.py

conformance: $(VENV)/.test
	@for tool in onnxfix version_converter; do for opset in 17 13 11 9; do \
		$(BIN)/python tools/conformance.py --opset $$opset --tool $$tool | tail -n 1; done; done
	@for tool in onnxfix unchanged; do for target in tensorrt:rtx tvm; do \
		$(BIN)/python tools/conformance.py --target $$target --tool $$tool | tail -n 1; done; done

# onnxruntime:1.1 is included if OLD_ORT_PYTHON names a Python 3.7 that has onnxruntime 1.1.2.
corpus: $(VENV)/.test
	@for target in tensorrt tensorrt:rtx tensorrt:8.2 tensorrt:7.0 tvm $(if $(OLD_ORT_PYTHON),onnxruntime:1.1); do \
		for tool in onnxfix unchanged; do \
		$(BIN)/python tools/corpus.py tests/data/exports --target $$target --tool $$tool | tail -n 1; done; done
	@$(BIN)/python tools/corpus.py tests/data/cases

# The exports and the operator tests, in OpenCV, OpenVINO and RKNN. It needs micromamba.
runtime-coverage: $(VENV)/.test
	tools/make_environments.sh $(RUNTIME_ENVS) opencv-4.6 opencv-4.8 opencv-4.14 opencv-5.1 openvino rknn
	@for target in opencv:4.6 opencv:4.8 opencv:4.14 opencv:5.1 openvino rknn; do \
		$(BIN)/python tools/corpus.py tests/data/exports --target $$target --static | tail -n 1; done
	@for target in opencv:4.14 opencv:5.1 openvino; do \
		$(BIN)/python tools/conformance.py --target $$target | tail -n 1; done

# How many runs of the runtime --confirm takes for the planted faults, and for the exports in OpenCV. It needs micromamba.
search-runs: $(VENV)/.test
	tools/make_environments.sh $(RUNTIME_ENVS) opencv-4.14
	$(BIN)/python tools/search_runs.py

# How many mutants of the rules the check rejects. It resumes; with MUTANTS= it tries all, in about 25 minutes.
MUTANTS ?= --sample 1200 --seed 1
mutants: $(VENV)/.test
	$(BIN)/python tools/rule_trials.py
	$(BIN)/python tools/mutants.py --jobs 2 $(MUTANTS)

# Runs the command that each refusal of a sample advises.
advice: $(VENV)/.test
	$(BIN)/python tools/advice.py

# Each restriction's example, in the runtimes that are installed.
examples: $(VENV)/.test
	@for target in onnxruntime tvm opencv:5.1 openvino; do $(BIN)/python tools/run_examples.py $$target || exit; done
	$(BIN)/python tools/tensorrt_examples.py

# Random graphs, repaired and run. It goes on after a target with failures.
FUZZ ?= --first 10000 --count 500
fuzz: $(VENV)/.test
	tools/make_environments.sh $(RUNTIME_ENVS) opencv-4.6 opencv-4.8 opencv-4.14 rknn
	@status=0; for kind in "" --blocks; do \
		for target in opencv:5.1 openvino tvm tensorrt:rtx; do \
		$(BIN)/python tools/fuzz.py $$target $(FUZZ) $$kind || status=1; done; \
		for target in opencv:4.6 opencv:4.8 opencv:4.14 rknn; do \
		$(BIN)/python tools/fuzz.py $$target --python $(RUNTIME_ENVS)/$$(echo $$target | tr : -)/bin/python $(FUZZ) $$kind \
		|| status=1; done; done; exit $$status

bench: $(VENV)/.bench .cache/torchvision/.ready
	.cache/torchvision/bin/python tools/make_models.py .cache resnet50 vit_b_16
	$(BIN)/python tools/bench.py
	$(BIN)/python tools/rewrite_costs.py

scaling: $(VENV)/.bench
	$(BIN)/python tools/scaling.py

# ENTRIES="vision t5" runs only that group, and the entries with that word in their names.
zoo: $(VENV)/.bench $(VENV)/.test .cache/torchvision/.ready .cache/optimum/.ready
	OPTIMUM_CLI=$(abspath .cache/optimum/bin/optimum-cli) .cache/torchvision/bin/python tools/make_models.py .cache
	tools/make_environments.sh $(RUNTIME_ENVS) onnxruntime-1.10 opencv-4.6 opencv-4.8 opencv-4.14 opencv-5.1 openvino \
		rknn webgpu qnn
	$(BIN)/python tools/zoo.py $(ENTRIES)

# torchvision takes several GB, so it gets an environment of its own.
.cache/torchvision/.ready:
	$(PYTHON) -m venv .cache/torchvision
	.cache/torchvision/bin/pip install -q torch==2.14.1 torchvision==0.29.1 onnx onnxscript onnxruntime transformers \
		ultralytics timm onnxruntime-genai
	@touch $@

# Optimum needs an older transformers.
.cache/optimum/.ready:
	$(PYTHON) -m venv .cache/optimum
	.cache/optimum/bin/pip install -q torch==2.13.0 'optimum-onnx[onnxruntime]==0.1.*' 'transformers==4.57.*'
	@touch $@

$(VENV)/.base: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q --disable-pip-version-check -e .
	@touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.bench: $(VENV)/.%: $(VENV)/.base
	$(BIN)/python -m pip install -q --disable-pip-version-check -e '.[$*]'
	@touch $@

clean:
	rm -rf $(VENV) .cache build dist
	$(MAKE) -C models clean
