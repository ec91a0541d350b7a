//! Chooses among a kubeconfig's credentials as client-go does, where kube would choose otherwise.

use std::path::Path;

use secrecy::ExposeSecret;

/// A config with only the credentials to present. A password is never among them.
pub(crate) fn credentials(kubeconfig: &kube::Config) -> kube::Config {
    let mut user = kubeconfig.auth_info.clone();
    (user.username, user.password) = (None, None);
    for secret in [&mut user.token, &mut user.client_key_data] {
        secret.take_if(|secret| secret.expose_secret().is_empty());
    }
    for text in [&mut user.client_certificate_data, &mut user.impersonate] {
        text.take_if(|text| text.is_empty());
    }
    // kube resolves an empty path to the kubeconfig's folder, with a slash at its end.
    for path in [&mut user.token_file, &mut user.client_certificate, &mut user.client_key] {
        path.take_if(|path| path.is_empty() || path.ends_with('/'));
    }
    // A token file overrides a token, which stands in if the file is missing.
    user.token_file.take_if(|path| user.token.is_some() && !Path::new(path).exists());
    if user.client_certificate.is_some() || user.client_certificate_data.is_some() {
        user.exec = None;
    } else {
        (user.client_key, user.client_key_data) = (None, None);
    }
    let mut config = kube::Config::new(kubeconfig.cluster_url.clone());
    // The gateway has a CA of its own, so neither the apiserver's nor the system's are loaded.
    (config.auth_info, config.root_cert) = (user, Some(Vec::new()));
    config
}
