//! Messages and gRPC stubs for Watchgate, a watch gateway for Kubernetes.
//!
//! The code is generated from the `.proto` files in this package and checked in, so building it
//! needs no `protoc`. Most programs want the `watchgate-client` crate instead.

/// Version 1 of the API.
#[allow(missing_docs, clippy::all, rustdoc::all)]
pub mod v1 {
    include!("generated/watchgate.v1.rs");
}

/// The encoded `FileDescriptorSet` of the API, with its comments, for gRPC reflection.
pub const FILE_DESCRIPTOR_SET: &[u8] = include_bytes!("generated/descriptors.binpb");

/// The `domain` of every `google.rpc.ErrorInfo` that a gateway sends.
pub const ERROR_DOMAIN: &str = "watchgate";
