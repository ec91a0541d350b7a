//! Command lines that worked with the last release must still parse.

#[path = "../../compatibility/released.rs"]
mod released;

use std::collections::BTreeSet;

use clap::{Arg, ArgAction, Command, CommandFactory};

#[test]
fn released_commands_flags_and_variables_remain() {
    let mut command = crate::Arguments::command().disable_help_subcommand(true);
    command.build();
    released::assert_kept("command-line.txt", &BTreeSet::from_iter(describe(&command)));
}

/// A line for each thing that a user can rely on. A rename that keeps an alias loses no line.
fn describe(command: &Command) -> Vec<String> {
    let required = command.get_arguments().filter(|arg| arg.is_required_set());
    let mut lines = vec![format!("(required arguments: {})", required.count())];
    for arg in command.get_arguments() {
        let usages = usages(arg);
        for spelling in spellings(arg) {
            lines.extend(usages.iter().map(|usage| format!("{spelling}{usage}")));
        }
    }
    for subcommand in command.get_subcommands() {
        for name in subcommand.get_all_aliases().chain([subcommand.get_name()]) {
            lines.extend(describe(subcommand).iter().map(|line| format!("{name} {line}")));
        }
    }
    lines
}

fn spellings(arg: &Arg) -> Vec<String> {
    let longs = arg.get_all_aliases().into_iter().flatten().chain(arg.get_long());
    let shorts = arg.get_all_short_aliases().into_iter().flatten().chain(arg.get_short());
    (longs.map(|long| format!("--{long}")))
        .chain(shorts.map(|short| format!("-{short}")))
        .chain(arg.get_index().map(|index| format!("argument {index}")))
        .collect()
}

fn usages(arg: &Arg) -> Vec<String> {
    let count = arg.get_num_args().unwrap_or_default();
    let forms = [
        ("", count.min_values() == 0),
        (" VALUE", count.takes_values()),
        (" VALUE...", count.max_values() > 1),
        (" (repeated)", matches!(arg.get_action(), ArgAction::Append | ArgAction::Count)),
    ];
    let choices = arg.get_possible_values();
    let choices = choices.iter().flat_map(|choice| choice.get_name_and_aliases());
    (forms.into_iter().filter(|(_, is_allowed)| *is_allowed).map(|(form, _)| form.to_owned()))
        .chain(choices.map(|choice| format!(" {choice}")))
        .chain(arg.get_value_delimiter().map(|delimiter| format!(" VALUE{delimiter}VALUE")))
        .chain(arg.get_env().map(|variable| format!(" from ${}", variable.display())))
        .collect()
}
