TOOLS := $(abspath $(dir $(lastword $(MAKEFILE_LIST)))../.tools)
VENV := $(TOOLS)/python
HELM := kubernetes-helm=4.2.0

export PATH := $(TOOLS)/helm/bin:$(PATH)

.PHONY: lint test tools

lint: tools
	helm lint --strict --quiet helm/watchgate --set image.repository=watchgate
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check

# Run this under with-cluster.
test: tools
	$(VENV)/bin/pytest $(PYTEST_ARGS)

tools:
	@../scripts/install-tools $(TOOLS)/helm $(HELM)
	@$(MAKE) --silent -C ../sdk/python programs
