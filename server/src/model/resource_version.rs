//! Resource versions.

use std::{cmp::Ordering, fmt};

use smol_str::SmolStr;

/// Built-in kinds and CRDs use decimal integers of any width. An aggregated server may use
/// anything, and then versions are only equal or not: hence `PartialOrd` without `Ord`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct ResourceVersion(SmolStr);

impl ResourceVersion {
    pub fn new(text: &str) -> Self {
        Self(text.into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn is_numeric(&self) -> bool {
        !self.0.is_empty() && self.0.bytes().all(|b| b.is_ascii_digit())
    }

    /// The number before this one. Never `0`, which a request would read as "any version".
    pub fn previous(&self) -> Option<Self> {
        let number: u64 = self.0.parse().ok().filter(|number| *number > 1)?;
        Some(Self::new(&(number - 1).to_string()))
    }

    /// Orders numbers as numbers, and leaves other versions in the order that they have.
    pub fn sort_key(&self) -> Option<(usize, &str)> {
        self.is_numeric().then(|| (self.0.len(), self.as_str()))
    }

    /// True also when the two cannot be compared.
    pub fn may_precede(&self, other: &Self) -> bool {
        self.partial_cmp(other).is_none_or(Ordering::is_lt)
    }
}

impl PartialOrd for ResourceVersion {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        if self.is_numeric() && other.is_numeric() {
            Some((self.0.len(), &self.0).cmp(&(other.0.len(), &other.0)))
        } else {
            (self == other).then_some(Ordering::Equal)
        }
    }
}

impl fmt::Display for ResourceVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_of_any_width_are_ordered_and_other_text_is_not() {
        let compare =
            |a: &str, b: &str| ResourceVersion::new(a).partial_cmp(&ResourceVersion::new(b));
        assert_eq!(compare("9", "10"), Some(Ordering::Less));
        assert_eq!(compare(&"1".repeat(50), &"9".repeat(49)), Some(Ordering::Greater));
        assert_eq!(compare("abc", "abc"), Some(Ordering::Equal));
        assert_eq!(compare("abc", "abd"), None);
    }
}
