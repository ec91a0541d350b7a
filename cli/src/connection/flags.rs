//! Tells a flag from its variable and its default, which clap's own conflicts cannot.

use clap::{
    ArgMatches, Args, Command, Error, FromArgMatches, error::ErrorKind, parser::ValueSource,
};

/// The flags that make sense only for a gateway in another process.
const GATEWAY_FLAGS: [&str; 9] = [
    "server",
    "certificate_authority",
    "tls_server_name",
    "client_certificate",
    "client_key",
    "token",
    "token_file",
    "service_account",
    "allow_plaintext_token",
];

/// Adds no flags. It refuses `--direct` beside those for a gateway, but not beside their variables.
pub struct GatewayFlags {
    /// One of those flags, or `WATCHGATE_SERVER`, is given.
    pub names_a_gateway: bool,
}

impl FromArgMatches for GatewayFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, Error> {
        let is_typed = |id: &&str| matches.value_source(id) == Some(ValueSource::CommandLine);
        let typed = GATEWAY_FLAGS.into_iter().find(is_typed);
        if let Some(id) = typed.filter(|_| matches.get_flag("direct")) {
            let flag = id.replace('_', "-");
            let message =
                format!("--direct uses only the kubeconfig, so it cannot go with --{flag}");
            return Err(Error::raw(ErrorKind::ArgumentConflict, message));
        }
        let has_variable = matches.value_source("server") == Some(ValueSource::EnvVariable);
        Ok(Self { names_a_gateway: typed.is_some() || has_variable })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), Error> {
        Self::from_arg_matches(matches).map(|updated| *self = updated)
    }
}

impl Args for GatewayFlags {
    fn augment_args(command: Command) -> Command {
        command
    }

    fn augment_args_for_update(command: Command) -> Command {
        command
    }
}
