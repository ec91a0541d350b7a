//! Field selectors.

use std::{collections::BTreeSet, fmt};

use smol_str::SmolStr;

use crate::{error::Quoted, model::Field};

/// Terms that must all hold, with their fields still as the caller wrote them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct FieldSelector(pub Box<[FieldTerm<SmolStr>]>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct FieldTerm<F = Field> {
    pub field: F,
    pub equal: bool,
    pub value: SmolStr,
}

impl fmt::Display for FieldTerm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let field = match &self.field {
            Field::Either(first, _) => first,
            other => other.path().unwrap_or_default(),
        };
        let operator = if self.equal { "=" } else { "!=" };
        write!(f, "{field}{operator}{}", serde_json::Value::from(self.value.as_str()))
    }
}

impl FieldSelector {
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut escaped = false;
        let terms = text.split(|c| {
            let separates = c == ',' && !escaped;
            escaped = c == '\\' && !escaped;
            separates
        });
        let mut parsed = BTreeSet::new();
        for term in terms.filter(|term| !term.is_empty()) {
            let term = parse_term(term)?;
            // The apiserver drops a bare operator.
            if !(term.field.is_empty() && term.value.is_empty()) {
                parsed.insert(term);
            }
        }
        Ok(Self(parsed.into_iter().collect()))
    }
}

fn parse_term(term: &str) -> Result<FieldTerm<SmolStr>, String> {
    let Some((left, right)) = term.split_once('=') else {
        return Err(format!("{} needs the form FIELD=VALUE or FIELD!=VALUE", Quoted(term)));
    };
    let (field, equal, value) = match left.strip_suffix('!') {
        Some(field) => (field, false, right),
        None => (left, true, right.strip_prefix('=').unwrap_or(right)),
    };
    Ok(FieldTerm { field: field.into(), equal, value: unescape(value)? })
}

fn unescape(value: &str) -> Result<SmolStr, String> {
    let problem =
        || format!(r"in the value {}, write \\, \, and \= for \, ',' and =", Quoted(value));
    let mut plain = String::with_capacity(value.len());
    let mut chars = value.chars();
    while let Some(c) = chars.next() {
        plain.push(match c {
            '\\' => chars.next().filter(|c| r"\,=".contains(*c)).ok_or_else(problem)?,
            '=' | ',' => return Err(problem()),
            other => other,
        });
    }
    Ok(plain.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn terms_split_at_unescaped_commas_and_their_first_operator() {
        let FieldSelector(terms) = FieldSelector::parse(r"a=x\,y\=z,,b!=\\,c==!").unwrap();
        let terms: Vec<_> = terms.iter().map(|t| (&*t.field, t.equal, &*t.value)).collect();
        assert_eq!(terms, [("a", true, "x,y=z"), ("b", false, r"\"), ("c", true, "!")]);
    }
}
