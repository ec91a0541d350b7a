use serde_json::json;

use super::*;
use crate::{
    model::{Object, testing},
    quota::Limits,
};

fn pod() -> Object {
    let statuses =
        json!([{ "name": "web", "restartCount": 5 }, { "name": "proxy", "restartCount": 0 }]);
    let pod = json!({
        "metadata": { "name": "web-1", "namespace": "shop", "creationTimestamp": "2026-01-02T03:04:05Z", "labels": { "a.io/b": "x" } },
        "spec": { "hostNetwork": true, "weight": 0.5, "text": "x".repeat(500_000), "numbers": Vec::from_iter(0..2000) },
        "status": { "containerStatuses": statuses },
    });
    Object::parse(&pod.to_string(), &testing::config_maps()).unwrap()
}

fn run_on(object: &Object, text: &str, budget: usize) -> Result<bool, String> {
    let filter = Filter::compile(text)?;
    let input = Input::new(&Document::new(object.body()), filter.inputs());
    filter.run(&input, budget).ok_or("too costly")?.map_err(|problem| problem.to_string())
}

fn run(text: &str) -> Result<bool, String> {
    run_on(&pod(), text, Limits::default().filter_cost)
}

#[test]
fn what_kubernetes_users_know_works() {
    for text in [
        "object.status.containerStatuses.exists(c, c.restartCount > 3)",
        "object.status.containerStatuses.all(c, has(c.name)) && !has(object.spec.nodeName)",
        "object.status.containerStatuses.exists_one(c, c.name in ['web', 'db'])",
        "object.status.containerStatuses.filter(c, c.restartCount == 0).map(c, c.name).join('+') == 'proxy'",
        "object.spec.numbers.map(n, n * 2).filter(n, n % 4 == 0).size() == 1000",
        "object.spec.hostNetwork",
        "object.spec.weight < 1 && object.metadata.namespace == 'shop'",
        "object.metadata.labels['a.io/b'] == 'x' && 'a.io/b' in object.metadata.labels",
        "object.?spec.?nodeName.orValue('') == '' && optional.of(1).hasValue()",
        "object.metadata.name.matches('^web-\\\\d+$') && !matches(object.metadata.name, 'db')",
        "object.metadata.name.upperAscii().replace('-', '_').split('_')[0].startsWith('WE')",
        "object.metadata.name.substring(object.metadata.name.indexOf('-')).trim().endsWith('1')",
        "object.spec.text.contains('xx') && size(object.spec.text) == 500000 && type(1) == int",
        "timestamp(object.metadata.creationTimestamp) + duration('24h') > timestamp('2026-01-03T00:00:00Z')",
        "object.spec.absent == 1 || true",
        "object.spec.numbers.all(n, object.spec.numbers[n] == n && n < size(object.spec.numbers) && 'text' in object.spec)",
    ] {
        assert_eq!(run(text), Ok(true), "{text}");
    }
}

#[test]
fn a_bad_filter_says_what_and_where() {
    for (text, expected) in [
        ("object.a ==\n  = 1", "at line 2, column 3"),
        ("object.a == 1 && spec.b", r#"at line 1, column 18: "spec" is unknown"#),
        ("object.a.startswith('x')", r#"column 10: "startswith" is not a function"#),
        ("[1].all(x, true) && x", r#""x" is unknown"#),
        ("Pod{a: 1} == 1", "no type"),
        ("object.a.startsWith()", "as dyn.startsWith(), only as string.startsWith(string)"),
        ("object.a.matches(1)", "only as matches(string, string), string.matches(string)"),
        ("object.metadata.name == 1", "`==` cannot take string and int"),
        ("object.?spec.a == 'x'", "`==` cannot take optional<dyn> and string"),
        ("object.metadata.lables.a == 'x'", r#""lables" is not a field of metadata"#),
        ("object.a.all(x, 1)", "`&&` cannot take bool and int"),
        ("quantity(object.a).isLessThan(quantity('1GB'))", r#""quantity" cannot take the value"#),
        ("'a'.optMap(x, x).hasValue()", "needs an optional"),
        ("object.?a.optMap(1, 2).hasValue()", "needs a variable's name"),
        (&format!("''.matches('{}')", "()".repeat(999)), "too many groups"),
        (&["''.matches('x{1500}')"; 9].join("||"), "cannot use the pattern"),
        ("object.a.matches('(')", "cannot use the pattern"),
        ("object.a.matches('(a{999}){999}')", "cannot use the pattern"),
    ] {
        assert!(
            Filter::compile(text).is_err_and(|problem| problem.contains(expected)),
            "{text}: {:?}",
            run(text)
        );
    }
    let values = ["1", "'x'", "object", "object.metadata.name", "object.a + 1", "size(object.a)"];
    for text in values.into_iter().chain(["object.a.map(x, x)", "true ? 1 : 2"]) {
        assert!(run(text).is_err_and(|problem| problem.contains("not a boolean")), "{text}");
    }
}

#[test]
fn an_error_names_a_mistyped_field_and_never_a_value() {
    assert_eq!(run("object.stauts.phase == 'x'").unwrap_err(), r#"no such key: "stauts""#);
    for text in [
        "object.spec[object.metadata.name]",
        "int(object.metadata.name) > 0",
        "object.metadata.name - 1 > 0",
    ] {
        assert!(!run(text).unwrap_err().contains("web"), "{text}");
    }
}

#[test]
fn a_duration_is_read_whole_or_not_at_all() {
    assert_eq!(run("duration('1h30m') == duration('90m')"), Ok(true));
    assert!(
        ["1h 30m", "1h30"]
            .iter()
            .all(|text| run(&format!("duration('{text}') > duration('0s')")).is_err())
    );
}

#[test]
fn no_expression_runs_away() {
    let doubling = |seed: &str, step: &str| {
        format!("size([{seed}]{}) > 0", format!(".map(x, {step})").repeat(30))
    };
    for text in [
        "object.spec.numbers.all(a, object.spec.numbers.all(b, a + b >= 0))".into(),
        "object.spec.numbers.exists(a, object.spec.numbers.exists(b, object.absent))".into(),
        "object.spec.numbers.exists(a, object.spec.text - 1 > 0)".into(),
        "object.spec.numbers.all(a, object.spec == object.spec)".into(),
        "object.spec.text.replace('x', object.spec.text) == ''".into(),
        "object.spec.text.split('').size() > 0".into(),
        "object.spec.text.matches('(x{30}){30}y')".into(),
        "[optional.of(object)].all(o, object.spec.numbers.all(n, !has(o.spec.x)))".into(),
        "object.spec.numbers.exists(n, dyn(object.?spec) || false)".into(),
        "object.spec.text.substring(0, 20000).findAll('x.*y|x').size() > 0".into(),
        "object.spec.numbers.exists(n, 'a'.matches('x{999}' + string(n)))".into(),
        "object.spec.numbers.exists(n, 'a'.matches('(x{999}){999}' + string(n)))".into(),
        "'a'.matches(object.spec.text)".into(),
        "sets.equivalent(object.spec.numbers, object.spec.numbers)".into(),
        "object.spec.numbers.all(n, object.spec.numbers.sum() > 0)".into(),
        "object.spec.numbers.all(i, n, object.spec.numbers.indexOf(n) == i)".into(),
        "object.spec.numbers.all(n, quantity('1e999').add(n).asApproximateFloat() > 0)".into(),
        "[url('/' + object.spec.text)].all(u, object.spec.numbers.all(n, u.getPort() == ''))"
            .into(),
        "object.spec.numbers.all(n, object.?spec.optMap(s, true).value())".into(),
        doubling("'xx'", "x + x"),
        doubling("1", "[x, x]"),
    ] {
        assert!(
            run(&text).is_err_and(|problem| problem == "too costly"),
            "{text}: {:?}",
            run(&text)
        );
    }
}

#[test]
fn no_expression_overflows_half_a_thread_s_stack() {
    let shapes = [
        ("(", ")"),
        ("[", "][0]"),
        ("!", ""),
        ("-", ""),
        ("", "+1"),
        ("", " in object.a"),
        ("", ".a"),
        ("", "[0]"),
        ("", ".trim()"),
        ("dyn(", ")"),
        ("{1:", "}"),
        ("true?true:", ""),
        ("[1].all(x,", ")"),
        ("[1].all(i,x,", ")"),
        ("", ".optMap(x,x)"),
    ];
    let nest = move || {
        for (before, after) in shapes {
            let nested = |depth| {
                format!("dyn({}object.a{}) == 1", before.repeat(depth), after.repeat(depth))
            };
            for depth in (1..50).chain([250, 500, 2000, 4000, 20_000]) {
                assert!(depth > 3 || Filter::compile(&nested(depth)).is_ok(), "{}", nested(depth));
                run_on(&testing::object("n/a", 1, ""), &nested(depth), 1000).ok();
            }
        }
    };
    std::thread::Builder::new().stack_size(1 << 20).spawn(nest).unwrap().join().unwrap();
}

#[test]
fn a_suggested_filter_means_what_the_field_selector_would() {
    for (path, equal, value, expected) in [
        ("metadata.namespace", true, "shop", true),
        ("spec.hostNetwork", true, "true", true),
        ("spec.hostNetwork", false, "true", false),
        ("absent.a-b", false, "x\"", true),
        ("spec.absent", true, "", true),
        ("metadata.name", false, "", true),
        (".metadata.labels.a.io/b", true, "x", true),
        ("status.containerStatuses[1].name", true, "proxy", true),
        ("status.containerStatuses[2].name", false, "proxy", true),
    ] {
        let filter = equivalent_filter(path, "", equal, value).unwrap();
        assert_eq!(run(&filter), Ok(expected), "{filter}");
    }
    for path in
        ["spec.containers[*].name", "spec.containers.image", "metadata.foo", "metadata.labels"]
    {
        assert_eq!(equivalent_filter(path, "", true, "x"), None, "{path}");
    }
}

#[test]
fn a_term_rules_out_only_what_the_filter_is_false_on() {
    let values =
        [json!("a"), json!("ab"), json!(1), json!(2), json!(1.0), json!(true), json!(null)];
    let specs =
        values.iter().map(|it| json!({ "v": it })).chain([json!({}), json!([]), json!("a")]);
    let objects =
        specs.map(|spec| json!({ "metadata": { "name": "a" }, "spec": spec }).to_string());
    let objects =
        Vec::from_iter(objects.map(|it| Object::parse(&it, &testing::config_maps()).unwrap()));
    let mut ruled_out = 0;
    for field in ["object.spec.v", "object.?spec['v'].orValue('a')", "dyn(object.spec.?v)"] {
        for term in [
            "F == 'a'",
            "1 == F",
            "F != 1",
            "F < 2",
            "2 < F",
            "F >= 'ab'",
            "F > 1",
            "F <= 1",
            "F in ['b', 1]",
            "F in []",
            "F == true",
            "F.startsWith('ab')",
            "F.endsWith('a')",
            "F.contains('b')",
            "object.absent && F == 2",
            "F == 2 || true",
            "!(F == 2)",
        ] {
            let text = term.replace('F', field);
            let filter = Filter::compile(&text).unwrap();
            for object in objects.iter().filter(|it| filter.rules_out(&Document::new(it.body()))) {
                assert_eq!(
                    run_on(object, &text, 1000),
                    Ok(false),
                    "{text}: {}",
                    object.body().json()
                );
                ruled_out += 1;
            }
        }
    }
    assert!(ruled_out > 30, "{ruled_out}");
}
