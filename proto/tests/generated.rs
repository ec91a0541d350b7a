//! The checked-in code must be what the `.proto` files generate.

use std::{error::Error, fs, path::Path};

use prost::Message;

fn generate(root: &Path, out: &Path) -> Result<(), Box<dyn Error>> {
    let mut protos = Vec::new();
    for entry in fs::read_dir(root.join("watchgate/v1"))? {
        protos.push(entry?.path());
    }
    protos.sort();
    let descriptors = protox::compile(protos, [root])?;
    fs::write(out.join("descriptors.binpb"), descriptors.encode_to_vec())?;
    tonic_prost_build::configure()
        .build_transport(false)
        // A server written against these stubs keeps compiling when an RPC is added.
        .generate_default_stubs(true)
        // prost leaves these out of a message that repeats another, and they are released.
        .message_attribute(".watchgate.v1.GetRequest", "#[derive(Eq, Hash)]")
        .message_attribute(".watchgate.v1.ListRequest", "#[derive(Eq, Hash)]")
        .emit_rerun_if_changed(false)
        .out_dir(out)
        .compile_fds(descriptors)?;
    Ok(())
}

#[test]
fn generated_code_is_current() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let checked_in = root.join("src/generated");
    if std::env::var_os("WATCHGATE_REGENERATE").is_some() {
        generate(root, &checked_in).unwrap();
    }

    let fresh = tempfile::tempdir().unwrap();
    generate(root, fresh.path()).unwrap();
    for file in ["watchgate.v1.rs", "descriptors.binpb"] {
        assert!(
            fs::read(fresh.path().join(file)).unwrap() == fs::read(checked_in.join(file)).unwrap(),
            "{file} is stale: run `make generate`"
        );
    }
}
