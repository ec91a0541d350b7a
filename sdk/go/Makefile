BIN := $(abspath ../../.tools/bin)
STUBS := watchgatev1
PLAIN_FLAGS := $(shell go env GOFLAGS)

# Most of a cold build is Kubernetes' generated code, which compiles much faster unoptimized.
RELEASED_FLAGS := $(PLAIN_FLAGS) -race '-gcflags=k8s.io/...=-N -l -dwarf=false'
# go.mod has the oldest supported versions. They get a build of their own, without the race detector.
OLDEST_FLAGS := $(PLAIN_FLAGS) '-gcflags=k8s.io/...=-N -l -dwarf=false'
# All else uses the newest, with one set of flags and so one build cache.
export GOFLAGS := $(RELEASED_FLAGS) -modfile=newest.mod
export PATH := $(BIN):$(PATH):$(abspath ../../.tools/conda/bin)
TEST := go test -vet=off -count=1 -parallel=6 -timeout=5m

.PHONY: test lint compatibility released-driver generate programs bench-program plugins

test: ## Run the tests with the newest and the oldest dependencies; needs with-cluster around it
	$(TEST) -skip=FreshModule ./...
	GOFLAGS="$(OLDEST_FLAGS)" $(TEST) ./...

lint: plugins ## Check formatting, go vet, and that the stubs are current
	@unformatted=$$(gofmt -l .) && test -z "$$unformatted" || { echo "run gofmt -w on: $$unformatted"; exit 1; }
	@fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && buf generate --output "$$fresh" \
		&& diff -r "$$fresh/$(STUBS)" $(STUBS) || { echo "the Go stubs are stale: run make generate"; exit 1; }
	GOFLAGS="$(OLDEST_FLAGS)" go vet ./... # With go.mod, vet also finds what its version of Go lacks.

# buf judges the stubs, whose interfaces gain a method with each new RPC.
compatibility: ## Compare the API with that of the module in RELEASED, using APIDIFF
	cd $(RELEASED) && GOFLAGS="$(RELEASED_FLAGS)" $(APIDIFF) -m -w api watchgate
	GOFLAGS="$(OLDEST_FLAGS)" $(APIDIFF) -m -incompatible $(RELEASED)/api watchgate >$(RELEASED)/breaks
	@! grep -v '^- \./$(STUBS)\.' $(RELEASED)/breaks

released-driver: ## Build the conformance driver of the module in RELEASED
	cd $(RELEASED) && GOFLAGS="$(RELEASED_FLAGS)" go build -o driver ./internal/conformance

generate: plugins ## Regenerate the stubs from the proto files
	rm -f $(STUBS)/*.pb.go
	buf generate

programs: ## Build the conformance driver, and a benchmark client that is good only for a tiny run
	go build -o $(BIN)/go-conformance ./internal/conformance
	go build -o $(BIN)/go-bench ./internal/bench

bench-program: ## Build the benchmark client, optimized and without the race detector
	GOFLAGS='$(PLAIN_FLAGS)' go build -modfile=newest.mod -o $(BIN)/go-bench ./internal/bench

plugins:
	go build -o $(BIN)/ tool
