//! Kubernetes' URL library. It follows Go's `net/url`, which keeps a URL as it was written. The `url`
//! crate follows browsers: it drops a default port, rewrites hosts and paths, and refuses `/path`.

use std::{collections::HashMap, net::Ipv6Addr};

use cel::common::{
    types::{CelMap, CelMapKey},
    value::Val,
};
use percent_encoding::{percent_decode_str, percent_encode_byte};

use super::{Library, Output, meter};

// The punctuation that each part may have unescaped.
const IN_USER: &str = "-._~!$&'()*+,;=:@%";
const IN_HOST: &str = "-._~!$&'()*+,;=:[]<>\"%";
const IN_PATH: &str = "-._~!$&'()*+,;=:@[]/%";
/// What is left unescaped when a path has to be escaped anew.
const IN_ESCAPED_PATH: &str = "-._~$&+,;=:@/";

pub(super) const FUNCTIONS: Library = functions! {
    "url(string) URL" => |text: &str| Url::parse(text),
    "isURL(string) bool" => |text: &str| Url::split(text, false).is_some(),
    "URL.getScheme() string" => |url: &Url| url.scheme.as_str(),
    "URL.getHost() string" => |url: &Url| url.host.as_str(),
    "URL.getHostname() string" => |url: &Url| split_port(&url.host).0.trim_matches(['[', ']']),
    "URL.getPort() string" => |url: &Url| split_port(&url.host).1,
    "URL.getEscapedPath() string" => |url: &Url| url.escaped_path(),
    "URL.getQuery() map<list<string>>" => |url: &Url| url.query(),
};

#[derive(Clone, Debug, Default, PartialEq)]
pub(in crate::query::filter) struct Url {
    scheme: String,
    /// The user, or all of a URL without a path, such as `mailto:a@b`. Only equality looks at it.
    opaque: String,
    host: String,
    path: String,
    query: String,
    fragment: String,
}

impl Url {
    /// Kubernetes checks the text as the target of an HTTP request, and then reads it as a link.
    fn parse(text: &str) -> Option<Self> {
        Self::split(text, false)?;
        let (text, fragment) = text.split_once('#').unwrap_or((text, ""));
        let url = Self { fragment: fragment.into(), ..Self::split(text, true)? };
        has_valid_escapes(fragment).then_some(url)
    }

    /// Only in a link does `//` start a host without a scheme before it.
    fn split(text: &str, is_link: bool) -> Option<Self> {
        meter::charge_units(text.len() / 8)?;
        if text.contains(|c: char| c.is_ascii_control()) {
            return None;
        }
        let is_scheme = |scheme: &str| {
            scheme.starts_with(|c: char| c.is_ascii_alphabetic()) && consists_of(scheme, "+-.")
        };
        let (scheme, rest) =
            text.split_once(':').filter(|it| is_scheme(it.0)).unwrap_or(("", text));
        let (mut path, query) = rest.split_once('?').unwrap_or((rest, ""));
        let mut url =
            Self { scheme: scheme.to_lowercase(), query: query.into(), ..Self::default() };
        if !path.starts_with('/') && text != "*" {
            return (!scheme.is_empty()).then(|| Self { opaque: path.into(), ..url });
        }
        if let Some(rest) = path.strip_prefix("//")
            && (!scheme.is_empty() || (is_link && !rest.starts_with('/')))
        {
            let authority;
            (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
            let (user, host) = authority.rsplit_once('@').unwrap_or(("", authority));
            if !consists_of(user, IN_USER) || !has_valid_escapes(user) || !is_host(host) {
                return None;
            }
            url.opaque = user.into();
            url.host = percent_decode_str(host).decode_utf8_lossy().into();
        }
        has_valid_escapes(path).then(|| Self { path: path.into(), ..url })
    }

    fn escaped_path(&self) -> Option<String> {
        meter::charge_units(self.path.len() / 8)?;
        if consists_of(&self.path, IN_PATH) {
            return Some(self.path.clone());
        }
        let mut escaped = String::new();
        for byte in percent_decode_str(&self.path) {
            match is_among(byte, IN_ESCAPED_PATH) {
                true => escaped.push(byte.into()),
                false => escaped.push_str(percent_encode_byte(byte)),
            }
        }
        Some(escaped)
    }

    /// Leaves out the pairs that are malformed.
    fn query(&self) -> Option<Box<dyn Val>> {
        meter::charge_units(self.query.len())?;
        let pairs = self.query.split('&').filter(|it| !it.contains(';') && has_valid_escapes(it));
        let mut lists = HashMap::<String, Vec<String>>::new();
        for (key, value) in pairs.flat_map(|pair| form_urlencoded::parse(pair.as_bytes())) {
            lists.entry(key.into()).or_default().push(value.into());
        }
        let entries =
            lists.into_iter().map(|(key, it)| Some((CelMapKey::from(key), it.into_val()?)));
        Some(Box::new(CelMap::from(entries.collect::<Option<HashMap<_, _>>>()?)))
    }

    pub(super) fn bytes(&self) -> usize {
        let Self { scheme, opaque, host, path, query, fragment } = self;
        [scheme, opaque, host, path, query, fragment].iter().map(|part| part.len()).sum()
    }
}

fn is_among(byte: u8, punctuation: &str) -> bool {
    byte.is_ascii_alphanumeric() || punctuation.as_bytes().contains(&byte)
}

fn consists_of(text: &str, punctuation: &str) -> bool {
    text.bytes().all(|byte| is_among(byte, punctuation))
}

fn has_valid_escapes(text: &str) -> bool {
    let is_hex = |digits: &[u8]| digits.iter().all(u8::is_ascii_hexdigit);
    text.split('%').skip(1).all(|rest| rest.as_bytes().get(..2).is_some_and(is_hex))
}

fn split_port(host: &str) -> (&str, &str) {
    let split = host.rsplit_once(':');
    split.filter(|(_, port)| port.bytes().all(|byte| byte.is_ascii_digit())).unwrap_or((host, ""))
}

fn is_host(host: &str) -> bool {
    let (name, _) = split_port(host);
    let has_valid_form = match name.strip_prefix('[').map(|rest| rest.strip_suffix(']')) {
        Some(address) => address
            .and_then(|address| address.split("%25").next())
            .is_some_and(|address| address.parse::<Ipv6Addr>().is_ok()),
        None => name != host || !host.contains(':'),
    };
    // Of the ASCII characters, only `%` itself may be escaped.
    let may_be_escaped = |rest: &str| rest.starts_with("25") || rest >= "8";
    has_valid_form
        && host.bytes().all(|byte| !byte.is_ascii() || is_among(byte, IN_HOST))
        && has_valid_escapes(host)
        && host.split('%').skip(1).all(may_be_escaped)
}
