//! A recursive-descent parser of paths. Its errors are phrases that follow the quoted input.

use std::str::FromStr;

use serde_json::{Number, Value};
use strum::IntoEnumIterator;

use super::{
    Error,
    syntax::{Operand, Operator, Path, Predicate, Step},
};
use crate::error::Quoted;

pub(crate) const MAX_STEPS: usize = 32;
/// Of one path, with the steps and operands in its unions and filters.
const MAX_TERMS: usize = 256;
/// Of filters, parentheses and ranges.
const MAX_DEPTH: usize = 8;

const UNCLOSED: &str = "has an unclosed bracket or quote";
const EMPTY_STEP: &str = "has an empty step; write a path such as status.phase";

pub(super) type Parsed<T> = Result<T, &'static str>;

impl FromStr for Path {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let trimmed = text.trim();
        let braced = trimmed.strip_prefix('{').and_then(|inner| inner.strip_suffix('}'));
        let path = Parser::new(braced.unwrap_or(trimmed).trim()).relaxed_path();
        path.map_err(|problem| Error(format!("{} {problem}", Quoted(text))))
    }
}

/// Splits a text that holds paths at each `separator` that is neither escaped nor within brackets
/// or braces.
pub fn split(text: &str, separator: char) -> Vec<&str> {
    let (mut depth, mut quote, mut escaped) = (0_usize, None, false);
    let separates = move |c| {
        match c {
            _ if escaped => escaped = false,
            '\\' => escaped = true,
            _ if quote.is_some() => quote = quote.filter(|quote| *quote != c),
            '\'' | '"' if depth > 0 => quote = Some(c),
            '[' | '{' => depth += 1,
            ']' | '}' => depth = depth.saturating_sub(1),
            _ => return c == separator && depth == 0,
        }
        false
    };
    text.split(separates).collect()
}

pub(super) struct Parser<'a> {
    pub rest: &'a str,
    depth: usize,
    terms: usize,
    in_filter: bool,
}

impl<'a> Parser<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { rest: text, depth: 0, terms: 0, in_filter: false }
    }

    /// Skips white space, and then `token` if it comes next.
    pub fn eat(&mut self, token: &str) -> bool {
        self.rest = self.rest.trim_start();
        self.rest.strip_prefix(token).map(|rest| self.rest = rest).is_some()
    }

    /// Like `eat`, unless `word` only begins a longer name.
    pub fn eat_word(&mut self, word: &str) -> bool {
        let rest = self.rest.trim_start().strip_prefix(word);
        rest.is_some_and(|rest| self.is_end_of_name(rest)) && self.eat(word)
    }

    pub fn nested<T>(&mut self, parse: impl FnOnce(&mut Self) -> Parsed<T>) -> Parsed<T> {
        if self.depth == MAX_DEPTH {
            return Err("has more than 8 levels of nesting");
        }
        self.depth += 1;
        let parsed = parse(self);
        self.depth -= 1;
        parsed
    }

    fn count_term(&mut self) -> Parsed<()> {
        self.terms += 1;
        if self.terms > MAX_TERMS { Err("has more than 256 terms") } else { Ok(()) }
    }

    fn is_end_of_name(&self, rest: &str) -> bool {
        rest.chars().next().is_none_or(|c| {
            c.is_whitespace() || ".[]{},".contains(c) || self.in_filter && "!<>=()&|".contains(c)
        })
    }

    /// All of the input, as a path that may begin with a bare name.
    fn relaxed_path(&mut self) -> Parsed<Path> {
        if ['\'', '"'].iter().any(|q| self.rest.starts_with(*q) && self.rest.ends_with(*q)) {
            return Err("is quoted text; write a path such as status.phase");
        }
        if self.rest.starts_with("range ") {
            return Err("is the start of a range; write a path such as status.phase");
        }
        let path = match self.path()? {
            Some(path) => path,
            None => self.name().and_then(|first| self.steps(vec![first]))?,
        };
        match self.rest.chars().next() {
            None => Ok(path),
            Some(',') => Err("is several paths; list each by itself"),
            Some(_) => Err("has a space or a stray character; write such a key as ['KEY']"),
        }
    }

    /// `None` if no path starts here. As in kubectl, both `$` and `@` are the current value.
    pub fn path(&mut self) -> Parsed<Option<Path>> {
        if !self.in_filter {
            self.terms = 0;
        }
        let has_root = self.eat_word("$") || self.eat_word("@");
        self.rest = self.rest.trim_start();
        let is_lone_dot = |rest: &&str| self.is_end_of_name(rest) && !rest.starts_with(['.', '[']);
        if let Some(rest) = self.rest.strip_prefix('.').filter(is_lone_dot) {
            self.rest = rest;
            return Ok(Some(Path(Vec::new())));
        }
        (has_root || self.rest.starts_with(['.', '['])).then(|| self.steps(Vec::new())).transpose()
    }

    fn steps(&mut self, mut steps: Vec<Step>) -> Parsed<Path> {
        loop {
            if self.eat("..") {
                if steps.last() == Some(&Step::Descendants) {
                    return Err(EMPTY_STEP);
                }
                steps.push(Step::Descendants);
                if !self.is_end_of_name(self.rest) {
                    steps.push(self.name()?);
                }
            } else if self.eat("[") || self.eat(".[") {
                steps.push(self.brackets()?);
            } else if self.eat(".") {
                steps.push(self.name()?);
            } else {
                return Ok(Path(steps));
            }
            if steps.len() > MAX_STEPS {
                return Err("has more than 32 steps");
            }
        }
    }

    fn next_char(&mut self) -> Option<char> {
        let mut chars = self.rest.chars();
        let next = chars.next();
        self.rest = chars.as_str();
        next
    }

    fn take_while(&mut self, belongs: impl Fn(char) -> bool) -> &'a str {
        let taken;
        (taken, self.rest) =
            self.rest.split_at(self.rest.find(|c| !belongs(c)).unwrap_or(self.rest.len()));
        taken
    }

    fn name(&mut self) -> Parsed<Step> {
        self.count_term()?;
        let (start, mut name) = (self.rest, String::new());
        while !self.is_end_of_name(self.rest) {
            let c = self.next_char().filter(|c| *c != '\\').or_else(|| self.next_char());
            name.push(c.ok_or("ends in a backslash")?);
        }
        match &start[..start.len() - self.rest.len()] {
            "" => Err(EMPTY_STEP),
            "*" => Ok(Step::Every),
            call if call.ends_with("()") => Err("has a function, and there are none"),
            _ => Ok(Step::Member(name)),
        }
    }

    /// What follows `[`.
    fn brackets(&mut self) -> Parsed<Step> {
        let (step, expected) = if self.eat("?") {
            (self.filter()?, "has a filter that is not like [?(@.type==\"Ready\")]")
        } else {
            let union = self.separated(",", Self::selector, Step::Union)?;
            (union, "takes only *, a number, a slice, a quoted key or a filter in brackets")
        };
        match self.eat("]") {
            true => Ok(step),
            false if self.rest.is_empty() => Err(UNCLOSED),
            false => Err(expected),
        }
    }

    /// One part, or several that `combine` makes one.
    fn separated<T>(
        &mut self,
        separator: &str,
        part: fn(&mut Self) -> Parsed<T>,
        combine: fn(Vec<T>) -> T,
    ) -> Parsed<T> {
        let mut parts = vec![part(self)?];
        while self.eat(separator) {
            parts.push(part(self)?);
        }
        Ok(<[T; 1]>::try_from(parts).map_or_else(combine, |[only]| only))
    }

    fn selector(&mut self) -> Parsed<Step> {
        self.count_term()?;
        if self.eat("*") {
            return Ok(Step::Every);
        }
        if let Some(quote) = self.opening_quote() {
            return self.key(quote);
        }
        let start = self.index()?;
        if !self.eat(":") {
            return Ok(start.map_or(Step::EmptyBrackets, Step::Item));
        }
        let end = self.index()?;
        let stride = if self.eat(":") { self.index()? } else { None };
        if (start, end, stride) == (None, None, None) {
            return Ok(Step::Every);
        }
        let stride = usize::try_from(stride.unwrap_or(1)).ok().filter(|stride| *stride > 0);
        Ok(Step::Slice {
            start,
            end,
            stride: stride.ok_or("has a slice whose step is not above 0")?,
        })
    }

    fn index(&mut self) -> Parsed<Option<i128>> {
        self.rest = self.rest.trim_start();
        let digits = self.take_while(|c| c.is_ascii_digit() || "+-".contains(c));
        let index = (!digits.is_empty()).then(|| digits.parse()).transpose();
        index.map_err(|_| "has an index that is not a whole number")
    }

    fn opening_quote(&mut self) -> Option<char> {
        [("'", '\''), ("\"", '"')].into_iter().find_map(|(text, c)| self.eat(text).then_some(c))
    }

    /// A quoted key, in which a backslash makes the next character plain.
    fn key(&mut self, quote: char) -> Parsed<Step> {
        let (mut name, mut dotted) = (String::new(), false);
        loop {
            match self.next_char().ok_or(UNCLOSED)? {
                '\\' => name.push(self.next_char().ok_or(UNCLOSED)?),
                c if c == quote => break,
                c => {
                    dotted |= c == '.';
                    name.push(c);
                }
            }
        }
        Ok(if dotted { Step::Dotted(name) } else { Step::Member(name) })
    }

    fn filter(&mut self) -> Parsed<Step> {
        self.count_term()?;
        let outer = std::mem::replace(&mut self.in_filter, true);
        let predicate = self.nested(Self::any);
        self.in_filter = outer;
        Ok(Step::Filter(predicate?.into()))
    }

    fn any(&mut self) -> Parsed<Predicate> {
        let all = |parser: &mut Self| parser.separated("&&", Self::negation, Predicate::All);
        self.separated("||", all, Predicate::Any)
    }

    fn negation(&mut self) -> Parsed<Predicate> {
        if self.eat("!") {
            Ok(Predicate::Not(self.comparison()?.into()))
        } else {
            self.comparison()
        }
    }

    fn comparison(&mut self) -> Parsed<Predicate> {
        const MALFORMED: &str = "has a filter that does not compare with ==, !=, <, <=, > or >=";
        if self.eat("(") {
            let inner = self.nested(Self::any)?;
            return if self.eat(")") { Ok(inner) } else { Err(MALFORMED) };
        }
        let left = self.operand()?;
        match (left, Operator::iter().find(|operator| self.eat(operator.into()))) {
            (left, Some(operator)) => Ok(Predicate::Compare(left, operator, self.operand()?)),
            (Operand::Path(path), None) => Ok(Predicate::Exists(path)),
            (Operand::Literal(_), None) => Err(MALFORMED),
        }
    }

    pub fn operand(&mut self) -> Parsed<Operand> {
        if self.in_filter {
            self.count_term()?;
        }
        match self.path()? {
            Some(path) => Ok(Operand::Path(path)),
            None => self.literal().map(Operand::Literal),
        }
    }

    fn literal(&mut self) -> Parsed<Value> {
        if let Some(quote) = self.opening_quote() {
            return self.string(quote).map(Value::String);
        }
        let word = self.take_while(|c| c.is_alphanumeric() || "+-.".contains(c));
        let literal = match word {
            "true" | "false" => Some(Value::Bool(word == "true")),
            "null" => Some(Value::Null),
            _ => (word.parse::<i64>().ok().map(Number::from))
                .or_else(|| Number::from_f64(word.parse().ok()?))
                .map(Value::Number),
        };
        literal.ok_or("needs a path that starts with a dot, quoted text or a number")
    }

    /// Quoted text, with Go's escapes.
    fn string(&mut self, quote: char) -> Parsed<String> {
        const BAD_ESCAPE: &str = "has an invalid escape in quoted text";
        let mut bytes = Vec::new();
        loop {
            bytes.extend(self.take_while(|c| c != quote && c != '\\').bytes());
            if self.next_char().ok_or(UNCLOSED)? == quote {
                return String::from_utf8(bytes).map_err(|_| BAD_ESCAPE);
            }
            self.escape(&mut bytes).ok_or(BAD_ESCAPE)?;
        }
    }

    /// Appends what the text after a backslash stands for.
    fn escape(&mut self, bytes: &mut Vec<u8>) -> Option<()> {
        match self.next_char()? {
            c @ ('u' | 'U') => {
                let c = char::from_u32(self.digits(if c == 'u' { 4 } else { 8 }, 16)?)?;
                bytes.extend(c.to_string().bytes());
            }
            'x' => bytes.push(self.digits(2, 16)?.try_into().ok()?),
            c @ '0'..='3' => {
                bytes.push((c.to_digit(8)? * 64 + self.digits(2, 8)?).try_into().ok()?)
            }
            c => bytes.push(b"\x07\x08\x0c\n\r\t\x0b\\'\""[r#"abfnrtv\'""#.find(c)?]),
        }
        Some(())
    }

    fn digits(&mut self, count: usize, radix: u32) -> Option<u32> {
        (0..count).try_fold(0, |sum, _| Some(sum * radix + self.next_char()?.to_digit(radix)?))
    }
}
