# Run by `make generate`, which first builds the plugins that newest.mod pins.
version: v2
inputs:
  - directory: ../../proto
managed:
  enabled: true
  override:
    - file_option: go_package
      value: watchgate/watchgatev1
plugins:
  - local: protoc-gen-go
    out: .
    opt: module=watchgate
  - local: protoc-gen-go-grpc
    out: .
    opt: module=watchgate
