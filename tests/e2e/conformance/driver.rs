//! Runs every SDK's driver side by side, and holds what each has reported.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    path::Path,
    process::Stdio,
};

use futures::future::join_all;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdout, Command},
};

use crate::support::*;

/// Each driver's name and command.
pub type Programs = Vec<(&'static str, Command)>;

/// The drivers of the SDKs in this checkout, which know every command.
pub fn programs() -> Programs {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let mut python = command(root.join(".tools/python/bin/python"));
    python.arg(root.join("sdk/python/tests/conformance_driver.py"));
    vec![
        ("Rust", command(env!("CARGO_BIN_EXE_conformance-driver")).into()),
        ("Go", command(root.join(".tools/bin/go-conformance")).into()),
        ("Python", python.into()),
    ]
}

/// The drivers of the last release, which know only the commands that it had.
fn released_programs() -> Programs {
    let tools = Path::new(env!("CARGO_MANIFEST_DIR")).join("../.tools");
    let (mut python, sdk) = (command(tools.join("python/bin/python")), tools.join("released/sdk"));
    python.env("PYTHONPATH", sdk.join("python/src"));
    python.arg(sdk.join("python/tests/conformance_driver.py"));
    vec![("released Go", command(sdk.join("go/driver")).into()), ("released Python", python.into())]
}

/// What was reported under one id.
#[derive(Default)]
struct Reported {
    objects: BTreeMap<String, Value>,
    unread: VecDeque<String>,
}

pub struct Driver {
    pub language: &'static str,
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
    reported: HashMap<String, Reported>,
}

impl Driver {
    pub async fn send(&mut self, command: &Value) {
        if command["op"] == "reconcile" {
            // Each reconcile reads its objects anew.
            let id = command["id"].as_str().unwrap();
            self.reported.entry(id.into()).or_default().objects.clear();
        }
        let input = self.child.stdin.as_mut().unwrap();
        input.write_all(format!("{command}\n").as_bytes()).await.unwrap();
    }

    /// Takes in one line, which must keep its id's events well-formed.
    async fn read(&mut self) {
        let line = self
            .lines
            .next_line()
            .await
            .unwrap()
            .unwrap_or_else(|| panic!("the {} driver exited", self.language));
        let mut event: Value = serde_json::from_str(&line).unwrap();
        let (object, text) =
            (event["object"].take(), |key: &str| event[key].as_str().unwrap_or_default());
        let Reported { objects, unread } = self.reported.entry(text("id").into()).or_default();
        let name = object["metadata"]["name"].as_str().unwrap_or_default();
        let detail = match text("type") {
            "HEALTH" => &event["healthy"].to_string(),
            "ERROR" if text("reason") == "UNDECODABLE" => text("message"),
            _ => text("cause"),
        };
        let described =
            [&text("type").to_lowercase(), text("state"), text("reason"), detail, name].join(" ");
        let described = Vec::from_iter(described.split_whitespace()).join(" ");
        let is_successor =
            |old: Value| old["metadata"]["uid"] == object["metadata"]["uid"] && old != object;
        let well_formed = match text("type") {
            "ADDED" => objects.insert(key_of(&object), object.clone()).is_none(),
            "MODIFIED" => objects.insert(key_of(&object), object.clone()).is_some_and(is_successor),
            "DELETED" => objects.remove(&key_of(&object)).is_some(),
            _ => true,
        };
        assert!(well_formed, "{} reported `{described}` out of turn", self.language);
        unread.push_back(described);
    }

    /// The events before the first whose description has this prefix.
    pub async fn until(&mut self, id: &str, start: &str) -> Vec<String> {
        self.until_all(id, &[start]).await
    }

    /// The other events, until there has been one for each of these prefixes, in any order.
    async fn until_all(&mut self, id: &str, starts: &[&str]) -> Vec<String> {
        let (mut missing, mut before) = (starts.to_vec(), Vec::new());
        let reading = async {
            while !missing.is_empty() {
                match self.reported.entry(id.into()).or_default().unread.pop_front() {
                    Some(described) => {
                        match missing.iter().position(|start| described.starts_with(start)) {
                            Some(index) => drop(missing.remove(index)),
                            None => before.push(described),
                        }
                    }
                    None => self.read().await,
                }
            }
        };
        let in_time = tokio::time::timeout(std::time::Duration::from_secs(90), reading).await;
        assert!(
            in_time.is_ok(),
            "{} reported no {missing:?} for {id}, only {before:?}",
            self.language
        );
        before
    }
}

pub struct Drivers(pub Vec<Driver>);

impl Drivers {
    /// The SDKs of this checkout, and the released ones.
    pub async fn connect(settings: Value) -> Self {
        Self::connect_with(programs().into_iter().chain(released_programs()).collect(), settings)
            .await
    }

    pub async fn connect_with(mut programs: Programs, mut settings: Value) -> Self {
        if let Ok(only) = std::env::var("CONFORMANCE_SDK") {
            programs.retain(|(language, _)| *language == only);
            assert!(!programs.is_empty(), "CONFORMANCE_SDK: no driver is named {only:?}");
        }
        let start = |(language, mut program): (_, Command)| {
            let spawned =
                program.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn();
            let mut child = spawned.unwrap_or_else(|error| {
                panic!("no {language} driver: run `make programs`: {error}")
            });
            Driver {
                language,
                lines: BufReader::new(child.stdout.take().unwrap()).lines(),
                child,
                reported: HashMap::new(),
            }
        };
        let mut drivers = Self(programs.into_iter().map(start).collect());
        settings["op"] = "connect".into();
        drivers.send(settings).await;
        drivers
    }

    pub async fn send(&mut self, command: Value) {
        for driver in &mut self.0 {
            driver.send(&command).await;
        }
    }

    /// Runs an operation under its own name as the id.
    pub async fn start(&mut self, operation: &str, query: &Value) {
        self.send(json!({ "op": operation, "id": operation, "query": query, "waitForKind": true }))
            .await;
    }

    pub async fn until(&mut self, id: &str, start: &str) {
        join_all(self.0.iter_mut().map(|driver| driver.until(id, start))).await;
    }

    /// Waits for an event for each of these prefixes, in any order.
    pub async fn until_all(&mut self, id: &str, starts: &[&str]) {
        join_all(self.0.iter_mut().map(|driver| driver.until_all(id, starts))).await;
    }

    /// Asserts that the next events, conditions aside, have these prefixes, in any order.
    pub async fn expect(&mut self, id: &str, starts: &[&str]) {
        for driver in &mut self.0 {
            let mut others = driver.until_all(id, starts).await;
            others.retain(|described| !described.starts_with("condition"));
            assert!(others.is_empty(), "{} also reported {others:?} for {id}", driver.language);
        }
    }

    /// Asserts the changes, in any order, before the first event whose description has this prefix.
    pub async fn expect_until(&mut self, id: &str, start: &str, expected: &[&str]) {
        let mut expected = expected.to_vec();
        expected.sort();
        for driver in &mut self.0 {
            let mut described = driver.until(id, start).await;
            described.retain(|described| !described.starts_with("condition"));
            described.sort();
            assert_eq!(described, expected, "{} for {id}", driver.language);
        }
    }

    pub fn assert_holds(&self, id: &str, truth: &BTreeMap<String, Value>) {
        for driver in &self.0 {
            let held = &driver.reported[id].objects;
            assert!(
                held == truth,
                "{} differs from the apiserver for {id}: it has {:?}",
                driver.language,
                held.keys()
            );
        }
    }

    pub async fn finish(self) {
        for Driver { language, mut child, lines: _open, .. } in self.0 {
            drop(child.stdin.take());
            assert!(soon(child.wait()).await.unwrap().success(), "{language} did not exit cleanly");
        }
    }
}
