//! CEL filters.
//!
//! The `cel` crate parses and evaluates, but checks no names, bounds no cost, and recurses as deep
//! as its input. So `check` admits only what is known to be safe, and `meter` rewrites the expression
//! to charge each value that it handles to a cost budget.

mod check;
mod input;
mod meter;
#[cfg(test)]
mod tests;

use std::sync::{Arc, LazyLock};

use cel::{Context, Env, ExecutionError, IdedExpr, common::types::CelBool, parser::PrattParser};
use parking_lot::Mutex;
use regex_lite::Regex;

use crate::{
    error::Quoted,
    model::{Body, Digest, FieldMask},
};

/// How deep an expression's tree may be. A macro takes up to four levels.
const MAX_DEPTH: usize = 40;
/// The parser's depth limit does not apply to chains such as `1+1+1`, though they make a deep tree.
/// So operators are counted before parsing.
const MAX_OPERATORS: usize = 4096;
/// Likewise for chains such as `a ? b : c ? d : e`, which take much more stack per operator.
const MAX_QUESTION_MARKS: usize = 256;

static ENV: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut env = Env::stdlib().with_optional_support(true);
    // It fails only if it is added twice.
    env.add_extension(cel::extensions::strings).ok();
    Arc::new(env)
});

pub(crate) struct Filter {
    text: Box<str>,
    digest: Digest,
    metered: IdedExpr,
    patterns: Arc<[Regex]>,
    size: usize,
    /// The parts of an object that it reads.
    inputs: FieldMask,
    /// How many evaluations failed, and why the last did.
    failures: Mutex<(u64, String)>,
}

impl Filter {
    pub(super) fn compile(text: &str) -> Result<Self, String> {
        if text.bytes().filter(u8::is_ascii_punctuation).count() > MAX_OPERATORS {
            return Err(format!("has more than {MAX_OPERATORS} operators and marks"));
        }
        if text.matches('?').count() > MAX_QUESTION_MARKS {
            return Err(format!("has more than {MAX_QUESTION_MARKS} question marks"));
        }
        let parser =
            PrattParser::new().enable_optional_syntax(true).enable_ident_escape_syntax(true);
        let parser = parser.max_recursion_depth(MAX_DEPTH as u16).error_recovery_limit(1);
        let parsed = parser.parse(text).map_err(|errors| {
            let first = errors.errors.iter().min_by_key(|error| (error.pos.0 < 1, error.pos));
            let ((line, column), message) = first.map_or(((1, 1), ""), |e| (e.pos, &e.msg));
            let message = message.replace(char::is_control, " ");
            format!("at line {}, column {}: {message:.200}", line.max(1), column.max(1))
        })?;
        let inputs = check::check(&parsed, text)?;
        let (metered, patterns, size) = meter::instrument(parsed)?;
        let (size, failures) = (size + 2 * text.len(), Mutex::default());
        Ok(Self {
            text: text.into(),
            digest: Digest::of(text),
            metered,
            patterns,
            size,
            inputs,
            failures,
        })
    }

    /// About what it takes in memory.
    pub fn size(&self) -> usize {
        self.size
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub(super) fn reads_only_metadata(&self) -> bool {
        self.inputs.is_within_metadata()
    }

    pub(super) fn digest(&self) -> Digest {
        self.digest
    }

    pub fn failures(&self) -> (u64, String) {
        self.failures.lock().clone()
    }

    /// `None` after an error, which is recorded.
    pub(super) fn evaluate(&self, body: &Body, budget: usize) -> Option<bool> {
        let problem = match self.run(body, budget) {
            Ok(verdict) => return Some(verdict),
            Err(problem) => problem,
        };
        let mut failures = self.failures.lock();
        if failures.0 == 0 {
            let filter = &self.text[..self.text.floor_char_boundary(200)];
            tracing::info!(
                filter,
                problem,
                "a filter failed on an object, which so does not match"
            );
        }
        *failures = (failures.0 + 1, problem);
        None
    }

    fn run(&self, body: &Body, budget: usize) -> Result<bool, String> {
        let mut context = Context::with_env(ENV.clone());
        let object = body.to_unstructured(&self.inputs).ok_or("the object is nested too deeply")?;
        context.add_variable_as_val("object", input::convert(object));
        let meter = meter::install(&mut context, budget, self.patterns.clone());
        let result = cel::Value::resolve_val(&self.metered, &context);
        if meter.is_exhausted() {
            return Err(format!("it costs over {budget} (--max-filter-cost)"));
        }
        // The crate's messages quote values, so only what the filter itself says is passed on.
        match result {
            Ok(value) => value
                .downcast_ref::<CelBool>()
                .map(|verdict| *verdict.inner())
                .ok_or("its value is not a boolean".into()),
            Err(ExecutionError::NoSuchKey(key)) if self.text.contains(&**key) => {
                Err(format!("no such key: {}", Quoted(&key)))
            }
            Err(ExecutionError::NoSuchKey(_)) => Err("no such key".into()),
            Err(ExecutionError::NoSuchOverload(types)) => Err(types.to_string()),
            Err(_) => Err("an operator or function cannot take the value that it got".into()),
        }
    }
}

/// The filter that means what a field selector's term would, for any field.
pub(crate) fn equivalent_filter(path: &str, equal: bool, value: &str) -> String {
    let is_name = |step: &str| {
        step.starts_with(|c: char| c.is_ascii_alphabetic())
            && step.bytes().all(|b| b.is_ascii_alphanumeric())
            && !matches!(step, "in" | "true" | "false" | "null")
    };
    // A selector reads an absent field as "".
    let may_be_absent = equal == value.is_empty();
    let optional = if may_be_absent { "?" } else { "" };
    let steps = path.trim().split('.').map(|step| match is_name(step) {
        true => format!(".{optional}{step}"),
        false => format!("[{optional}{}]", serde_json::Value::from(step)),
    });
    let default = if may_be_absent { r#".orValue("")"# } else { "" };
    let field = format!("object{}{default}", String::from_iter(steps));
    let may_be_no_string = value.parse::<f64>().is_ok() || value.parse::<bool>().is_ok();
    let field = if may_be_no_string { format!("string({field})") } else { field };
    format!("{field} {} {}", if equal { "==" } else { "!=" }, serde_json::Value::from(value))
}
