//! One of a query's `fields`: a JSONPath, and what it takes to keep the values there.

use std::fmt;

use crate::{
    error::Quoted,
    jsonpath::{MAX_STEPS, Path, Step, Template},
    model,
};

const MAX_PATHS: usize = 256;
/// A range repeats its path for each path in its body, so a template can grow when it is expanded.
const MAX_TEMPLATE_BYTES: usize = 1024;

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct FieldPath(pub(super) Path);

impl FieldPath {
    /// Each text is a path, or a template that stands for the paths that it prints.
    pub fn parse_all(texts: &[String]) -> Result<Vec<Self>, String> {
        let mut all = Vec::new();
        for text in texts {
            for path in paths_in(text)? {
                all.push(Self::new(path).map_err(|problem| format!("{} {problem}", Quoted(text)))?);
            }
            if all.len() > MAX_PATHS {
                return Err(format!("takes at most {MAX_PATHS} paths"));
            }
        }
        Ok(all)
    }

    /// Cursors hash a path's text, in which `[]` is `[*]` and `a\.b` is `['a.b']`. Each pair must
    /// therefore mean the same, which is the wider of its two meanings.
    fn new(Path(steps): Path) -> Result<Self, &'static str> {
        // The parser has checked this, unless the path was joined to that of a range.
        if steps.len() > MAX_STEPS {
            return Err("has a path of more than 32 steps");
        }
        let steps = steps.into_iter().map(|step| match step {
            Step::EmptyBrackets => Ok(Step::Every),
            Step::Member(name) if name.contains('.') => Ok(Step::Dotted(name)),
            Step::Slice { start, end: Some(end), .. }
                if end == 0 || start.is_some_and(|at| at >= end && (at < 0) == (end < 0)) =>
            {
                Err("has a slice that is always empty")
            }
            step => Ok(step),
        });
        steps.collect::<Result<_, _>>().map(Path).map(Self)
    }

    /// The leading steps that a mask can hold, with each key read literally.
    pub(super) fn mask_steps(&self) -> Vec<model::Step> {
        let steps = self.0.0.iter().map_while(|step| match step {
            Step::Member(name) | Step::Dotted(name) => Some(model::Step::Member(name.clone())),
            Step::Item(index) => usize::try_from(*index).ok().map(model::Step::Item),
            Step::Every => Some(model::Step::Every),
            _ => None,
        });
        steps.collect()
    }

    /// Whether a mask can hold all of its steps.
    pub(super) fn fits_mask(&self) -> bool {
        self.mask_steps().len() == self.0.0.len()
    }

    /// If it can name values that its mask does not, the part of an object to search for them.
    pub(super) fn search_root(&self) -> Option<Vec<model::Step>> {
        if self.within_list().is_some() {
            return Some(Vec::new());
        }
        let steps = &self.0.0;
        let names = Vec::from_iter(steps.iter().map_while(|step| match step {
            Step::Member(name) => Some(name.as_str()),
            _ => None,
        }));
        // Labels and annotations are flat, so a key with dots can only be literal there.
        let may_nest = !matches!(names[..], ["metadata", "labels" | "annotations"])
            && steps.iter().any(|step| matches!(step, Step::Dotted(_)));
        (may_nest || !self.fits_mask())
            .then(|| names.into_iter().map(|name| model::Step::Member(name.into())).collect())
    }

    /// kubectl's paths often start at the list that it prints, as `.items[0].spec` does. This is
    /// such a path for a list of one object, whatever place that object has in kubectl's list.
    pub(super) fn within_list(&self) -> Option<Path> {
        let [Step::Member(name), selector, rest @ ..] = &self.0.0[..] else { return None };
        let selector = match selector {
            _ if name != "items" => return None,
            Step::Member(_) | Step::Dotted(_) => return None,
            Step::Filter(_) | Step::Descendants => selector.clone(),
            _ => Step::Every,
        };
        Some(Path([&[Step::Member(name.clone()), selector], rest].concat()))
    }
}

fn paths_in(text: &str) -> Result<Vec<Path>, String> {
    let not_a_path = match text.parse() {
        Ok(path) => return Ok(vec![path]),
        Err(error) => error.to_string(),
    };
    let is_template = text.matches('{').count() > 1;
    if text.len() > MAX_TEMPLATE_BYTES {
        let too_long = format!("takes templates of at most {MAX_TEMPLATE_BYTES} bytes");
        return Err(if is_template { too_long } else { not_a_path });
    }
    match text.parse().map(|template: Template| template.paths()) {
        Ok(paths) if !paths.is_empty() => Ok(paths),
        Ok(_) if is_template => Err(format!("{} prints no path", Quoted(text))),
        Err(error) if is_template => Err(error.to_string()),
        _ => Err(not_a_path),
    }
}

impl fmt::Display for FieldPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
