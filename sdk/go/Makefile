BIN := $(abspath ../../.tools/bin)
STUBS := watchgatev1
PLAIN_FLAGS := $(shell go env GOFLAGS)

# One set of flags, so that all targets share one build cache. Most of a cold build is Kubernetes'
# generated code, which compiles much faster unoptimized.
export GOFLAGS := $(PLAIN_FLAGS) -race '-gcflags=k8s.io/...=-N -l -dwarf=false'
export PATH := $(BIN):$(PATH):$(abspath ../../.tools/conda/bin)

.PHONY: test lint compatibility generate programs bench-program plugins

test: ## Run the tests; needs with-cluster around it
	go test -vet=off -count=1 -parallel=6 -timeout=5m ./...

lint: plugins ## Check formatting, go vet, and that the stubs are current
	@unformatted=$$(gofmt -l .) && test -z "$$unformatted" || { echo "run gofmt -w on: $$unformatted"; exit 1; }
	@fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && buf generate --output "$$fresh" \
		&& diff -r "$$fresh/$(STUBS)" $(STUBS) || { echo "the Go stubs are stale: run make generate"; exit 1; }
	go vet ./...

# buf judges the stubs, whose interfaces gain a method with each new RPC.
compatibility: ## Compare the API with that of the module in RELEASED, using APIDIFF
	cd $(RELEASED) && $(APIDIFF) -m -w api watchgate
	$(APIDIFF) -m -incompatible $(RELEASED)/api watchgate >$(RELEASED)/breaks
	@! grep -v '^- \./$(STUBS)\.' $(RELEASED)/breaks

generate: plugins ## Regenerate the stubs from the proto files
	rm -f $(STUBS)/*.pb.go
	buf generate

programs: ## Build the conformance driver, and a benchmark client that is good only for a tiny run
	go build -o $(BIN)/go-conformance ./internal/conformance
	go build -o $(BIN)/go-bench ./internal/bench

bench-program: ## Build the benchmark client, optimized and without the race detector
	GOFLAGS='$(PLAIN_FLAGS)' go build -o $(BIN)/go-bench ./internal/bench

plugins:
	go build -o $(BIN)/ tool
