//! The namespaces of a query.

use std::{collections::BTreeSet, fmt};

use smol_str::SmolStr;

use super::LabelSelector;
use crate::{error::Quoted, model::names};

/// Each may need an informer and a review of its own.
const MAX_LISTED: usize = 1000;

/// More than one namespace, but not all.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) enum Namespaces {
    Listed(BTreeSet<SmolStr>),
    /// Those whose Namespace object matches.
    Selected(LabelSelector),
}

impl fmt::Display for Namespaces {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Listed(names) => f.write_str(&Vec::from_iter(names.iter().cloned()).join(",")),
            Self::Selected(selector) => selector.fmt(f),
        }
    }
}

/// Names with commas between. None means all.
pub(crate) fn parse_list(text: &str) -> Result<BTreeSet<SmolStr>, String> {
    if matches!(text, "" | "*") {
        return Ok(BTreeSet::new());
    }
    if text.split(',').count() > MAX_LISTED {
        return Err(format!("lists more than {MAX_LISTED} namespaces; use a namespace_selector"));
    }
    let name = |name: &str| match if text.contains(',') { name.trim() } else { name } {
        name if names::is_dns_label(name) => Ok(name.into()),
        name => Err(format!(
            "{} is not a namespace: use at most 63 lowercase letters, digits and inner '-'",
            Quoted(name)
        )),
    };
    text.split(',').map(name).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_has_one_spelling_and_never_means_all_by_mistake() {
        let parsed = |text| parse_list(text).map(|names| Namespaces::Listed(names).to_string());
        assert_eq!(parsed("web, shop,web").as_deref(), Ok("shop,web"));
        for bad in [",", "shop,", "shop,*", "shop web", " ", &"a,".repeat(MAX_LISTED + 1)] {
            assert!(parsed(bad).is_err(), "{bad}");
        }
    }
}
