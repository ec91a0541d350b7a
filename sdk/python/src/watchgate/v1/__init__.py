"""The gRPC API, generated from the proto files."""
