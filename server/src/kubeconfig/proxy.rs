//! Chooses a proxy by Go's rules, which differ from curl's and from kube's.

use std::{env, net::IpAddr};

use http::Uri;
use ipnet::IpNet;

use super::{uses_tls, with_scheme};

/// The kubeconfig's `proxy_url` applies whatever the variables say.
pub(super) fn choose(proxy_url: Option<&str>, server: &Uri) -> Result<Option<Uri>, String> {
    let name = if uses_tls(server) { "HTTPS_PROXY" } else { "HTTP_PROXY" };
    let (source, url) = match (proxy_url, variable(name)) {
        (Some(url), _) => ("proxy-url", url.to_owned()),
        (None, Some(url)) if !is_exempt(server, &variable("NO_PROXY").unwrap_or_default()) => {
            (name, url)
        }
        _ => return Ok(None),
    };
    // The URL may hold a password, so the error does not quote it.
    with_scheme(&url).map(Some).map_err(|error| format!("{source} is not a URL: {error}"))
}

fn variable(name: &str) -> Option<String> {
    let spellings = [name.to_owned(), name.to_lowercase()];
    spellings.into_iter().filter_map(|name| env::var(name).ok()).find(|value| !value.is_empty())
}

fn is_exempt(server: &Uri, no_proxy: &str) -> bool {
    let host = server.host().unwrap_or_default().to_lowercase();
    let port = server.port_u16().unwrap_or(if uses_tls(server) { 443 } else { 80 });
    host == "localhost"
        || ip_address(&host).is_some_and(|ip| ip.is_loopback())
        || no_proxy.to_lowercase().split(',').any(|entry| matches(entry.trim(), &host, port))
}

/// An entry is `*`, a CIDR range, or an address or a domain with an optional port.
fn matches(entry: &str, host: &str, port: u16) -> bool {
    let ip = ip_address(host);
    if let Ok(range) = entry.parse::<IpNet>() {
        return ip.is_some_and(|ip| range.contains(&ip));
    }
    let pattern = match entry.rsplit_once(':').filter(|_| ip_address(entry).is_none()) {
        Some((_, wanted)) if !wanted.is_empty() && wanted != port.to_string() => return false,
        Some((pattern, _)) => pattern,
        None => entry,
    };
    match (ip, pattern.strip_prefix("*.").or(pattern.strip_prefix('.'))) {
        _ if entry == "*" => true,
        (Some(_), _) => ip == ip_address(pattern),
        (None, Some(parent)) => host.ends_with(&format!(".{parent}")),
        (None, None) => {
            !pattern.is_empty() && (host == pattern || host.ends_with(&format!(".{pattern}")))
        }
    }
}

fn ip_address(host: &str) -> Option<IpAddr> {
    let bare = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
    bare.parse().ok().map(|ip: IpAddr| ip.to_canonical())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_exempts_what_go_exempts() {
        for (server, exempting, others) in [
            (
                "https://API.corp.test",
                &["*", "a, CORP.test ,", ".corp.test", "*.test", "api.corp.test:443"][..],
                &["", ",", "orp.test", ".api.corp.test", "corp.test:80", "*corp.test", ":443"][..],
            ),
            (
                "https://192.0.2.1:6443",
                &["*", "192.0.2.1", "192.0.2.1:6443", "192.0.2.9/24", "bad/entry,192.0.2.1"],
                &["192.0.2.1:443", "2.1", "192.0.2.*", "192.0.3.0/24", "::/0"],
            ),
            (
                "http://[2001:db8::1]",
                &["2001:db8:0::1", "[2001:db8::1]:80", "2001:db8::/32"],
                &["[2001:db8::1]:443", "2001:db8::2"],
            ),
            ("https://localhost:6443", &[""], &[]),
            ("https://127.0.0.2", &[""], &[]),
            ("https://[::1]", &[""], &[]),
        ] {
            let server = server.parse().unwrap();
            exempting.iter().for_each(|list| assert!(is_exempt(&server, list), "{server} {list}"));
            others.iter().for_each(|list| assert!(!is_exempt(&server, list), "{server} {list}"));
        }
    }
}
