//! The server's modules form one-way layers, and keep their libraries to themselves.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

/// Each module may use only those before it.
const LAYERS: [&str; 17] = [
    "error",
    "jsonpath",
    "metrics",
    "quota",
    "model",
    "query",
    "cache",
    "kubeconfig",
    "upstream",
    "auth",
    "service",
    "net",
    "grpc",
    "rest",
    "admin",
    "config",
    "server",
];

/// A library, and the only modules that may name it.
const LIBRARIES: [(&str, &[&str]); 8] = [
    ("watchgate_proto", &["grpc"]),
    ("prost", &["model", "upstream", "grpc"]),
    ("prost_types", &["grpc"]),
    ("tonic", &["grpc"]),
    ("cel", &["query"]),
    ("kube", &["kubeconfig", "upstream", "server"]),
    ("k8s_openapi", &["upstream", "auth"]),
    ("tokio", &["quota", "upstream", "auth", "service", "net", "grpc", "rest", "admin", "server"]),
];

/// What is wrong with one source file of a module.
fn violations(module: &str, source: &str) -> BTreeSet<String> {
    let code: Vec<_> = source.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
    let code = code.join("\n");
    let paths_from = |root: &str| {
        let prefix = format!("{root}::");
        let is_word = |c: char| c.is_alphanumeric() || c == '_';
        let starts = code.match_indices(&prefix).map(|(at, text)| (at, at + text.len()));
        let starts = starts.filter(|(at, _)| !code[..*at].ends_with(is_word));
        starts.map(|(_, end)| &code[end..]).collect::<Vec<_>>()
    };
    let allowed = &LAYERS[..=LAYERS.iter().position(|layer| *layer == module).expect(module)];
    let modules = paths_from("crate").into_iter().flat_map(first_segments);
    let modules = modules.filter(|used| !allowed.contains(&used.as_str()));
    let libraries = LIBRARIES.iter().filter(|(_, users)| !users.contains(&module));
    let libraries = libraries.filter(|(library, _)| !paths_from(library).is_empty());
    modules.chain(libraries.map(|(library, _)| (*library).into())).collect()
}

/// `a` of `a::b`, and `a` and `c` of `{a::{b, d}, c}`.
fn first_segments(path: &str) -> Vec<String> {
    let word = |text: &str| text.trim_start().chars().take_while(|c| c.is_alphanumeric()).collect();
    let (mut depth, mut segments) = (0, vec![word(path)]);
    for (at, c) in path.char_indices() {
        depth += i32::from(c == '{') - i32::from(c == '}');
        match (depth, c) {
            (0, _) => break,
            (1, '{' | ',') => segments.push(word(&path[at + 1..])),
            _ => {}
        }
    }
    segments.retain(|segment: &String| !segment.is_empty());
    segments
}

fn files(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| files(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.into()],
    }
}

#[test]
fn no_module_uses_a_later_one_or_another_s_library() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../server/src");
    let files = files(&root);
    assert!(files.len() > LAYERS.len());
    for file in files {
        let first = file.strip_prefix(&root).unwrap().iter().next().unwrap().to_str().unwrap();
        let module = first.trim_end_matches(".rs");
        if !["lib", "fuzzing"].contains(&module) {
            let source = fs::read_to_string(&file).unwrap();
            assert_eq!(violations(module, &source), BTreeSet::new(), "used by {}", file.display());
            assert!(
                file.ends_with("tests.rs") || !source.contains("super::super"),
                "{}",
                file.display()
            );
        }
    }
}

#[test]
fn each_way_to_break_the_layers_is_found() {
    let source = "use crate::{Config, error::{A, B}, service::{Call, grpc}};
        // crate::admin
        fn f() -> watchgate_proto::v1::Query { crate::net::g(); crate::model::h() }";
    let expected = ["Config", "net", "service", "watchgate_proto"];
    assert_eq!(violations("cache", source), expected.map(String::from).into());
}
