# A model repository: `make` builds every model for every target, and `make check` is for CI.
# Copy this file beside your own models. Options that always apply go in setup.cfg.

ONNXFIX ?= onnxfix
FLAGS ?=

# The suffix of a built file, and its target.
FORMS ?= trt nano tvm
target.trt := tensorrt
target.nano := jetpack:4.6
target.tvm := tvm
target.ort := onnxruntime:1.16

SUFFIXES := trt nano tvm ort
SOURCES := $(filter-out $(SUFFIXES:%=\%.%.onnx),$(wildcard *.onnx))
BUILT := $(foreach form,$(FORMS),$(SOURCES:.onnx=.$(form).onnx))
SETTINGS := $(wildcard setup.cfg pyproject.toml)

.PHONY: all check clean
all: $(BUILT)

# onnxfix writes its output in one rename, and only on success, so a failed or parallel make leaves nothing half done.
REPAIR = $(ONNXFIX) $< $@ --target $(target$(suffix $(basename $@))) $(FLAGS)
.SECONDEXPANSION:
INPUTS = $$(wildcard $$*.onnx.data) $(SETTINGS)

%.trt.onnx: %.onnx $(INPUTS)
	$(REPAIR)

%.nano.onnx: %.onnx $(INPUTS)
	$(REPAIR)

%.tvm.onnx: %.onnx $(INPUTS)
	$(REPAIR)

%.ort.onnx: %.onnx $(INPUTS)
	$(REPAIR)

# Fails unless every model can be built, and each built file is one that its target takes as it is.
check: $(BUILT:%=check-%)

check-%.onnx: %.onnx
	$(ONNXFIX) check $< --target $(target$(suffix $*))

clean:
	rm -f $(SUFFIXES:%=*.%.onnx) $(SUFFIXES:%=*.%.onnx*.data)
