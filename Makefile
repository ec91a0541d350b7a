TOOLS := $(CURDIR)/.tools
PINS := kubernetes-server=1.34.3 kubernetes-client=1.34.3 etcd=3.4.16 buf=1.66.0 grpcurl=1.9.3
TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
# These have Makefiles of their own, with `lint` and `test`.
PARTS := sdk/go sdk/python sdk/typescript deploy
# Most tests wait on a cluster, so more of them than there are cores can run at once.
TEST_THREADS ?= 6
SOAK_FOR ?= 20m
FUZZ_SECONDS ?= 180
NO_DEBUG_INFO := -gcflags=all=-dwarf=false -ldflags=-w

export PATH := $(TOOLS)/rust/bin:$(TOOLS)/languages/bin:$(TOOLS)/conda/bin:$(PATH)
MAKEFLAGS += --no-print-directory

.PHONY: help demo test test-rust test-parts lint compatibility baseline soak bench fuzz package generate test-programs programs etcd tools rust languages

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile

# Every debug build names an example. That turns on the features that the tests turn on, without
# which tokio and all that depends on it would be built a second time.
demo: tools ## Show live events from a real cluster on loopback, for DEMO_SECONDS or until Ctrl-C
	cargo build --locked --workspace --bin watchgate --bin demo --example reloader
	@$(TARGET)/debug/demo

test: test-rust test-parts ## Run all tests

test-rust: programs ## Run the Rust tests and the conformance suite, or those that match ONLY
	cargo build --locked --workspace --bins --examples
	cargo test --locked --workspace -- --test-threads=$(TEST_THREADS) $(ONLY)

# These mostly wait, so they run side by side, each on a cluster of its own.
test-parts: programs ## Run the tests of the other SDKs and of the chart, and a tiny benchmark
	cargo build --locked --workspace --bins --examples
	printf '%s\n' 'bench --tiny' $(foreach part,$(PARTS),'with-cluster $(MAKE) -C $(part) test') \
		| xargs -P 3 -I {} sh -c '$(TARGET)/debug/{}'

lint: tools languages ## Run the formatters' checks and the linters
	cargo fmt --all --check
	cargo fmt --manifest-path compatibility/rust-api/Cargo.toml --check
	cargo clippy --locked --workspace --all-targets --all-features -- --deny warnings
	RUSTDOCFLAGS='--deny warnings' cargo doc --locked --workspace --no-deps --lib --examples --all-features
	@scripts/install-tools $(TOOLS)/deny cargo-deny=0.19.0
	$(TOOLS)/deny/bin/cargo-deny --locked check licenses bans sources
	buf lint
	buf format --diff --exit-code
	for part in $(PARTS); do $(MAKE) -C $$part lint || exit; done

compatibility: tools languages ## Fail on a break in the protos or in a public API since the last release
	$(MAKE) -C compatibility check TARGET=$(TARGET)

baseline: etcd ## Record HEAD as the release that later commits must not break
	$(MAKE) -C compatibility baseline TARGET=$(TARGET)

soak: etcd ## Check the promises under random faults for SOAK_FOR, with an optional SEED
	cargo build --locked --workspace --release --bin watchgate --bin soak
	MALLOC_MMAP_THRESHOLD_=131072 $(TARGET)/release/soak --duration $(SOAK_FOR) $(if $(SEED),--seed $(SEED))

bench: programs ## Measure the gateway beside the apiserver: all rows, or those in ROWS
	$(MAKE) -C sdk/go bench-program
	cargo build --locked --workspace --release --bin watchgate --bin bench
	$(TARGET)/release/bench --write docs $(ROWS)

fuzz: rust ## Run each fuzz target for FUZZ_SECONDS
	cargo install --locked --root $(TOOLS) cargo-fuzz@0.13.2
	for target in $$(ls fuzz/seeds); do mkdir -p fuzz/corpus/$$target && \
		CARGO_PROFILE_RELEASE_LTO=off CARGO_PROFILE_RELEASE_OPT_LEVEL=1 \
		$(TOOLS)/bin/cargo-fuzz run --sanitizer none --codegen-units 16 --features libfuzzer,libfuzzer-sys/link_libfuzzer $$target \
		fuzz/corpus/$$target fuzz/seeds/$$target -- -max_total_time=$(FUZZ_SECONDS) -timeout=5 || exit; done

package: etcd ## Package the crates, and install and use them outside the checkout
	cargo build --locked --workspace --bins --examples
	$(TARGET)/debug/with-cluster scripts/check-packages

generate: tools languages ## Regenerate the checked-in stubs from the proto files
	WATCHGATE_REGENERATE=1 cargo test --workspace --test generated
	$(MAKE) -C sdk/go generate
	$(MAKE) -C sdk/python generate

# All that `test` builds, and all that it and `lint` both install. They can then run side by side.
test-programs: programs
	$(MAKE) -C sdk/typescript types
	$(MAKE) -C deploy tools
	cargo build --locked --workspace --bins --examples --tests

programs: etcd
	$(MAKE) -C sdk/go programs
	$(MAKE) -C sdk/python programs
	$(MAKE) -C compatibility drivers

etcd: tools languages
	go -C tests/etcd build $(NO_DEBUG_INFO) -o $(TOOLS)/etcd/etcd-3.6 go.etcd.io/etcd/server/v3
	go -C tests/etcd build $(NO_DEBUG_INFO) -o $(TOOLS)/etcd/etcdutl go.etcd.io/etcd/etcdutl/v3

tools: rust
	@scripts/install-tools $(TOOLS)/conda $(PINS)

rust:
	@cargo clippy --version 2>/dev/null | awk -F'[ .]' '$$4 >= 95 { ok = 1 } END { exit !ok }' \
		&& cargo fmt --version >/dev/null 2>&1 \
		|| scripts/install-tools $(TOOLS)/rust rust=1.95

languages:
	@scripts/install-languages $(TOOLS)/languages
