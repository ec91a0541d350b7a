//! Reads the command line with kubectl's leniency.

use std::{env, ffi::OsString};

use clap::{Arg, Command, Parser};

pub fn parse<P: Parser>() -> Result<P, clap::Error> {
    // Manifests often set a variable to nothing, and mean that it is unset.
    let is_empty =
        |arg: &Arg| arg.get_env().and_then(env::var_os).is_some_and(|value| value.is_empty());
    let command = P::command().mut_subcommands(|sub| {
        sub.mut_args(|arg| if is_empty(&arg) { arg.env(None) } else { arg })
    });
    let words = command_first(join_namespaces(env::args_os()), &command);
    P::from_arg_matches(&command.try_get_matches_from(words)?)
}

/// A shell splits `-n shop, web` in three, which would make `web` the name of an object.
fn join_namespaces(mut words: impl Iterator<Item = OsString>) -> Vec<OsString> {
    let is_flag = |word: &str| matches!(word, "-n" | "--namespace");
    let (mut joined, mut in_list) = (Vec::<OsString>::new(), false);
    for word in words.by_ref() {
        let text = word.to_string_lossy().into_owned();
        let previous = joined.last().map(|last| last.to_string_lossy()).unwrap_or_default();
        let continues = text.starts_with(',') || previous.ends_with(',') && !text.starts_with('-');
        if in_list && continues {
            joined.last_mut().into_iter().for_each(|list| list.push(&word));
            continue;
        }
        in_list = is_flag(&previous)
            || !is_flag(&text) && (text.starts_with("-n") || text.starts_with("--namespace="));
        joined.push(word);
        // The rest is not ours to change.
        if text == "--" || text.starts_with("--exec") {
            break;
        }
    }
    joined.extend(words);
    joined
}

/// Turns `-n shop get pods` into `get -n shop pods`.
fn command_first(mut words: Vec<OsString>, command: &Command) -> Vec<OsString> {
    let takes_value = |word: &OsString| {
        let is_named = |arg: &Arg| {
            let names = [
                arg.get_short().map(|short| format!("-{short}")),
                arg.get_long().map(|long| format!("--{long}")),
            ];
            names.into_iter().flatten().any(|name| *word == *name)
        };
        command
            .get_subcommands()
            .flat_map(Command::get_arguments)
            .any(|arg| is_named(arg) && arg.get_action().takes_values())
    };
    let starts_with_flag =
        words.get(1).is_some_and(|word| word.as_encoded_bytes().starts_with(b"-"));
    let found = (2..words.len())
        .find(|at| command.find_subcommand(&words[*at]).is_some() && !takes_value(&words[at - 1]));
    if let Some(at) = found.filter(|_| starts_with_flag) {
        words[1..=at].rotate_right(1);
    }
    words
}

/// clap's message and tip on one line, without the usage text.
pub fn usage_error(error: &clap::Error) -> String {
    let text = error.render().to_string();
    let is_message =
        |part: &&str| !part.starts_with("Usage:") && !part.starts_with("For more information");
    let parts = text.split("\n\n").take_while(is_message);
    parts
        .map(|part| part.split_whitespace().collect::<Vec<_>>().join(" "))
        .collect::<Vec<_>>()
        .join("; ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_list_of_namespaces_is_joined() {
        for (typed, meant) in [
            ("-n a, b , c get cm d", "-n a,b,c get cm d"),
            ("get cm --namespace=a, b -nc, -A", "get cm --namespace=a,b -nc, -A"),
            ("track cm/a --exec echo -n a, b", "track cm/a --exec echo -n a, b"),
        ] {
            assert_eq!(join_namespaces(typed.split(' ').map(Into::into)).join(" ".as_ref()), meant);
        }
    }
}
