//! What can be said of a filter without an object: its names, its depth and its type.

use cel::{
    IdedExpr,
    common::ast::{EntryExpr, Expr, LiteralValue, operators},
};

use super::MAX_DEPTH;
use crate::{
    error::Quoted,
    model::{FieldMask, Step},
};

const TYPES_AND_NAMESPACES: &str =
    "bool bytes double int list map null_type optional string strings type uint";
/// Those whose value is or may be a boolean.
const PREDICATES: &str = "bool contains dyn endsWith hasValue matches orValue startsWith value";
/// `format` is left out, as its cost cannot be told from its arguments' sizes.
const OTHER_FUNCTIONS: &str = "bytes charAt double duration getDate getDayOfMonth getDayOfWeek getDayOfYear \
    getFullYear getHours getMilliseconds getMinutes getMonth getSeconds indexOf int join lastIndexOf lowerAscii \
    none of ofNonZeroValue or quote replace reverse size split string substring timestamp trim type uint upperAscii";

fn among(names: &str, name: &str) -> bool {
    names.split(' ').any(|known| known == name)
}

/// Returns the parts of `object` that the expression reads.
pub(super) fn check(expression: &IdedExpr, text: &str) -> Result<FieldMask, String> {
    let mut checker = Checker { text, variables: vec!["object"], inputs: FieldMask::default() };
    checker.visit(expression, 0)?;
    let problem = "is not a boolean; compare it with something, as in object.spec.replicas > 3";
    may_be_boolean(&expression.expr).then_some(checker.inputs).ok_or_else(|| problem.into())
}

struct Checker<'a> {
    text: &'a str,
    variables: Vec<&'a str>,
    inputs: FieldMask,
}

impl<'a> Checker<'a> {
    fn visit(&mut self, expression: &'a IdedExpr, depth: usize) -> Result<(), String> {
        if depth > MAX_DEPTH {
            return Err(format!("is nested more than {MAX_DEPTH} levels deep"));
        }
        if let Some(names) =
            object_path(&expression.expr).filter(|names| depth + names.len() <= MAX_DEPTH)
        {
            self.inputs.insert(names.into_iter().map(|name| Step::Member(name.into())));
            return Ok(());
        }
        let children: Vec<&IdedExpr> = match &expression.expr {
            Expr::Literal(_) => Vec::new(),
            Expr::Ident(name)
                if self.variables.contains(&&**name) || among(TYPES_AND_NAMESPACES, name) =>
            {
                Vec::new()
            }
            Expr::Ident(name) => {
                let problem = "is unknown; start from `object`, as in object.spec";
                return Err(self.unknown(name, problem));
            }
            Expr::Select(select) => vec![&select.operand],
            Expr::List(list) => list.elements.iter().collect(),
            Expr::Map(map) => (map.entries.iter())
                .flat_map(|entry| match &entry.expr {
                    EntryExpr::MapEntry(entry) => [&entry.key, &entry.value],
                    EntryExpr::StructField(field) => [&field.value; 2],
                })
                .collect(),
            Expr::Call(call) => {
                let name = &call.func_name;
                if !is_operator(name) && !among(PREDICATES, name) && !among(OTHER_FUNCTIONS, name) {
                    let problem = "is not a function of filters, or has the wrong arguments";
                    return Err(self.unknown(name, problem));
                }
                call.target.as_deref().into_iter().chain(&call.args).collect()
            }
            Expr::Comprehension(each) => {
                self.visit_all([&each.iter_range, &each.accu_init], depth)?;
                let outer = self.variables.len();
                self.variables.extend([&*each.iter_var, &each.accu_var]);
                self.visit_all([&each.loop_cond, &each.loop_step, &each.result], depth)?;
                self.variables.truncate(outer);
                Vec::new()
            }
            Expr::Struct(message) => {
                return Err(self.unknown(&message.type_name, "is no type that a filter can make"));
            }
            Expr::Unspecified => return Err("is incomplete".into()),
        };
        self.visit_all(children, depth)
    }

    fn visit_all(
        &mut self,
        children: impl IntoIterator<Item = &'a IdedExpr>,
        depth: usize,
    ) -> Result<(), String> {
        children.into_iter().try_for_each(|child| self.visit(child, depth + 1))
    }

    /// The tree has no positions, so this gives the name's first appearance as a word.
    fn unknown(&self, name: &str, problem: &str) -> String {
        let is_word = |c: char| c.is_alphanumeric() || c == '_';
        let stands_alone = |at: &usize| {
            !self.text[..*at].ends_with(is_word)
                && !self.text[at + name.len()..].starts_with(is_word)
        };
        let first = self.text.match_indices(name).map(|(at, _)| at).find(stands_alone);
        let before = &self.text[..first.unwrap_or(0)];
        let line = before.matches('\n').count() + 1;
        let column = before.chars().rev().take_while(|c| *c != '\n').count() + 1;
        format!("at line {line}, column {column}: {} {problem}", Quoted(name))
    }
}

fn is_operator(name: &str) -> bool {
    !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') && !name.starts_with('.')
}

/// The names in `object.a.b`, `object['a'].?b` or `has(object.a.b)`.
fn object_path(mut expression: &Expr) -> Option<Vec<&str>> {
    let mut names = Vec::new();
    while names.len() <= MAX_DEPTH {
        let (operand, name) = match expression {
            Expr::Ident(name) if name == "object" => {
                return Some(names.into_iter().rev().collect());
            }
            Expr::Select(select) => (&*select.operand, select.field.as_str()),
            Expr::Call(call) => match (call.func_name.as_str(), &call.args[..]) {
                (
                    operators::INDEX | operators::OPT_INDEX | operators::OPT_SELECT,
                    [operand, IdedExpr { expr: Expr::Literal(LiteralValue::String(name)), .. }],
                ) => (operand, name.inner()),
                _ => return None,
            },
            _ => return None,
        };
        names.push(name);
        expression = &operand.expr;
    }
    None
}

fn may_be_boolean(expression: &Expr) -> bool {
    use operators::{
        ADD, CONDITIONAL, DIVIDE, MODULO, MULTIPLY, NEGATE, OPT_INDEX, OPT_SELECT, SUBSTRACT,
    };
    match (expression, object_path(expression).as_deref()) {
        (Expr::Select(select), _) if select.test => true,
        (_, Some(["apiVersion" | "kind" | "metadata", ..])) => false,
        (Expr::Select(_) | Expr::Literal(LiteralValue::Boolean(_)), _) => true,
        (Expr::Comprehension(each), _) => !matches!(each.accu_init.expr, Expr::List(_)),
        (Expr::Call(call), _) => match call.func_name.as_str() {
            CONDITIONAL => call.args.iter().skip(1).all(|branch| may_be_boolean(&branch.expr)),
            ADD | SUBSTRACT | MULTIPLY | DIVIDE | MODULO | NEGATE | OPT_INDEX | OPT_SELECT => false,
            name => !among(OTHER_FUNCTIONS, name),
        },
        _ => false,
    }
}
