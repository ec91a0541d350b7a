PROTO := ../../proto
BIN := node_modules/.bin

.PHONY: build types lint test

build: types
	$(BIN)/tsc

types: generated/.current

# The options are those that watch.ts loads the files with.
generated/.current: node_modules/.installed $(wildcard $(PROTO)/watchgate/v1/*.proto)
	rm -rf generated
	$(BIN)/proto-loader-gen-types --defaults --oneofs --enums=String --grpcLib=@grpc/grpc-js \
		--importFileExtension=.js --includeDirs=$(PROTO) --outDir=generated \
		watchgate/v1/watch_service.proto
	touch $@

lint: types
	$(BIN)/tsc --noEmit

test: build
	node --test dist/watch.test.js

node_modules/.installed: package.json
	npm install --ignore-scripts --no-audit --no-fund
	touch $@
