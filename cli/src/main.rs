//! The `watchgate` command.

mod arguments;
#[cfg(test)]
mod compatibility;
mod connection;
mod get;
mod kubeconfig;
mod output;
mod print_kubeconfig;
mod reconnect;
mod serve;
mod status;
mod targets;
mod track;
mod units;
mod wait;
mod watch;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use clap::{CommandFactory, Parser, Subcommand, error::ErrorKind};

/// A watch gateway for Kubernetes.
#[derive(Parser)]
#[command(
    name = "watchgate",
    version,
    after_help = "Examples:
  watchgate serve
  watchgate watch pods,deploy -n shop
  watchgate get pods --direct
  watchgate track cm/settings --exec ./reload.sh
  watchgate status --observer shop/web"
)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Serve(serve::Serve),
    Watch(watch::Watch),
    Get(get::Get),
    Wait(wait::Wait),
    Track(track::Track),
    Status(status::Status),
    Kubeconfig(print_kubeconfig::PrintKubeconfig),
    /// Print a shell's completion script
    #[command(after_help = "Examples:
  source <(watchgate completions bash)
  watchgate completions fish > ~/.config/fish/completions/watchgate.fish")]
    #[command(alias = "completion")]
    Completions {
        shell: clap_complete::Shell,
    },
}

fn main() -> ExitCode {
    let arguments = match arguments::parse::<Arguments>() {
        Ok(arguments) => arguments,
        Err(error)
            if error.use_stderr()
                && error.kind() != ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand =>
        {
            output::notice(&arguments::usage_error(&error));
            return ExitCode::from(2);
        }
        Err(help) => help.exit(),
    };
    match run(arguments.command) {
        Err(error) if !is_closed_pipe(&error) => {
            output::notice(&with_filter_as_flag(format!("error: {error:#}{}", hint(&error))));
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

fn run(command: Command) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(async {
        match command {
            Command::Serve(serve) => serve.run().await,
            Command::Watch(watch) => watch.run().await,
            Command::Get(get) => get.run().await,
            Command::Wait(wait) => wait.run().await,
            Command::Track(track) => track.run().await,
            Command::Status(status) => status.run().await,
            Command::Kubeconfig(kubeconfig) => kubeconfig.run(),
            Command::Completions { shell } => completions(shell),
        }
    });
    // A DNS lookup or a credential plugin that hangs must not hold up the exit.
    runtime.shutdown_background();
    result
}

fn completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    // Given a closed pipe directly, the generator would panic.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "watchgate", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

fn hint(error: &anyhow::Error) -> &'static str {
    match error.downcast_ref().map(watchgate_client::Error::reason) {
        Some(watchgate_client::Reason::Unauthenticated) => {
            "; see --kube-credentials and --token-file"
        }
        Some(watchgate_client::Reason::Disconnected) => "; --direct needs no gateway",
        _ => "",
    }
}

/// The gateway suggests a filter for the API's field. Here it has to work in a shell.
fn with_filter_as_flag(message: String) -> String {
    match message.split_once("; use the filter ") {
        Some((cause, filter)) => {
            format!("{cause}; use --filter '{}'", filter.replace('\'', r"'\''"))
        }
        None => message,
    }
}

fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}
