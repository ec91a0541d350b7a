//! `tests/e2e/paths.rs` compares the dialect with kubectl. These cover what kubectl cannot judge.

use serde_json::{Value, json};

use super::*;

fn path(text: &str) -> Path {
    text.parse().unwrap()
}

#[test]
fn each_path_has_one_spelling_that_parses_back() {
    for (texts, expected) in [
        (&["a.b", ".a.b", " {.a.b} ", "$.a.b", "@.a .b", "['a'].b"][..], ".a.b"),
        (&["a[*].b", "a.*.b", "a[:].b", "a.[ * ].b"], ".a[*].b"),
        (&["m['a.b/c']", r#"m["a.b/c"]"#], ".m['a.b/c']"),
        (&[r"m.a\.b/c", r"m['a\.b/c']"], r".m['a\.b/c']"),
        (&["@", "{$}", "."], "@"),
        (&["..a", "$..['a']"], "...a"),
        (&["a[ -1, 'b', 1: ][]"], ".a[-1,'b',1::1][]"),
        (&["a[?(@.b == 'x\\n')]", r#"a[?.b=="x\012"]"#], r#".a[?.b=="x\n"]"#),
        (&["a[?(!(@.b>1.5) && (@.c || @))]"], ".a[?!.b>1.5&&(.c||@)]"),
    ] {
        for text in texts {
            assert_eq!(path(text).to_string(), expected, "{text}");
            assert_eq!(path(expected), path(text));
        }
    }
}

#[test]
fn a_malformed_or_greedy_path_is_refused_with_the_cause() {
    for (text, cause) in [
        ("", "empty step"),
        ("a.", "empty step"),
        ("a....b", "empty step"),
        ("a[", "unclosed"),
        ("a['b]", "unclosed"),
        ("a\\", "backslash"),
        ("a[0]b", "stray"),
        ("a b", "a space"),
        ("a,b", "several paths"),
        ("{'\\t'}", "quoted text"),
        ("a[b]", "quoted key"),
        ("a[::0]", "step"),
        ("a[?(@.b=1)]", "=="),
        ("a[?(@.b=~/x/)]", "=="),
        ("a[?(@.b==Ready)]", "quoted text"),
        (&".a".repeat(33), "32 steps"),
        (&format!("a[{}0]", "0,".repeat(100_000)), "256 terms"),
        (&"[?(@".repeat(100_000), "nesting"),
        (&format!("a[?{}", "(".repeat(100_000)), "nesting"),
    ] {
        let error = text.parse::<Path>().unwrap_err().to_string();
        assert!(error.contains(cause) && error.len() < 200, "{error}");
    }
    assert!("{range @}".repeat(100_000).parse::<Template>().is_err());
}

#[test]
fn it_finds_what_kubectl_refuses_or_misses() {
    let value = json!({
        "m": { "a.b": 1, "c": { "d.e": 2 } },
        "l": [{ "n": 1, "v": [] }, { "n": 2.5, "v": [7], "z": null }],
    });
    for (text, expected) in [
        ("m['a.b']", json!([1])),
        (r"['m.c.d\.e']", json!([2])),
        (r"m\.c", json!([])),
        ("l[*].v[*]", json!([7])),
        ("l[?(@.n>1)].n", json!([2.5])),
        ("l[?(@.n<9 && !@.z)].n", json!([1])),
        ("l[?(@.n==1 || @.z==null)].n", json!([1, 2.5])),
    ] {
        assert_eq!(json!(path(text).find(&value).unwrap()), expected, "{text}");
    }
    for (text, expected) in
        [("l[*].v[0]", json!([7])), ("l[1:9].n", json!([2.5])), ("l[?(@.n=='x')]", json!([]))]
    {
        assert!(path(text).find(&value).is_err(), "{text}");
        assert_eq!(json!(path(text).find_lenient(&value).unwrap()), expected, "{text}");
    }
}

#[test]
fn a_search_that_multiplies_its_results_runs_out_of_budget() {
    let deep = (0..100).fold(Value::Null, |inner, _| json!([inner]));
    for text in ["[0,0,0,0]".repeat(32), "..*".repeat(16), "..[?@..[?@..[?@..x]]]".into()] {
        assert!(Search::lenient(100_000).find(&path(&text), &deep).is_err(), "{text}");
    }
}

#[test]
fn a_list_splits_only_between_paths() {
    let paths = ["a.b", " c['x],y']", r"d\,e", "it's", "{.f[0,1]}", "g[?(@.h[0]==',')]"];
    assert_eq!(split(&paths.join(","), ','), paths);
}
