//! `matches`, and Kubernetes' regex library. `meter` replaces each pattern by a compiled one.

use std::sync::Arc;

use regex_lite::{Regex, RegexBuilder};

use super::{Library, meter};
use crate::error::Quoted;

/// Matching keeps a position for each group in each state of the pattern.
const MAX_MATCHING_BYTES: usize = 4 << 20;

pub(super) const FUNCTIONS: Library = functions! {
    "#compile(string) Pattern" => |text: &str| Pattern::computed(text),
    "matches(string, Pattern) bool" => |text: &str, pattern: &Arc<Pattern>| pattern.matches(text),
    "string.matches(Pattern) bool" => |text: &str, pattern: &Arc<Pattern>| pattern.matches(text),
    "string.find(Pattern) string" => |text: &str, pattern: &Arc<Pattern>|
        pattern.find_all(text, 1)?.pop().unwrap_or_default(),
    "string.findAll(Pattern) list<string>" => |text: &str, pattern: &Arc<Pattern>|
        pattern.find_all(text, usize::MAX),
    "string.findAll(Pattern, int) list<string>" => |text: &str, pattern: &Arc<Pattern>, limit: i64|
        pattern.find_all(text, limit.try_into().unwrap_or(usize::MAX)),
};

#[derive(Debug)]
pub(in crate::query::filter) struct Pattern {
    regex: Regex,
    /// A size that it fits in.
    pub size: usize,
}

impl Pattern {
    /// For all of a filter's literal patterns together, and for each computed one.
    pub const MAX_BYTES: usize = 128 << 10;

    pub fn compile(text: &str, max_bytes: usize) -> Result<Arc<Self>, String> {
        let refuse = |why: &str| Err(format!("cannot use the pattern {}: {why}", Quoted(text)));
        let mut size = max_bytes.min(256);
        loop {
            match RegexBuilder::new(text).size_limit(size).build() {
                Ok(regex) if regex.captures_len() * size > MAX_MATCHING_BYTES => {
                    return refuse("it has too many groups that capture");
                }
                Ok(regex) => return Ok(Arc::new(Self { regex, size })),
                Err(_) if size < max_bytes => size = max_bytes.min(size * 2),
                Err(error) => return refuse(&error.to_string()),
            }
        }
    }

    fn computed(text: &str) -> Option<Arc<Self>> {
        // It may be parsed once for each size that is tried.
        meter::charge_units(text.len() * 4)?;
        let pattern = Self::compile(text, Self::MAX_BYTES).ok();
        let bytes = |it: &Self| it.size * (4 + it.regex.captures_len());
        meter::charge(pattern.as_deref().map_or(Self::MAX_BYTES * 4, bytes))?;
        pattern
    }

    /// The time of a search is the text's length times the compiled pattern's.
    fn charge_search(&self, text_len: usize) -> Option<()> {
        meter::charge((text_len + 8).saturating_mul(self.size / 4))
    }

    fn matches(&self, text: &str) -> Option<bool> {
        self.charge_search(text.len()).map(|()| self.regex.is_match(text))
    }

    fn find_all<'a>(&self, text: &'a str, limit: usize) -> Option<Vec<&'a str>> {
        let (mut matches, mut found, mut end) = (self.regex.find_iter(text), Vec::new(), 0);
        while found.len() < limit {
            // Each search may read all the rest, however early its match ends.
            self.charge_search(text.len() - end)?;
            let Some(next) = matches.next() else { break };
            found.push(next.as_str());
            end = next.end();
        }
        Some(found)
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.regex.as_str() == other.regex.as_str()
    }
}
