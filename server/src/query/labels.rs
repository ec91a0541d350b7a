//! Label selectors.

use std::{collections::BTreeSet, fmt, iter::Peekable, sync::Arc};

use smol_str::SmolStr;

use crate::{error::Quoted, model::names};

/// Requirements that must all hold. Sorted, so that equal selectors compare equal.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct LabelSelector(Box<[Requirement]>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Requirement {
    key: SmolStr,
    test: Test,
}

/// Sets are sorted, and shared because they can be large.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Test {
    Present,
    Absent,
    In(Arc<[SmolStr]>),
    NotIn(Arc<[SmolStr]>),
    Above(i64),
    Below(i64),
}

impl LabelSelector {
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut parser = Parser(Tokens(text).peekable());
        let mut requirements = BTreeSet::new();
        if parser.0.peek().is_some() {
            requirements.insert(parser.requirement()?);
        }
        while let Some(token) = parser.0.next() {
            if token != Token::Symbol(",") {
                return Err(unexpected(Some(token), "a comma"));
            }
            requirements.insert(parser.requirement()?);
        }
        Ok(Self(requirements.into_iter().collect()))
    }

    pub fn matches<'a>(&self, label: impl Fn(&str) -> Option<&'a str>) -> bool {
        self.0.iter().all(|Requirement { key, test }| {
            let value = label(key);
            let among = |set: &[SmolStr]| {
                value.is_some_and(|v| set.binary_search_by(|s| s.as_str().cmp(v)).is_ok())
            };
            let number = || value.and_then(|v| v.parse::<i64>().ok());
            match test {
                Test::Present => value.is_some(),
                Test::Absent => value.is_none(),
                Test::In(set) => among(set),
                Test::NotIn(set) => !among(set),
                Test::Above(bound) => number().is_some_and(|n| n > *bound),
                Test::Below(bound) => number().is_some_and(|n| n < *bound),
            }
        })
    }

    pub fn terms(&self) -> usize {
        self.0.len()
    }

    /// The keys that every match has, each with the values that it may have, or none if any will do.
    pub fn required(&self) -> impl Iterator<Item = (&str, &[SmolStr])> {
        self.0.iter().filter_map(|Requirement { key, test }| match test {
            Test::In(set) => Some((key.as_str(), &**set)),
            Test::Present | Test::Above(_) | Test::Below(_) => Some((key.as_str(), &[][..])),
            Test::Absent | Test::NotIn(_) => None,
        })
    }
}

impl fmt::Display for LabelSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let terms = self.0.iter().map(|Requirement { key, test }| match test {
            Test::Present => key.to_string(),
            Test::Absent => format!("!{key}"),
            Test::In(set) => format!("{key} in ({})", set.join(",")),
            Test::NotIn(set) => format!("{key} notin ({})", set.join(",")),
            Test::Above(bound) => format!("{key}>{bound}"),
            Test::Below(bound) => format!("{key}<{bound}"),
        });
        f.write_str(&terms.collect::<Vec<_>>().join(","))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Token<'a> {
    Word(&'a str),
    Symbol(&'a str),
}

struct Tokens<'a>(&'a str);

impl<'a> Iterator for Tokens<'a> {
    type Item = Token<'a>;

    fn next(&mut self) -> Option<Token<'a>> {
        let is_space = |c| " \t\r\n".contains(c);
        let is_symbol = |c| "=!(),<>".contains(c);
        let text = self.0.trim_start_matches(is_space);
        let token;
        if is_symbol(text.chars().next()?) {
            let doubled = text.starts_with("==") || text.starts_with("!=");
            (token, self.0) = text.split_at(if doubled { 2 } else { 1 });
            Some(Token::Symbol(token))
        } else {
            let end = text.find(|c| is_space(c) || is_symbol(c)).unwrap_or(text.len());
            (token, self.0) = text.split_at(end);
            Some(Token::Word(token))
        }
    }
}

struct Parser<'a>(Peekable<Tokens<'a>>);

impl Parser<'_> {
    fn requirement(&mut self) -> Result<Requirement, String> {
        let negated = self.take("!");
        let key = match self.0.next() {
            Some(Token::Word(word)) => valid_key(word)?,
            other => return Err(unexpected(other, "a label key")),
        };
        let test = if negated {
            Test::Absent
        } else if self.at_end_of_term() {
            Test::Present
        } else {
            match self.0.next() {
                Some(Token::Symbol("=" | "==")) => Test::In([self.value()?].into()),
                Some(Token::Symbol("!=")) => Test::NotIn([self.value()?].into()),
                Some(Token::Symbol(">")) => Test::Above(self.number()?),
                Some(Token::Symbol("<")) => Test::Below(self.number()?),
                Some(Token::Word("in")) => Test::In(self.set()?),
                Some(Token::Word("notin")) => Test::NotIn(self.set()?),
                other => return Err(unexpected(other, "one of =, ==, !=, >, <, in, notin")),
            }
        };
        Ok(Requirement { key, test })
    }

    fn value(&mut self) -> Result<SmolStr, String> {
        if self.at_end_of_term() {
            return Ok(SmolStr::default());
        }
        match self.0.next() {
            Some(Token::Word(word)) => valid_value(word),
            other => Err(unexpected(other, "a label value")),
        }
    }

    fn number(&mut self) -> Result<i64, String> {
        let value = self.value()?;
        value.parse().map_err(|_| format!("> and < need a whole number, not {}", Quoted(&value)))
    }

    fn set(&mut self) -> Result<Arc<[SmolStr]>, String> {
        if !self.take("(") {
            return Err(unexpected(self.0.next(), "values in parentheses"));
        }
        let mut values = Vec::new();
        let mut commas_in_a_row = 0_usize;
        loop {
            values.push(match self.0.next_if(|token| matches!(token, Token::Word(_))) {
                Some(Token::Word(word)) => {
                    commas_in_a_row = 0;
                    valid_value(word)?
                }
                _ => SmolStr::default(),
            });
            match self.0.next() {
                Some(Token::Symbol(",")) => commas_in_a_row += 1,
                // The apiserver reads commas in pairs, and wants a value after a pair.
                Some(Token::Symbol(")"))
                    if commas_in_a_row > 0 && commas_in_a_row.is_multiple_of(2) =>
                {
                    return Err("a set cannot end in two commas".into());
                }
                Some(Token::Symbol(")")) => break,
                other => return Err(unexpected(other, "a comma or a closing parenthesis")),
            }
        }
        values.sort_unstable();
        values.dedup();
        Ok(values.into())
    }

    fn take(&mut self, symbol: &str) -> bool {
        self.0.next_if(|token| *token == Token::Symbol(symbol)).is_some()
    }

    fn at_end_of_term(&mut self) -> bool {
        matches!(self.0.peek(), None | Some(Token::Symbol(",")))
    }
}

const WORD_RULE: &str =
    "at most 63 letters, digits, '-', '_' and '.', with a letter or digit at both ends";

fn valid_key(key: &str) -> Result<SmolStr, String> {
    let valid = match key.split_once('/') {
        Some((prefix, name)) => names::is_dns_subdomain(prefix) && names::is_label_word(name),
        None => names::is_label_word(key),
    };
    valid.then(|| key.into()).ok_or_else(|| {
        format!(
            "{} is not a label key: after an optional lowercase DNS name and '/', use {WORD_RULE}",
            Quoted(key)
        )
    })
}

fn valid_value(value: &str) -> Result<SmolStr, String> {
    names::is_label_word(value)
        .then(|| value.into())
        .ok_or_else(|| format!("{} is not a label value: use {WORD_RULE}", Quoted(value)))
}

fn unexpected(found: Option<Token<'_>>, expected: impl fmt::Display) -> String {
    match found {
        Some(Token::Word(text) | Token::Symbol(text)) => {
            format!("expected {expected}, found {}", Quoted(text))
        }
        None => format!("expected {expected} at the end"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_selector_are_equal() {
        assert_eq!(LabelSelector::parse("b in (y,x), a==1"), LabelSelector::parse("a=1,b in(x,y)"));
    }

    #[test]
    fn only_a_negation_can_match_without_its_key() {
        let selector = LabelSelector::parse("a=1,b in (4,3,4),c!=5,d,!e,f>1").unwrap();
        let required = selector.required().map(|(key, values)| format!("{key}{values:?}"));
        assert_eq!(String::from_iter(required), r#"a["1"]b["3", "4"]d[]f[]"#);
    }

    #[test]
    fn errors_say_what_was_expected() {
        let error = |text| LabelSelector::parse(text).unwrap_err();
        assert_eq!(error("a=1,"), "expected a label key at the end");
        assert_eq!(error("a=1 && b=2"), r#"expected a comma, found "&&""#);
        assert_eq!(error("a>1.5"), r#"> and < need a whole number, not "1.5""#);
    }
}
