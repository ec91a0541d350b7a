//! Bounds the work of a filter. The expression is rewritten so that each operand passes through a
//! function that charges for it, and that fails once the budget is used up.
//!
//! An operand is charged its size before it is used. Where a function's work is the product of its
//! operands' sizes, that is multiplied by a rate. A loop is charged for all its iterations up front,
//! because an iteration that fails early would never reach a charge.

use std::sync::{
    Arc, LazyLock,
    atomic::{AtomicUsize, Ordering},
};

use cel::{
    Context, ExecutionError, FunctionContext, IdedExpr,
    common::{
        ast::{CallExpr, EntryExpr, Expr, LiteralValue, operators},
        types::{
            CelBool, CelBytes, CelDouble, CelInt, CelList, CelMap, CelMapKey, CelOptional,
            CelString,
        },
        value::{CowVal, Val},
    },
};
use regex_lite::{Regex, RegexBuilder};

use crate::error::Quoted;

// The functions that the rewrite inserts. Each takes a value and an integer parameter, and all but
// MATCHES return the value unchanged. They are not identifiers, so no filter can call them.

/// Charges the value's size times the parameter.
const CHARGE: &str = "@charge";
/// Charges the size of a value that is indexed or searched. Maps are free, as a lookup copies
/// nothing, and so are lists if the parameter is 1.
const CHARGE_UNLESS_COLLECTION: &str = "@charge_unless_collection";
/// Charges the parameter, which is the cost of a loop's body, once for each item of the value.
const CHARGE_ITERATIONS: &str = "@charge_iterations";
/// Fails on a floating-point index.
const CHECK_INDEX: &str = "@check_index";
/// Fails on a text that is not entirely a duration.
const CHECK_DURATION: &str = "@check_duration";
/// Uses up the budget if a text is longer than the parameter.
const CHECK_LENGTH: &str = "@check_length";
/// Matches a text against the precompiled pattern whose index is the parameter.
const MATCHES: &str = "@matches";

const BYTES_PER_UNIT: usize = 64;
/// The longest computed argument of a function whose work is a product.
const MAX_FACTOR: usize = 256;
/// For all of a filter's compiled patterns together.
const PATTERN_BYTES: usize = 128 << 10;
/// About what a node takes, with its wrappers and its part of the filter's inputs.
const BYTES_PER_NODE: usize = 512;

/// The `cel` crate stops at the first thing that it cannot parse, and so reads "1h 30m" as an hour.
static WHOLE_DURATION: LazyLock<Option<Regex>> =
    LazyLock::new(|| Regex::new(r"^[-+]?(0|((\d+\.?\d*|\.\d+)(ns|us|µs|ms|s|m|h))+)$").ok());

/// Returns the new tree, its patterns, and about how many bytes they take.
pub(super) fn instrument(
    mut expression: IdedExpr,
) -> Result<(IdedExpr, Arc<[Regex]>, usize), String> {
    let mut rewriter = Rewriter::default();
    rewriter.visit(&mut expression)?;
    let bytes = rewriter.nodes * BYTES_PER_NODE + rewriter.pattern_bytes;
    Ok((expression, rewriter.patterns.into(), bytes))
}

#[derive(Default)]
struct Rewriter {
    patterns: Vec<Regex>,
    pattern_bytes: usize,
    /// About what one evaluation of all that was visited costs, operands aside.
    nodes: usize,
}

impl Rewriter {
    fn visit(&mut self, expression: &mut IdedExpr) -> Result<(), String> {
        self.nodes += 1;
        match &mut expression.expr {
            Expr::Call(call) => {
                self.call(call)?;
                // These copy what they find into an optional.
                if [operators::OPT_SELECT, operators::OPT_INDEX].contains(&&*call.func_name) {
                    wrap(CHARGE, expression, 1);
                }
                Ok(())
            }
            Expr::Select(select) => {
                self.nodes += select.field.len() / BYTES_PER_UNIT;
                self.collection(&mut select.operand, true)
            }
            Expr::List(list) => list.elements.iter_mut().try_for_each(|item| self.operand(item, 1)),
            Expr::Map(map) => map.entries.iter_mut().try_for_each(|entry| match &mut entry.expr {
                EntryExpr::MapEntry(entry) => {
                    self.operand(&mut entry.key, 1).and(self.operand(&mut entry.value, 1))
                }
                EntryExpr::StructField(field) => self.operand(&mut field.value, 1),
            }),
            Expr::Comprehension(each) => {
                self.operand(&mut each.iter_range, 1)?;
                let before = self.nodes;
                self.visit(&mut each.loop_step)?;
                wrap(CHARGE_ITERATIONS, &mut each.iter_range, self.nodes - before);
                Ok(())
            }
            Expr::Ident(_) | Expr::Literal(_) | Expr::Struct(_) | Expr::Unspecified => Ok(()),
        }
    }

    fn call(&mut self, call: &mut CallExpr) -> Result<(), String> {
        // The crate runs `map` and `filter` in linear time only if it finds their steps unchanged.
        let accumulates = matches!(call.args.first(), Some(IdedExpr { expr: Expr::Ident(name), .. }) if name.starts_with('@'));
        match (call.func_name.as_str(), call.target.as_deref_mut(), &mut call.args[..]) {
            (
                operators::INDEX | operators::OPT_INDEX | operators::OPT_SELECT,
                None,
                [collection, key],
            ) => {
                // The error for a list's index of 0.5 holds a copy of the list.
                self.collection(collection, true).and(self.operand(key, 1))?;
                wrap(CHECK_INDEX, key, 0);
                return Ok(());
            }
            (operators::IN, None, [item, collection]) => {
                return self.operand(item, 1).and(self.collection(collection, false));
            }
            ("size", Some(collection), []) | ("size", None, [collection]) => {
                return self.collection(collection, true);
            }
            ("duration", None, [text]) => {
                return self.operand(text, BYTES_PER_UNIT).map(|()| wrap(CHECK_DURATION, text, 0));
            }
            _ => {}
        }
        let rate = match call.func_name.as_str() {
            name if accumulates
                || [operators::LOGICAL_AND, operators::LOGICAL_OR, operators::CONDITIONAL]
                    .contains(&name) =>
            {
                return call.args.iter_mut().try_for_each(|argument| self.visit(argument));
            }
            "matches" => return self.matches(call),
            "replace" | "join" | "indexOf" | "lastIndexOf" => {
                call.args.iter().map(factor).max().unwrap_or(1)
            }
            "split" if call.args.first().and_then(literal).is_none_or(str::is_empty) => {
                BYTES_PER_UNIT
            }
            "split" => BYTES_PER_UNIT / 4,
            _ => 1,
        };
        for argument in &mut call.args {
            let is_computed = !matches!(argument.expr, Expr::Literal(_));
            self.operand(argument, 1)?;
            if is_computed && rate >= MAX_FACTOR {
                wrap(CHECK_LENGTH, argument, MAX_FACTOR);
            }
        }
        match call.target.as_deref_mut() {
            Some(IdedExpr { expr: Expr::Ident(name), .. })
                if matches!(&**name, "optional" | "strings") =>
            {
                // As a namespace it must stay as it is, so it cannot also be a variable.
                let is_namespace =
                    matches!(&*call.func_name, "of" | "ofNonZeroValue" | "none" | "quote");
                is_namespace
                    .then_some(())
                    .ok_or_else(|| format!("cannot call {} on `{name}`", call.func_name))
            }
            Some(target) => self.operand(target, rate),
            None => Ok(()),
        }
    }

    /// The crate would compile the pattern anew for each call, at any size.
    fn matches(&mut self, call: &mut CallExpr) -> Result<(), String> {
        let target = call.target.take().map(|target| *target);
        let mut operands: Vec<_> = target.into_iter().chain(call.args.drain(..)).collect();
        let pattern = operands.pop().filter(|_| operands.len() == 1);
        let problem = "needs a literal pattern, as in NAME.matches('^web-')";
        let pattern = pattern.as_ref().and_then(literal).ok_or(problem)?;
        let (regex, size) = compile(pattern, PATTERN_BYTES - self.pattern_bytes)?;
        self.pattern_bytes += size;
        // The time to match is the text's length times the compiled pattern's.
        operands.iter_mut().try_for_each(|text| self.operand(text, size / 4))?;
        operands.push(number(self.patterns.len()));
        self.patterns.push(regex);
        *call = CallExpr { func_name: MATCHES.into(), target: None, args: operands };
        Ok(())
    }

    fn collection(&mut self, operand: &mut IdedExpr, lists_are_free: bool) -> Result<(), String> {
        self.visit(operand).map(|()| wrap(CHARGE_UNLESS_COLLECTION, operand, lists_are_free.into()))
    }

    fn operand(&mut self, operand: &mut IdedExpr, rate: usize) -> Result<(), String> {
        self.visit(operand)?;
        let is_small = matches!(operand.expr, Expr::Literal(ref value) if size(value.to_val().as_ref(), usize::MAX) < 2 * BYTES_PER_UNIT);
        if !is_small || rate > 1 {
            wrap(CHARGE, operand, rate);
        }
        Ok(())
    }
}

/// The pattern, and a size that it fits in.
fn compile(pattern: &str, largest: usize) -> Result<(Regex, usize), String> {
    let mut size = largest.min(256);
    loop {
        match RegexBuilder::new(pattern).size_limit(size).build() {
            Ok(regex) => return Ok((regex, size)),
            Err(_) if size < largest => size = largest.min(size * 2),
            Err(error) => {
                return Err(format!("cannot use the pattern {}: {error}", Quoted(pattern)));
            }
        }
    }
}

fn literal(expression: &IdedExpr) -> Option<&str> {
    match &expression.expr {
        Expr::Literal(LiteralValue::String(text)) => Some(text.inner()),
        _ => None,
    }
}

fn factor(argument: &IdedExpr) -> usize {
    match argument.expr {
        Expr::Literal(_) => literal(argument).map_or(1, |text| text.len() + 1),
        _ => MAX_FACTOR,
    }
}

fn number(value: usize) -> IdedExpr {
    IdedExpr { id: 0, expr: Expr::Literal(LiteralValue::Int(CelInt::from(value as i64))) }
}

fn wrap(function: &str, operand: &mut IdedExpr, parameter: usize) {
    let args = vec![std::mem::take(operand), number(parameter)];
    operand.expr = Expr::Call(CallExpr { func_name: function.into(), target: None, args });
}

pub(super) struct Meter {
    /// In bytes, so that short strings add up.
    left: AtomicUsize,
    patterns: Arc<[Regex]>,
}

type Outcome<'c, 'v> = Result<CowVal<'c, 'v>, ExecutionError>;
type Function =
    Box<dyn for<'c, 'v> Fn(&mut FunctionContext<'c, 'v>) -> Outcome<'c, 'v> + Send + Sync>;

pub(super) fn install(
    context: &mut Context<'_, '_>,
    budget: usize,
    patterns: Arc<[Regex]>,
) -> Arc<Meter> {
    let meter = Arc::new(Meter { left: budget.saturating_mul(BYTES_PER_UNIT).into(), patterns });
    for name in [
        CHARGE,
        CHARGE_UNLESS_COLLECTION,
        CHECK_INDEX,
        CHECK_DURATION,
        CHARGE_ITERATIONS,
        CHECK_LENGTH,
        MATCHES,
    ] {
        let meter = meter.clone();
        let function: Function = Box::new(move |call| {
            meter.run(call).ok_or_else(|| ExecutionError::function_error(name, ""))
        });
        context.add_function(name, function).ok();
    }
    meter
}

impl Meter {
    pub fn is_exhausted(&self) -> bool {
        self.left.load(Ordering::Relaxed) == 0
    }

    fn run<'c, 'v>(&self, call: &mut FunctionContext<'c, 'v>) -> Option<CowVal<'c, 'v>> {
        let parameter =
            usize::try_from(*call.args.pop()?.downcast_ref::<CelInt>()?.inner()).ok()?;
        let (value, left) = (call.args.pop()?, self.left.load(Ordering::Relaxed));
        let text = value.downcast_ref::<CelString>().map(|text| text.inner());
        let is_duration = |text| WHOLE_DURATION.as_ref().is_some_and(|whole| whole.is_match(text));
        let is_free = value.downcast_ref::<CelMap>().is_some()
            || (value.downcast_ref::<CelList>().is_some() && parameter == 1);
        let cost = match call.name {
            MATCHES => {
                let matches = self.patterns.get(parameter)?.is_match(text?);
                return Some(CowVal::owned(CelBool::from(matches)));
            }
            CHECK_LENGTH if text.is_some_and(|text| text.len() > parameter) => usize::MAX,
            CHECK_DURATION if text.is_some_and(|text| !is_duration(text)) => return None,
            CHECK_INDEX if value.downcast_ref::<CelDouble>().is_some() => return None,
            CHECK_LENGTH | CHECK_DURATION | CHECK_INDEX => 0,
            CHARGE_UNLESS_COLLECTION if is_free => 0,
            CHARGE_UNLESS_COLLECTION => size(value.as_ref(), left),
            CHARGE_ITERATIONS => {
                let iterations = value.as_sizer().map_or(0, |sizer| *sizer.size().inner() as usize);
                iterations.saturating_mul(parameter * BYTES_PER_UNIT)
            }
            _ => size(value.as_ref(), left).saturating_mul(parameter),
        };
        self.left.store(left.saturating_sub(cost), Ordering::Relaxed);
        (cost < left).then_some(value)
    }
}

/// A unit for each value, plus its text. It stops counting past `enough`.
fn size(value: &dyn Val, enough: usize) -> usize {
    let mut total = BYTES_PER_UNIT;
    let mut add = |bytes: usize, child: &dyn Val| {
        total += bytes + size(child, enough.saturating_sub(total));
        total < enough
    };
    if let Some(list) = value.downcast_ref::<CelList>() {
        list.inner().iter().all(|item| add(0, item.as_ref()));
    } else if let Some(map) = value.downcast_ref::<CelMap>() {
        map.inner().iter().all(|(key, member)| {
            let key_bytes = if let CelMapKey::String(key) = key { key.inner().len() } else { 0 };
            add(key_bytes, member.as_ref())
        });
    } else if let Some(inner) = value.downcast_ref::<CelOptional>().and_then(CelOptional::inner) {
        add(0, inner);
    }
    let text = value.downcast_ref::<CelString>().map(|text| text.inner().len());
    total + text.or(value.downcast_ref::<CelBytes>().map(|bytes| bytes.inner().len())).unwrap_or(0)
}
