PYTHON ?= python3
BIN := .venv/bin
JETSON := .venv-jetson

.PHONY: demo test test-install test-faults test-jetson lint benchmark-setup

demo: .venv/train.installed
	$(BIN)/python -m examples.demo $(if $(DATA),"$$DATA")

test: lint .venv/snap7-c
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist loadfile

# The wheel and a git URL, each in a new environment.
test-install: .venv/dev.installed
	$(BIN)/pytest -m install tests/test_install.py

# The long form of the fault injection in docs/faults.md.
KILLS ?= 50
test-faults: .venv/dev.installed
	EDGE_INSPECT_KILLS=$(KILLS) $(BIN)/pytest -rP \
		$(patsubst %,tests/edge_runtime/%,station plc sources storage/test_journal.py)

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/hadolint Dockerfile.jetson

# Dockerfile.jetson's install step, then the runtime's tests, on JetPack 6's versions.
test-jetson: $(JETSON)/installed
	$(JETSON)/bin/pytest tests/edge_runtime tests/calibration --ignore tests/edge_runtime/screen \
		--ignore tests/calibration/stats/test_metrics.py

# pip's OpenCV 4.8 stands in for JetPack's.
$(JETSON)/installed: pyproject.toml constraints.txt deploy/install.sh $(shell find edge_runtime calibration -name '*.py*' ! -name '*.pyc')
	python310=$$(.ci/python310) && PYTHON=$$python310 deploy/install.sh $(JETSON)
	$(JETSON)/bin/pip install --prefer-binary "edge-inspect[jetson,test]" "opencv-python-headless==4.8.*"
	$(JETSON)/bin/python -c "import importlib.util as u; assert not u.find_spec('torch')"
	touch $@

# Ultralytics asks for the OpenCV build with a GUI, which would overwrite the headless one.
benchmark-setup: .venv/benchmark.installed
	$(BIN)/pip install --no-deps ultralytics==8.4.190

# The C Snap7 server, an independent counterpart for the S7 bridge's tests.
.venv/snap7-c: | $(BIN)/python
	$(BIN)/pip install --no-deps --target $@ python-snap7==2.0.2

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --constraint constraints.txt --editable ".[$*]"
	touch $@
