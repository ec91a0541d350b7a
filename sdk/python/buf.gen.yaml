version: v2
inputs:
  - directory: ../../proto
plugins:
  - protoc_builtin: python
    out: src
  - local: grpc_python_plugin
    out: src
  - local: protoc-gen-mypy
    opt: quiet
    out: src
  - local: protoc-gen-mypy_grpc
    opt: quiet
    out: src
