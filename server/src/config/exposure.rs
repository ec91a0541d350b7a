//! Decides whether a configuration is safe to listen with.

use super::{Auth, Config};
use crate::net::Address;

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Exposure {
    pub auth: Auth,
    pub warnings: Vec<&'static str>,
}

/// `is_local` says that only this machine can connect.
pub(crate) fn assess(config: &Config, is_local: bool) -> Result<Exposure, String> {
    let is_open = is_local && config.kube_listen.is_none();
    let auth = config.auth.unwrap_or(if is_open { Auth::None } else { Auth::Kubernetes });
    match (&config.kube_listen, &config.tls) {
        (None, _) => {}
        (Some(Address::InProcess), _) => return Err("--kube-listen needs a socket".into()),
        (_, None) => {
            let why = "Kubernetes' clients send no token without TLS";
            return Err(format!("--kube-listen needs --tls-cert and --tls-key, as {why}"));
        }
        _ if auth == Auth::None => return Err("--kube-listen needs --auth kubernetes".into()),
        _ => {}
    }
    if auth == Auth::None && !config.audiences.is_empty() {
        return Err("--audience has no effect without --auth kubernetes".into());
    }
    let mut warnings = Vec::new();
    if !is_local && config.tls.is_none() {
        if !config.allow_plaintext {
            let advice = "give --tls-cert and --tls-key, or --allow-plaintext if something else \
                          encrypts the traffic";
            return Err(format!("refusing to listen on {} without TLS: {advice}", config.listen));
        }
        warnings.push("serving without TLS: tokens and objects cross the network in plaintext");
    }
    if !is_local && auth == Auth::None {
        warnings.push(
            "serving without authorization: whoever can connect reads all that the gateway may",
        );
    }
    Ok(Exposure { auth, warnings })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::net::Tls;

    #[test]
    fn beyond_loopback_each_missing_guard_takes_a_flag_and_warns() {
        let assessed = |is_local, auth, tls: bool, allow_plaintext| {
            let tls = tls.then(|| Tls::new("c", "k"));
            let config = Config { auth, tls, allow_plaintext, ..Config::default() };
            assess(&config, is_local).ok().map(|exposure| (exposure.auth, exposure.warnings.len()))
        };
        assert_eq!(assessed(true, None, false, false), Some((Auth::None, 0)));
        assert_eq!(
            assessed(true, Some(Auth::Kubernetes), false, false),
            Some((Auth::Kubernetes, 0))
        );
        assert_eq!(assessed(false, None, true, false), Some((Auth::Kubernetes, 0)));
        assert_eq!(assessed(false, None, false, false), None);
        assert_eq!(assessed(false, Some(Auth::None), false, false), None);
        assert_eq!(assessed(false, None, false, true), Some((Auth::Kubernetes, 1)));
        assert_eq!(assessed(false, Some(Auth::None), true, false), Some((Auth::None, 1)));
        assert_eq!(assessed(false, Some(Auth::None), false, true), Some((Auth::None, 2)));
    }
}
