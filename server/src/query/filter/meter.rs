//! Bounds the work of a filter. The expression is rewritten so that each operand passes through a
//! function that charges for it, and that fails once the budget is used up.
//!
//! An operand is charged its size before it is used. Where a function's work is the product of its
//! operands' sizes, that is multiplied by a rate. A loop is charged for all its iterations up front,
//! because an iteration that fails early would never reach a charge.

use std::{cell::Cell, sync::LazyLock};

use cel::{
    Context, Env, ExecutionError, IdedExpr,
    common::{
        ast::{CallExpr, EntryExpr, Expr, LiteralValue, operators},
        functions::Function,
        types::{
            CelBool, CelBytes, CelDouble, CelInt, CelList, CelMap, CelMapKey, CelOptional,
            CelString, DYN_TYPE, INT_TYPE,
        },
        value::{CowVal, Val},
    },
    context::VariableResolver,
};
use regex_lite::Regex;

use super::library::{Arguments, ENV, Opaque, Outcome, Pattern};

// The functions that the rewrite inserts. Each takes a value and an integer parameter, and returns
// the value unchanged. They are not identifiers, so no filter can call them.

/// Charges the value's size times the parameter.
const CHARGE: &str = "@charge";
/// The same for a text. Anything else is charged its size.
const CHARGE_IF_TEXT: &str = "@charge_if_text";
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

const BYTES_PER_UNIT: usize = 64;
/// The longest computed argument of a function whose work is a product.
const MAX_FACTOR: usize = 256;
/// About what a node takes, with its wrappers and its part of the filter's inputs.
const BYTES_PER_NODE: usize = 512;

/// The `cel` crate stops at the first thing that it cannot parse, and so reads "1h 30m" as an hour.
static WHOLE_DURATION: LazyLock<Option<Regex>> =
    LazyLock::new(|| Regex::new(r"^[-+]?(0|((\d+\.?\d*|\.\d+)(ns|us|µs|ms|s|m|h))+)$").ok());

thread_local! {
    /// What is left of the running filter's budget: in bytes, so that short strings add up. The
    /// crate's functions are plain `fn`s, which can be handed no state.
    static LEFT: Cell<usize> = const { Cell::new(0) };
}

/// An expression that charges for its work.
pub(super) struct Metered {
    expression: IdedExpr,
    /// Its literal patterns, compiled. They are the variables `#0`, `#1` and so on.
    patterns: Vec<Opaque>,
    /// About what it takes in memory.
    pub size: usize,
}

impl Metered {
    pub fn new(mut expression: IdedExpr) -> Result<Self, String> {
        let mut rewriter = Rewriter::default();
        rewriter.visit(&mut expression)?;
        let size = rewriter.nodes * BYTES_PER_NODE + rewriter.pattern_bytes;
        Ok(Self { expression, patterns: rewriter.patterns, size })
    }

    /// `None` if it costs more than the budget, and `Ok(None)` if its value is not a boolean.
    pub fn run(
        &self,
        object: &dyn Val,
        budget: usize,
    ) -> Option<Result<Option<bool>, ExecutionError>> {
        let variables = Variables { object, patterns: &self.patterns };
        let mut context = Context::with_env(ENV.clone());
        context.set_variable_resolver(&variables);
        LEFT.set(budget.saturating_mul(BYTES_PER_UNIT));
        let result = cel::Value::resolve_val(&self.expression, &context);
        let result = result.map(|value| value.downcast_ref::<CelBool>().map(|it| *it.inner()));
        (LEFT.get() > 0).then_some(result)
    }
}

struct Variables<'a> {
    object: &'a dyn Val,
    patterns: &'a [Opaque],
}

impl VariableResolver for Variables<'_> {
    fn resolve<'b>(&'b self, name: &str) -> Option<CowVal<'b, 'b>> {
        Some(match name {
            "object" => CowVal::Borrowed(self.object),
            _ => {
                CowVal::Borrowed(self.patterns.get(name.strip_prefix('#')?.parse::<usize>().ok()?)?)
            }
        })
    }
}

#[derive(Default)]
struct Rewriter {
    patterns: Vec<Opaque>,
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
            ("matches" | "find" | "findAll", Some(text), [pattern, ..])
            | ("matches", None, [text, pattern]) => {
                self.operand(text, 1).and(self.pattern(pattern))?;
                let mut limit =
                    call.args.iter_mut().skip(if call.target.is_some() { 1 } else { 2 });
                return limit.try_for_each(|limit| self.operand(limit, 1));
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
            Some(target) if matches!(&*call.func_name, "indexOf" | "lastIndexOf") => {
                self.visit(target).map(|()| wrap(CHARGE_IF_TEXT, target, rate))
            }
            Some(target) => self.operand(target, rate),
            None => Ok(()),
        }
    }

    /// A literal is compiled now, and any other pattern each time that it is used.
    fn pattern(&mut self, pattern: &mut IdedExpr) -> Result<(), String> {
        let Some(text) = literal(pattern) else {
            self.operand(pattern, 1)?;
            let args = vec![std::mem::take(pattern)];
            pattern.expr =
                Expr::Call(CallExpr { func_name: "#compile".into(), target: None, args });
            return Ok(());
        };
        let compiled = Pattern::compile(text, Pattern::MAX_BYTES - self.pattern_bytes)?;
        self.pattern_bytes += compiled.size;
        pattern.expr = Expr::Ident(format!("#{}", self.patterns.len()));
        self.patterns.push(Opaque::Pattern(compiled));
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

/// `None` once the budget is used up, here and below.
pub(super) fn charge(bytes: usize) -> Option<()> {
    LEFT.set(LEFT.get().saturating_sub(bytes));
    (LEFT.get() > 0).then_some(())
}

pub(super) fn charge_units(units: usize) -> Option<()> {
    charge(units.saturating_mul(BYTES_PER_UNIT))
}

pub(super) fn charge_for(value: &dyn Val, times: usize) -> Option<()> {
    charge(size(value, LEFT.get()).saturating_mul(times))
}

pub(super) fn install(env: &mut Env) {
    let functions: [(_, Function); _] = [
        (CHARGE, |arguments| pass(arguments, charge_for)),
        (CHARGE_IF_TEXT, |arguments| {
            pass(arguments, |value, rate| charge_for(value, text(value).map_or(1, |_| rate)))
        }),
        (CHARGE_UNLESS_COLLECTION, |arguments| {
            pass(arguments, |value, lists_are_free| {
                let is_free = value.downcast_ref::<CelMap>().is_some()
                    || (value.downcast_ref::<CelList>().is_some() && lists_are_free == 1);
                if is_free { charge(0) } else { charge_for(value, 1) }
            })
        }),
        (CHARGE_ITERATIONS, |arguments| {
            pass(arguments, |value, body| charge_units(items(value).saturating_mul(body)))
        }),
        (CHECK_INDEX, |arguments| {
            pass(arguments, |value, _| value.downcast_ref::<CelDouble>().is_none().then_some(()))
        }),
        (CHECK_DURATION, |arguments| {
            let is_whole = |text: &str| WHOLE_DURATION.as_ref().is_some_and(|it| it.is_match(text));
            pass(arguments, |value, _| text(value).is_none_or(is_whole).then_some(()))
        }),
        (CHECK_LENGTH, |arguments| {
            pass(arguments, |value, max| match text(value) {
                Some(text) if text.len() > max => charge(usize::MAX),
                _ => Some(()),
            })
        }),
    ];
    for (name, function) in functions {
        env.add_overload(name, name, vec![DYN_TYPE, INT_TYPE], function).ok();
    }
}

/// Returns the value, unless `check` fails on it and the parameter.
fn pass<'b, 'v>(
    mut arguments: Arguments<'b, 'v>,
    check: impl Fn(&dyn Val, usize) -> Option<()>,
) -> Outcome<'b, 'v> {
    let mut run = || {
        let parameter =
            usize::try_from(*arguments.pop()?.downcast_ref::<CelInt>()?.inner()).ok()?;
        arguments.pop().filter(|value| check(value.as_ref(), parameter).is_some())
    };
    run().ok_or_else(|| ExecutionError::function_error("", ""))
}

fn text(value: &dyn Val) -> Option<&str> {
    value.downcast_ref::<CelString>().map(CelString::inner)
}

fn items(value: &dyn Val) -> usize {
    value.as_sizer().map_or(0, |sizer| *sizer.size().inner() as usize)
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
    let bytes = || value.downcast_ref::<CelBytes>().map(|bytes| bytes.inner().len());
    let opaque = || value.downcast_ref::<Opaque>().map(Opaque::bytes);
    total + text(value).map(str::len).or_else(bytes).or_else(opaque).unwrap_or(0)
}
