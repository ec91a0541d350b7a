# Run by the Makefile above, which puts the pinned tools on the PATH.
TOOLS := $(abspath ../.tools)
TARGET ?= $(abspath ../target)
RELEASED := $(TARGET)/compatibility/released
LISTS := $(TARGET)/compatibility
CRATES := proto server client
APIDIFF_VERSION := v0.0.0-20261121134650-e1094eeca1b5
GRIFFE_VERSION := 2.4.1
GRIFFE := $(TOOLS)/griffe-$(GRIFFE_VERSION)

.PHONY: check drivers protos go python rust baseline released rust-lists

check: protos go python rust

protos: released
	buf breaking .. --against $(RELEASED)

go: released
	GOBIN=$(TOOLS)/apidiff go install golang.org/x/exp/cmd/apidiff@$(APIDIFF_VERSION)
	$(MAKE) -C ../sdk/go compatibility APIDIFF=$(TOOLS)/apidiff/apidiff RELEASED=$(RELEASED)/sdk/go

python: released $(GRIFFE)/.installed
	$(GRIFFE)/bin/python python_api.py $(RELEASED)/sdk/python/src ../sdk/python/src

rust: rust-lists
	@for crate in $(CRATES); do grep -vxFf $(LISTS)/$$crate.txt release/rust-$$crate.txt; \
		test $$? = 1 || broken=1; done; \
		test -z "$$broken" || { echo "error: these released Rust items are gone or changed" >&2; exit 1; }

baseline: rust-lists
	for crate in $(CRATES); do cp $(LISTS)/$$crate.txt release/rust-$$crate.txt || exit; done
	git -C .. archive --output compatibility/release/sources.tar.gz HEAD \
		buf.yaml proto/watchgate sdk/go sdk/python/src sdk/python/tests/conformance_driver.py \
		':!*_test.go' ':!sdk/go/examples' ':!sdk/go/internal/bench' ':!sdk/go/internal/testenv'
	cd .. && cargo build --locked --workspace --bins --examples \
		&& WATCHGATE_REGENERATE=1 cargo test --locked --workspace compatibility::

released:
	@rm -rf $(RELEASED) && mkdir -p $(RELEASED) && tar -xzf release/sources.tar.gz -C $(RELEASED) --exclude '*_pb2*'

# The released SDKs, for the conformance suite to run against this gateway.
drivers:
	@rm -rf $(TOOLS)/released && mkdir -p $(TOOLS)/released && tar -xzf release/sources.tar.gz -C $(TOOLS)/released
	$(MAKE) -C ../sdk/go released-driver RELEASED=$(TOOLS)/released/sdk/go

# rustdoc's JSON is unstable, so the lists hold for one version of Rust. With --examples the
# dependencies have the features that they have for clippy, and are not checked again.
rust-lists:
	@rustc --version | grep -q ' 1\.95\.' || ../scripts/install-tools $(TOOLS)/rust rust=1.95
	cargo build --locked --manifest-path rust-api/Cargo.toml --target-dir $(TOOLS)/rust-api
	cd .. && RUSTDOC=$(CURDIR)/unstable-rustdoc RUSTDOCFLAGS='-Z unstable-options --output-format json' \
		cargo doc --locked --workspace --no-deps --lib --examples --all-features
	@mkdir -p $(LISTS) && for crate in $(CRATES); do \
		$(TOOLS)/rust-api/debug/rust-api $(TARGET)/doc/watchgate_$$crate.json >$(LISTS)/$$crate.txt || exit; done

$(GRIFFE)/.installed:
	python3 -m venv --clear $(GRIFFE)
	$(GRIFFE)/bin/pip --quiet --disable-pip-version-check install griffelib==$(GRIFFE_VERSION)
	touch $@
