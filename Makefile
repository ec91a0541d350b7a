TOOLS := $(CURDIR)/.tools
BUF := $(TOOLS)/conda/bin/buf
PINS := kubernetes-server=1.34.3 kubernetes-client=1.34.3 etcd=3.4.16 buf=1.66.0 grpcurl=1.9.3
TARGET := $(or $(CARGO_TARGET_DIR),target)
# Most tests wait on a cluster, so more of them than there are cores can run at once.
TEST_THREADS ?= 6

export PATH := $(TOOLS)/rust/bin:$(PATH)

.PHONY: help demo test lint bench generate tools rust

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile

demo: tools ## Show live events from a real cluster on loopback, for DEMO_SECONDS or until Ctrl-C
	cargo build --locked --workspace --bins
	@$(TARGET)/debug/demo

test: tools ## Run all tests, or those that match ONLY
	cargo test --locked --workspace -- --test-threads=$(TEST_THREADS) $(ONLY)

lint: tools ## Run the formatters' checks and the linters
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- --deny warnings
	RUSTDOCFLAGS='--deny warnings' cargo doc --locked --workspace --no-deps --lib
	$(BUF) lint
	$(BUF) format --diff --exit-code

bench: tools ## Measure the gateway beside the apiserver
	cargo build --locked --workspace --bins --release
	$(TARGET)/release/bench

generate: tools ## Regenerate the checked-in stubs from the proto files
	WATCHGATE_REGENERATE=1 cargo test --workspace --test generated

tools: rust ## Install the pinned tools into .tools
	@scripts/install-tools $(TOOLS)/conda $(PINS)

rust:
	@cargo clippy --version 2>/dev/null | awk -F'[ .]' '$$4 >= 95 { ok = 1 } END { exit !ok }' \
		&& cargo fmt --version >/dev/null 2>&1 \
		|| scripts/install-tools $(TOOLS)/rust rust=1.95
