//! Paths into an object, as kubectl writes them.

use std::fmt;

use crate::{error::Quoted, model::Step};

const MAX_STEPS: usize = 32;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Path(pub(super) Vec<Step>);

impl Path {
    pub fn parse(text: &str) -> Result<Self, String> {
        let trimmed = text.trim();
        let braced = trimmed.strip_prefix('{').and_then(|inner| inner.strip_suffix('}'));
        let bare = braced.unwrap_or(trimmed).trim();
        let bare =
            bare.strip_prefix('$').filter(|rest| rest.starts_with(['.', '['])).unwrap_or(bare);
        steps(bare).map(Self).map_err(|problem| format!("{} {problem}", Quoted(text)))
    }
}

fn steps(mut rest: &str) -> Result<Vec<Step>, &'static str> {
    let mut steps = Vec::new();
    while steps.is_empty() || !rest.is_empty() {
        let undotted = rest.strip_prefix('.');
        let step;
        (step, rest) = match undotted.unwrap_or(rest).strip_prefix('[') {
            Some(inside) => bracketed(inside.trim_start())?,
            None if undotted.is_some() || steps.is_empty() => named(undotted.unwrap_or(rest))?,
            None => return Err("needs '.' or '[' after ']'"),
        };
        steps.push(step);
        if steps.len() > MAX_STEPS {
            return Err("has more than 32 steps");
        }
    }
    Ok(steps)
}

fn named(text: &str) -> Result<(Step, &str), &'static str> {
    let (name, rest) = unescape_until(text, |c| c.is_whitespace() || ".[]{},".contains(c))?;
    match (&text[..text.len() - rest.len()], rest.chars().next()) {
        (_, Some(',')) => Err("is several paths; list each by itself"),
        (_, Some(c)) if c != '.' && c != '[' => {
            Err("has a space or a stray bracket; write such a key as ['KEY']")
        }
        ("", _) => Err("has an empty step; write a path such as status.phase"),
        ("*", _) => Ok((Step::Every, rest)),
        _ => Ok((Step::Member(name), rest)),
    }
}

fn bracketed(text: &str) -> Result<(Step, &str), &'static str> {
    const UNCLOSED: &str = "has an unclosed bracket or quote";
    if let Some(quote) = text.chars().next().filter(|c| matches!(c, '\'' | '"')) {
        let (name, rest) = unescape_until(&text[1..], |c| c == quote)?;
        let rest = rest.strip_prefix(quote).and_then(|rest| rest.trim_start().strip_prefix(']'));
        return Ok((Step::Member(name), rest.ok_or(UNCLOSED)?));
    }
    let (inside, rest) = text.split_once(']').ok_or(UNCLOSED)?;
    let problem = "takes only *, a number from 0 or a quoted key in brackets";
    let step = match inside.trim_end() {
        "*" | "" | ":" => Step::Every,
        index => Step::Item(index.parse().map_err(|_| problem)?),
    };
    Ok((step, rest))
}

fn unescape_until(text: &str, ends: impl Fn(char) -> bool) -> Result<(String, &str), &'static str> {
    let (mut plain, mut chars) = (String::new(), text.char_indices());
    while let Some((at, c)) = chars.next() {
        match c {
            '\\' => plain.push(chars.next().ok_or("ends in a backslash")?.1),
            _ if ends(c) => return Ok((plain, &text[at..])),
            _ => plain.push(c),
        }
    }
    Ok((plain, ""))
}

/// One spelling for each path, which parses back to it.
impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|step| match step {
            Step::Member(name)
                if !name.is_empty() && name.bytes().all(|b| b.is_ascii_alphanumeric()) =>
            {
                write!(f, ".{name}")
            }
            Step::Member(name) => {
                write!(f, "['{}']", name.replace('\\', r"\\").replace('\'', r"\'"))
            }
            Step::Item(index) => write!(f, "[{index}]"),
            Step::Every => write!(f, "[*]"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kubectl_s_forms_mean_the_same() {
        let plain = ["a.b", ".a.b", " {.a.b} ", "$.a.b", "['a'].b"];
        for (texts, expected) in [
            (&plain[..], ".a.b"),
            (&["a[*].b", "a[].b", "a.*.b", "a[:].b", "a.[ * ].b"], ".a[*].b"),
            (&["m['a.b/c']", r#"m["a.b/c"]"#, r"m.a\.b/c", r"m['a\.b/c']"], ".m['a.b/c']"),
            (&["a[0][12]"], ".a[0][12]"),
            (&[r"a.\*", "a['*']"], ".a['*']"),
        ] {
            texts.iter().for_each(|text| {
                assert_eq!(Path::parse(text).unwrap().to_string(), expected, "{text}")
            });
        }
        let unfinished = ["", ".", "a.", "a..b", "a[", "a['b]", "a\\", "{a"];
        for bad in unfinished.into_iter().chain(["a[-1]", "a[?(@.b)]", "a[0]b", "a,b", "a b"]) {
            assert!(Path::parse(bad).is_err(), "{bad}");
        }
    }
}
