//! Reads a request as the apiserver would, and refuses any that could be read in two ways.

use std::{collections::HashMap, time::Duration};

use http::{HeaderMap, HeaderValue, Method, Request, header};
use jiff::SignedDuration;

use super::accept;
use crate::{
    error::PassReason::{self, Parameter, Path},
    model::{ResourceVersion, names},
    service::{Format, RestRequest, Rpc, Semantics},
};

/// A limit from this up is a pager's, which takes all objects anyway. client-go and kube use it.
const PAGE_SIZE: u64 = 500;
const GET_PARAMETERS: [&str; 2] = ["resourceVersion", "timeout"];
const LIST_PARAMETERS: [&str; 11] = [
    "allowWatchBookmarks",
    "continue",
    "fieldSelector",
    "labelSelector",
    "limit",
    "resourceVersion",
    "resourceVersionMatch",
    "sendInitialEvents",
    "timeout",
    "timeoutSeconds",
    "watch",
];

/// A get, a list or a watch that the cache may be able to answer.
pub(crate) struct Parsed {
    pub rpc: Rpc,
    pub request: RestRequest,
    pub authorization: HeaderValue,
    /// What the request keeps of its URL and headers.
    pub bytes: usize,
    pub watch: WatchOptions,
}

#[derive(Default)]
pub(crate) struct WatchOptions {
    pub timeout: Option<Duration>,
    pub allows_bookmarks: bool,
    /// With a bookmark. The apiserver does so for any watch that has them, asked or not.
    pub marks_initial_events_end: bool,
}

impl Parsed {
    pub fn of(http: &Request<impl http_body::Body>) -> Result<Self, PassReason> {
        let headers = http.headers();
        if headers.contains_key(header::UPGRADE) {
            return Err(PassReason::Upgrade);
        }
        if http.method() != Method::GET || !http.body().is_end_stream() {
            return Err(PassReason::Method);
        }
        if headers.keys().any(|name| name.as_str().starts_with("impersonate-")) {
            return Err(PassReason::Impersonation);
        }
        let mut request = target(http.uri().path()).ok_or(Path)?;
        let known = if request.name.is_empty() { &LIST_PARAMETERS[..] } else { &GET_PARAMETERS };
        let parameters =
            Parameters::parse(http.uri().query().unwrap_or_default(), known).ok_or(Parameter)?;
        let rpc = match parameters.flag("watch")? {
            Some(true) => Rpc::RestWatch,
            _ if request.name.is_empty() => Rpc::RestList,
            _ => Rpc::RestGet,
        };
        request.formats = formats(headers, rpc).ok_or(PassReason::MediaType)?;
        let watch = parameters.apply(rpc, &mut request)?;
        let authorization = bearer(headers).ok_or(PassReason::Unauthenticated)?.clone();
        Ok(Self { rpc, request, authorization, bytes: head_bytes(http), watch })
    }
}

pub(super) fn head_bytes<B>(request: &Request<B>) -> usize {
    let headers = request.headers().iter().map(|(name, value)| name.as_str().len() + value.len());
    request.uri().path_and_query().map_or(0, |target| target.as_str().len())
        + headers.sum::<usize>()
}

/// For a request that is passed, however it is spelled.
pub(super) fn is_watch<B>(request: &Request<B>) -> bool {
    let mut parameters =
        form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes());
    let watch = parameters.find(|(name, _)| name == "watch");
    request.method() == Method::GET
        && watch.is_some_and(|(_, it)| it != "0" && !it.eq_ignore_ascii_case("false"))
}

/// The apiserver takes only the first header, and only one space in it.
pub(super) fn bearer(headers: &HeaderMap) -> Option<&HeaderValue> {
    let value = headers.get(header::AUTHORIZATION)?;
    let (scheme, token) = value.to_str().ok()?.split_once(' ')?;
    let is_token = !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic());
    (scheme.eq_ignore_ascii_case("bearer") && is_token).then_some(value)
}

fn formats(headers: &HeaderMap, rpc: Rpc) -> Option<Vec<Format>> {
    let accept = headers.get(header::ACCEPT).map_or(Some("*/*"), |value| value.to_str().ok())?;
    let partial =
        if rpc == Rpc::RestList { "PartialObjectMetadataList" } else { "PartialObjectMetadata" };
    Some(accept::formats(accept, partial)).filter(|formats| !formats.is_empty())
}

/// `None` unless the path is the one canonical spelling of a collection or an object.
fn target(path: &str) -> Option<RestRequest> {
    let segments = Vec::from_iter(path.strip_prefix('/')?.splitn(8, '/'));
    let is_plain = |segment: &&str| {
        let is_safe = |byte: u8| byte.is_ascii_alphanumeric() || b"-._:".contains(&byte);
        !matches!(*segment, "" | "." | "..") && segment.bytes().all(is_safe)
    };
    let (group, version, rest) = match Some(&*segments).filter(|it| it.iter().all(is_plain))? {
        ["api", version, rest @ ..] => ("", *version, rest),
        ["apis", group, version, rest @ ..] => (*group, *version, rest),
        _ => return None,
    };
    let (namespace, plural, name) = match *rest {
        // The apiserver reads these as verbs, and as subresources of a Namespace.
        ["watch" | "proxy", ..] | ["namespaces", _, "status" | "finalize", ..] => return None,
        ["namespaces", namespace, plural] => (namespace, plural, ""),
        ["namespaces", namespace, plural, name] => (namespace, plural, name),
        [plural] => ("", plural, ""),
        [plural, name] => ("", plural, name),
        _ => return None,
    };
    (namespace.is_empty() || names::is_dns_label(namespace)).then(|| {
        let [group, version, plural, namespace, name] =
            [group, version, plural, namespace, name].map(String::from);
        RestRequest { group, version, plural, namespace, name, ..RestRequest::default() }
    })
}

struct Parameters(HashMap<&'static str, String>);

impl Parameters {
    /// `None` if one is unknown or repeated, or if Go would drop it.
    fn parse(query: &str, known: &[&'static str]) -> Option<Self> {
        let is_escape =
            |rest: &str| rest.get(..2).is_some_and(|it| it.bytes().all(|b| b.is_ascii_hexdigit()));
        if query.contains(';') || !query.split('%').skip(1).all(is_escape) {
            return None;
        }
        let mut parameters = HashMap::new();
        for (name, value) in form_urlencoded::parse(query.as_bytes()) {
            let name = *known.iter().find(|known| **known == name)?;
            if value.contains(char::REPLACEMENT_CHARACTER)
                || parameters.insert(name, value.into()).is_some()
            {
                return None;
            }
        }
        Some(Self(parameters))
    }

    /// Fills in the request, and returns the options of a watch.
    fn apply(&self, rpc: Rpc, request: &mut RestRequest) -> Result<WatchOptions, PassReason> {
        request.label_selector = self.text("labelSelector").into();
        request.field_selector = self.text("fieldSelector").into();
        // Which of several names is authorized depends on how they are spelled.
        if request.field_selector.matches("metadata.name=").count() > 1 {
            return Err(PassReason::Selector);
        }
        if !self.text("continue").is_empty() {
            return Err(PassReason::Paging);
        }
        let seconds = Duration::from_secs(self.number("timeoutSeconds")?);
        let (limit, allows_bookmarks) =
            (self.number("limit")?, self.flag("allowWatchBookmarks")? == Some(true));
        let is_watch_list = match self.flag("sendInitialEvents")? {
            None => false,
            Some(true) if rpc == Rpc::RestWatch && allows_bookmarks => true,
            Some(_) => return Err(Parameter),
        };
        request.semantics = self.semantics(rpc, limit, is_watch_list)?;
        let watch = WatchOptions {
            timeout: Some(seconds).filter(|it| !it.is_zero()),
            allows_bookmarks,
            marks_initial_events_end: allows_bookmarks
                && !matches!(request.semantics, Semantics::After(_)),
        };
        let timeout = self.timeout()?.into_iter().chain(watch.timeout).min();
        // A read needs time left for the apiserver to answer it instead.
        request.max_wait = timeout.map(|it| if rpc == Rpc::RestWatch { it } else { it / 2 });
        Ok(watch)
    }

    fn semantics(
        &self,
        rpc: Rpc,
        limit: u64,
        is_watch_list: bool,
    ) -> Result<Semantics, PassReason> {
        let version = self.text("resourceVersion");
        let is_not_older = match self.text("resourceVersionMatch") {
            "" => false,
            "NotOlderThan" => true,
            _ => return Err(Parameter),
        };
        let is_valid = match rpc {
            Rpc::RestWatch => is_not_older == is_watch_list,
            _ => !is_not_older || !version.is_empty(),
        };
        if !is_valid || !(version.is_empty() || decimal(version).is_some()) {
            return Err(Parameter);
        }
        match (version, rpc) {
            ("", Rpc::RestGet) => Err(PassReason::ConsistentGet),
            // The apiserver ignores a limit here.
            ("0", _) => Ok(Semantics::Any),
            (_, Rpc::RestList) if (1..PAGE_SIZE).contains(&limit) => Err(PassReason::Paging),
            ("", _) => Ok(Semantics::MostRecent),
            (_, Rpc::RestWatch) if !is_not_older => {
                Ok(Semantics::After(ResourceVersion::new(version)))
            }
            // With a limit, the version is an exact one.
            (_, Rpc::RestList) if limit > 0 && !is_not_older => Err(PassReason::Paging),
            _ => Ok(Semantics::NotOlderThan(ResourceVersion::new(version))),
        }
    }

    fn text(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }

    /// The apiserver reads all other values as true, even `no`.
    fn flag(&self, name: &str) -> Result<Option<bool>, PassReason> {
        let flag = |text: &String| match &*text.to_ascii_lowercase() {
            "true" | "1" => Ok(true),
            "false" | "0" => Ok(false),
            _ => Err(Parameter),
        };
        self.0.get(name).map(flag).transpose()
    }

    /// A larger number overflows a duration of the apiserver's.
    fn number(&self, name: &str) -> Result<u64, PassReason> {
        let number = self.0.get(name).map_or(Some(0), |text| decimal(text));
        number.filter(|it| *it <= u32::MAX.into()).ok_or(Parameter)
    }

    /// As client-go writes it, such as `7m31s`.
    fn timeout(&self) -> Result<Option<Duration>, PassReason> {
        let Some(text) = self.0.get("timeout") else { return Ok(None) };
        let is_go =
            text.len() < 16 && text.bytes().all(|b| b.is_ascii_digit() || b"hms.".contains(&b));
        let timeout =
            text.parse::<SignedDuration>().ok().filter(|it| is_go && it.as_hours() < 1 << 20);
        Ok(Some(timeout.ok_or(Parameter)?.unsigned_abs()).filter(|it| !it.is_zero()))
    }
}

/// Without a sign or leading zeros, and within Go's `int64`.
fn decimal(text: &str) -> Option<u64> {
    text.parse::<i64>().ok().filter(|number| number.to_string() == text)?.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(target: &str) -> String {
        let request = Request::get(target).header(header::AUTHORIZATION, "Bearer t");
        match Parsed::of(&request.body(String::new()).unwrap()) {
            Err(reason) => format!("{reason:?}"),
            Ok(Parsed { rpc, request: it, .. }) => {
                let semantics = format!("{:?}", it.semantics)
                    .replace("ResourceVersion", "")
                    .replace(['(', ')', '"'], "");
                format!(
                    "{rpc:?} {}/{}/{}/{} {semantics}",
                    it.group, it.plural, it.namespace, it.name
                )
            }
        }
    }

    #[test]
    fn only_a_canonical_path_is_read() {
        assert_eq!(
            parsed("/apis/apps/v1/namespaces/n/deployments"),
            "RestList apps/deployments/n/ MostRecent"
        );
        assert_eq!(parsed("/api/v1/namespaces/n?resourceVersion=0"), "RestGet /namespaces//n Any");
        for path in "/ /api/v1 /apis/apps/v1 /api/v1/pods/ /api/v1//pods //api/v1/pods /api/v1/./pods /api/v1/%70ods \
            /api/v1/namespaces/n/../pods /api/v1/namespaces/a,b/pods /api/v1/namespaces/A/pods /api/v1/pods;a \
            /api/v1/namespaces/n%2Fpods /api/v1/watch/pods /api/v1/namespaces/n/status /api/v1/nodes/a/proxy \
            /api/v1/namespaces/n/pods/a/log /apis/apps/v1/namespaces/n/deployments/a/scale".split(' ')
        {
            assert_eq!(parsed(path), "Path", "{path}");
        }
    }

    #[test]
    fn parameters_mean_what_they_do_to_the_apiserver() {
        let watch_list = "watch=1&sendInitialEvents=true&resourceVersionMatch=NotOlderThan";
        for (query, expected) in [
            ("&watch=True&resourceVersion=7&timeout=5m1s", "RestWatch /pods// After7"),
            (
                &format!("{watch_list}&allowWatchBookmarks=true&resourceVersion=7"),
                "RestWatch /pods// NotOlderThan7",
            ),
            ("watch=false&limit=500&continue=&resourceVersion=", "RestList /pods// MostRecent"),
            ("limit=5&resourceVersion=0", "RestList /pods// Any"),
            ("limit=500&resourceVersion=7", "Paging"),
            ("limit=499", "Paging"),
            ("continue=a", "Paging"),
            ("fieldSelector=metadata.name%3Da,metadata.name==b", "Selector"),
            (watch_list, "Parameter"),
        ] {
            assert_eq!(parsed(&format!("/api/v1/pods?{query}")), expected, "{query}");
        }
        for query in "watch=no watch watch=1&watch=1 watch=1;limit=1 pretty=true labelSelector=%zz labelSelector=%ff \
            limit=-1 limit= limit=01 resourceVersion=a resourceVersion=%2B7 resourceVersionMatch=NotOlderThan \
            resourceVersion=7&resourceVersionMatch=Exact sendInitialEvents=true timeout=1 timeout=1d \
            watch=1&resourceVersion=7&resourceVersionMatch=NotOlderThan timeoutSeconds=9999999999".split(' ')
        {
            assert_eq!(parsed(&format!("/api/v1/pods?{query}")), "Parameter", "{query}");
        }
    }
}
