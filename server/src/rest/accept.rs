//! Reads an `Accept` header.

use crate::{
    model::{Content, Encoding},
    service::Format,
};

/// The formats that come before the first unknown one, which the apiserver might choose. `partial`
/// is the kind that stands for metadata in this request.
pub(super) fn formats(accept: &str, partial: &str) -> Vec<Format> {
    let ranges = Vec::from_iter(accept.split(',').map(|range| range.trim_matches(' ')));
    // The apiserver sorts by weight, and puts wildcards last.
    let has_early_wildcard = ranges.iter().rev().skip(1).any(|range| range.contains('*'));
    if has_early_wildcard || accept.split(';').skip(1).any(|it| it.trim_start().starts_with('q')) {
        return Vec::new();
    }
    ranges.into_iter().map_while(|range| format(range, partial)).take(4).collect()
}

fn format(range: &str, partial: &str) -> Option<Format> {
    let (media_type, parameters) = match range.split_once(';') {
        None if range == "*/*" => (Encoding::Json.media_type(), None),
        None => (range, None),
        Some((media_type, parameters)) => (media_type, Some(parameters)),
    };
    let encoding = [Encoding::Json, Encoding::Protobuf]
        .into_iter()
        .find(|it| it.media_type() == media_type)?;
    let Some(parameters) = parameters else {
        return Some(Format { encoding, content: Content::Full });
    };
    let mut parameters = Vec::from_iter(parameters.split(';').map(|it| it.trim_matches(' ')));
    parameters.sort_unstable();
    (parameters == [&*format!("as={partial}"), "g=meta.k8s.io", "v=v1"])
        .then_some(Format { encoding, content: Content::Metadata })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_comes_before_anything_unknown_is_taken() {
        let (protobuf, partial) = (Encoding::Protobuf.media_type(), "as=P;g=meta.k8s.io;v=v1");
        for (accept, expected) in [
            ("*/*".into(), "Json Full"),
            (format!("{protobuf}, */*"), "Protobuf Full,Json Full"),
            (format!("{protobuf};{partial},application/json"), "Protobuf Metadata,Json Full"),
            ("application/json; v=v1;as=P;g=meta.k8s.io".into(), "Json Metadata"),
            (format!("{protobuf},application/yaml,application/json"), "Protobuf Full"),
            ("application/json;as=Table;g=meta.k8s.io;v=v1,application/json".into(), ""),
            (format!("application/json;{partial};stream=watch"), ""),
            ("*/*,application/yaml".into(), ""),
            ("application/json,application/yaml;q=2".into(), ""),
            ("APPLICATION/JSON".into(), ""),
        ] {
            let describe = |it: &Format| format!("{:?} {:?}", it.encoding, it.content);
            let found = Vec::from_iter(formats(&accept, "P").iter().map(describe));
            assert_eq!(found.join(","), expected, "{accept}");
        }
    }
}
