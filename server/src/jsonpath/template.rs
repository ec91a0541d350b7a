//! Templates: text, with paths and ranges in braces.

use std::{borrow::Cow, str::FromStr};

use serde_json::Value;

use super::{
    Error, Search,
    find::DEFAULT_BUDGET,
    parse::{Parsed, Parser},
    syntax::{Operand, Path},
    text,
};
use crate::error::Quoted;

/// What `kubectl get -o jsonpath` takes.
#[derive(Clone, Debug)]
pub struct Template(Vec<Node>);

#[derive(Clone, Debug)]
enum Node {
    Print(Operand),
    Range { over: Path, body: Template, has_end: bool },
}

impl FromStr for Template {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let problem = match parse_until_end(&mut Parser::new(text)) {
            Ok((template, false)) => return Ok(template),
            Ok((_, true)) => "has an {end} without a {range}",
            Err(problem) => problem,
        };
        Err(Error(format!("{} {problem}", Quoted(text))))
    }
}

/// Also returns whether it stopped at an `{end}`, rather than at the end of the input.
fn parse_until_end(parser: &mut Parser) -> Parsed<(Template, bool)> {
    let close = |parser: &mut Parser| match parser.eat("}") {
        true => Ok(()),
        false if parser.rest.is_empty() => Err("has an unclosed brace"),
        false => Err("has more than one path in a pair of braces"),
    };
    let mut nodes = Vec::new();
    loop {
        let text;
        (text, parser.rest) =
            parser.rest.split_at(parser.rest.find('{').unwrap_or(parser.rest.len()));
        nodes.extend((!text.is_empty()).then(|| Node::Print(Operand::Literal(text.into()))));
        if !parser.eat("{") {
            return Ok((Template(nodes), false));
        } else if parser.eat_word("end") {
            return close(parser).map(|()| (Template(nodes), true));
        } else if parser.eat_word("range") {
            let over = parser.path()?.ok_or("needs a path after range")?;
            close(parser)?;
            let (body, has_end) = parser.nested(parse_until_end)?;
            nodes.push(Node::Range { over, body, has_end });
        } else if parser.eat("}") {
            nodes.push(Node::Print(Operand::Path(Path(Vec::new()))));
        } else {
            nodes.push(Node::Print(parser.operand()?));
            close(parser)?;
        }
    }
}

impl Template {
    /// What kubectl would print.
    ///
    /// # Errors
    ///
    /// As [`Path::find`].
    pub fn render(&self, root: &Value) -> Result<String, Error> {
        let mut out = String::new();
        self.run(root, &mut Search::strict(DEFAULT_BUDGET), &mut |_, texts| {
            out += &texts.join(" ");
        })?;
        Ok(out)
    }

    /// The values that [`render`](Self::render) would print, the template's own text included.
    ///
    /// # Errors
    ///
    /// As [`Path::find`].
    pub fn find<'v>(&'v self, root: &'v Value) -> Result<Vec<Cow<'v, Value>>, Error> {
        let mut found = Vec::new();
        self.run(root, &mut Search::strict(DEFAULT_BUDGET), &mut |values, _| {
            found.extend(values.into_iter().map(Cow::Borrowed));
        })?;
        Ok(found)
    }

    /// Calls `print` for each text and each pair of braces, with its values and their texts.
    fn run<'v>(
        &'v self,
        current: &'v Value,
        search: &mut Search<'v>,
        print: &mut impl FnMut(Vec<&'v Value>, Vec<Cow<'v, str>>),
    ) -> Result<(), Error> {
        for node in &self.0 {
            search.spend(1, 0)?;
            let values = match node {
                Node::Print(Operand::Literal(value)) => vec![value],
                Node::Print(Operand::Path(path)) => search.find(path, current)?,
                Node::Range { over, body, has_end } => {
                    // Without an {end}, kubectl runs the body once more, on the outer value.
                    let items = search.find(over, current)?;
                    for item in items.into_iter().chain((!has_end).then_some(current)) {
                        body.run(item, search, print)?;
                    }
                    continue;
                }
            };
            let texts = values.iter().map(|value| text(value));
            let texts = texts.map(|text| search.spend(0, text.len()).map(|()| text));
            let texts = texts.collect::<Result<_, _>>()?;
            print(values, texts);
        }
        Ok(())
    }

    /// The paths that it prints, each from the root.
    pub(crate) fn paths(&self) -> Vec<Path> {
        let paths = self.0.iter().flat_map(|node| match node {
            Node::Print(Operand::Literal(_)) => Vec::new(),
            Node::Print(Operand::Path(path)) => vec![path.clone()],
            Node::Range { over, body, .. } => {
                body.paths().iter().map(|inner| Path([&over.0[..], &inner.0].concat())).collect()
            }
        });
        paths.collect()
    }
}
