TOOLS := $(abspath $(dir $(lastword $(MAKEFILE_LIST)))../../.tools)
VENV := $(TOOLS)/python
PYTHON ?= python3
# Stubs load on any protobuf as new as their generator, so an old one serves more users.
GENERATORS := libprotobuf=5.29.3 libgrpc=1.71.0
GENERATE := PATH="$(VENV)/bin:$(TOOLS)/protoc/bin:$$PATH" $(TOOLS)/conda/bin/buf generate
PIP := $(VENV)/bin/pip --quiet --disable-pip-version-check

.PHONY: programs generate lint test generators

programs: $(VENV)/.installed

# The wheels let a test fill a new venv without a network.
$(VENV)/.installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv --clear $(VENV)
	$(PIP) install --requirement requirements.txt
	$(PIP) install --no-build-isolation --editable .
	$(PIP) download --constraint requirements.txt --dest $(VENV)/wheels \
		grpcio protobuf googleapis-common-protos
	touch $@

generators: programs
	@../../scripts/install-tools $(TOOLS)/protoc $(GENERATORS)

generate: generators
	rm -f src/watchgate/v1/*_pb2*
	$(GENERATE)

lint: generators
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	@fresh=$$(mktemp -d) && trap 'rm -rf "$$fresh"' EXIT && $(GENERATE) --output "$$fresh" \
		&& { diff -rq -x '__*' "$$fresh/src/watchgate/v1" src/watchgate/v1 \
		|| { echo "error: the stubs are stale; run make generate" >&2; exit 1; }; }

test: programs
	$(VENV)/bin/pytest $(PYTEST_ARGS)
