//! Runs a kubeconfig's credential plugin.
//!
//! kube can do that too, but it runs the plugin three times for each client, then for every request
//! in a token's last minute, and never for an expired certificate.

use std::{
    io::{self, IsTerminal},
    process::Stdio,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use jiff::Timestamp;
use kube::config::{AuthInfo, ExecConfig, ExecInteractiveMode};
use serde::Deserialize;
use serde_json::json;
use tokio::process::Command;
use tower::BoxError;

#[derive(Deserialize)]
struct ExecCredential {
    status: ExecCredentialStatus,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ExecCredentialStatus {
    expiration_timestamp: Option<String>,
    token: Option<String>,
    client_certificate_data: Option<String>,
    client_key_data: Option<String>,
}

/// Writes the plugin's credentials into `user`, and returns when they expire.
pub(super) async fn run(
    plugin: &ExecConfig,
    user: &mut AuthInfo,
) -> Result<Option<Timestamp>, BoxError> {
    let program = plugin.command.as_deref().ok_or("the credential plugin has no command")?;
    let failed = |problem: String| format!("the credential plugin {program:?} {problem}");
    let output = command(program, plugin).spawn().map_err(|error| {
        let hint = plugin.install_hint.as_deref().unwrap_or_default();
        failed(format!("cannot be run: {error} {hint}").trim_end().into())
    })?;
    let output = output.wait_with_output().await?;
    if !output.status.success() {
        return Err(failed(format!("failed with {}", output.status)).into());
    }
    // Like client-go, this accepts YAML. The parser's own message may quote the credentials.
    let ExecCredential { status } = serde_saphyr::from_slice(&output.stdout)
        .map_err(|_| failed("printed no ExecCredential with a status".into()))?;
    user.token = status.token.filter(|token| !token.is_empty()).map(Into::into);
    match status.client_certificate_data.zip(status.client_key_data) {
        Some((certificate, key)) if !certificate.is_empty() => {
            user.client_certificate_data = Some(STANDARD.encode(certificate + "\n"));
            user.client_key_data = Some(STANDARD.encode(key + "\n").into());
        }
        _ if user.token.is_some() => {}
        _ => return Err(failed("gave neither a token nor a certificate and key".into()).into()),
    }
    let expiry = status.expiration_timestamp.map(|time| time.parse()).transpose();
    Ok(expiry.map_err(|error| failed(format!("gave a bad expirationTimestamp: {error}")))?)
}

fn command(program: &str, plugin: &ExecConfig) -> Command {
    let mut command = Command::new(program);
    command.args(plugin.args.iter().flatten()).stdout(Stdio::piped()).kill_on_drop(true);
    command.envs(plugin.env.iter().flatten().filter_map(|variable| {
        Some((variable.get("name")?, variable.get("value").map_or("", String::as_str)))
    }));
    for name in plugin.drop_env.iter().flatten() {
        command.env_remove(name);
    }
    let interactive =
        plugin.interactive_mode != Some(ExecInteractiveMode::Never) && io::stdin().is_terminal();
    command.stdin(if interactive { Stdio::inherit() } else { Stdio::null() });
    let mut spec = json!({ "interactive": interactive });
    if plugin.provide_cluster_info {
        spec["cluster"] = json!(plugin.cluster);
    }
    let info = json!({ "apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec });
    command.env("KUBERNETES_EXEC_INFO", info.to_string());
    command
}
