//! What can be said of a filter without an object: its names, its depth and its types.

use cel::{
    IdedExpr,
    common::ast::{CallExpr, ComprehensionExpr, EntryExpr, Expr, LiteralValue, operators},
};

use super::{
    MAX_DEPTH,
    input::ObjectPath,
    library, macros,
    meter::Metered,
    types::{Type, describe_call},
};
use crate::{
    error::Quoted,
    model::{FieldMask, Step},
};

const TYPE_NAMES: [&str; 11] = [
    "bool",
    "bytes",
    "double",
    "int",
    "list",
    "map",
    "null_type",
    "optional_type",
    "string",
    "type",
    "uint",
];

/// Expands the expression's macros, and returns the parts of `object` that it reads.
pub(super) fn check(expression: &mut IdedExpr, text: &str) -> Result<FieldMask, String> {
    use operators::{ADD, DIVIDE, MODULO, MULTIPLY, NEGATE, SUBSTRACT};
    let mut checker = Checker { text, variables: Vec::new(), inputs: FieldMask::default() };
    let result = checker.visit(expression, 0)?;
    let is_arithmetic = matches!(&expression.expr, Expr::Call(call)
        if [ADD, SUBSTRACT, MULTIPLY, DIVIDE, MODULO, NEGATE].contains(&&*call.func_name));
    match result.may_be("bool") && !is_arithmetic {
        true => Ok(checker.inputs),
        false => Err("is not a boolean; compare it with something".into()),
    }
}

struct Checker<'a> {
    text: &'a str,
    /// Those of the macros around the expression, the innermost last.
    variables: Vec<(String, Type)>,
    inputs: FieldMask,
}

impl Checker<'_> {
    fn visit(&mut self, expression: &mut IdedExpr, depth: usize) -> Result<Type, String> {
        if depth > MAX_DEPTH {
            return Err(format!("is nested more than {MAX_DEPTH} levels deep"));
        }
        if let Some(path) = ObjectPath::of(&expression.expr)
            && depth + path.names.len() <= MAX_DEPTH
            && self.variable("object").is_none()
        {
            self.inputs.insert(path.names.iter().map(|name| Step::Member((*name).into())));
            return path_type(&path);
        }
        if let Expr::Call(call) = &mut expression.expr
            && let Some(expansion) = macros::expand(call)?
        {
            *expression = expansion;
        }
        let depth = depth + 1;
        match &mut expression.expr {
            Expr::Literal(value) => Ok(literal_type(value)),
            Expr::Ident(name) => self.ident(name),
            Expr::Select(select) => {
                let member = member_type(&self.visit(&mut select.operand, depth)?, &STRING)?;
                Ok(if select.test { Type::BOOL } else { member })
            }
            Expr::List(list) => {
                let items = list.elements.iter_mut().enumerate();
                let items = items.map(|(at, item)| (item, list.optional_indices.contains(&at)));
                Ok(self.items(items.collect(), depth)?.within("list"))
            }
            Expr::Map(map) => {
                let mut values = Vec::new();
                for entry in &mut map.entries {
                    let EntryExpr::MapEntry(entry) = &mut entry.expr else { continue };
                    self.visit(&mut entry.key, depth)?;
                    values.push((&mut entry.value, entry.optional));
                }
                Ok(self.items(values, depth)?.within("map"))
            }
            Expr::Call(call) => self.call(call, depth),
            Expr::Comprehension(each) => self.comprehension(each, depth),
            Expr::Struct(message) => {
                Err(self.about(&message.type_name, "is no type that a filter can make"))
            }
            Expr::Unspecified => Err("is incomplete".into()),
        }
    }

    fn variable(&self, name: &str) -> Option<&Type> {
        self.variables.iter().rfind(|variable| variable.0 == name).map(|variable| &variable.1)
    }

    fn ident(&self, name: &str) -> Result<Type, String> {
        let known = self.variable(name).cloned();
        known.or_else(|| TYPE_NAMES.contains(&name).then(|| Type::named("type"))).ok_or_else(|| {
            let problem = match name {
                "self" | ".object" => "is unknown; in its place write object".into(),
                "apiVersion" | "kind" | "metadata" | "spec" | "status" | "data" => {
                    format!("is unknown; in its place write object.{name}")
                }
                _ => "is unknown; a filter's only variable is `object`".into(),
            };
            self.about(name, &problem)
        })
    }

    /// The type of a literal's items. Each comes with whether it is marked `?`.
    fn items(&mut self, items: Vec<(&mut IdedExpr, bool)>, depth: usize) -> Result<Type, String> {
        let mut types = Vec::new();
        for (item, is_optional) in items {
            types.push(match self.visit(item, depth)? {
                found if !is_optional => found,
                found if found.may_be("optional") => found.item(),
                found => return Err(format!("has {found} where it needs an optional")),
            });
        }
        Ok(types.into_iter().reduce(Type::union).unwrap_or(Type::DYN))
    }

    fn comprehension(
        &mut self,
        each: &mut ComprehensionExpr,
        depth: usize,
    ) -> Result<Type, String> {
        let item = match self.visit(&mut each.iter_range, depth)? {
            range if range.may_be("list") => range.item(),
            range if range.may_be("map") => Type::DYN,
            range => return Err(format!("has {range} where a macro needs a list or a map")),
        };
        let accumulator = self.visit(&mut each.accu_init, depth)?;
        let outer = self.variables.len();
        self.variables
            .extend([(each.iter_var.clone(), item), (each.accu_var.clone(), accumulator)]);
        self.visit(&mut each.loop_cond, depth)?;
        self.visit(&mut each.loop_step, depth)?;
        let result = self.visit(&mut each.result, depth);
        self.variables.truncate(outer);
        result
    }

    fn call(&mut self, call: &mut CallExpr, depth: usize) -> Result<Type, String> {
        if let Some(IdedExpr { expr: Expr::Ident(namespace), .. }) = call.target.as_deref()
            && let qualified = format!("{namespace}.{}", call.func_name)
            && !library::signatures(&qualified).is_empty()
        {
            (call.func_name, call.target) = (qualified, None);
        }
        let name = call.func_name.as_str();
        let is_lookup =
            [operators::INDEX, operators::OPT_INDEX, operators::OPT_SELECT].contains(&name);
        if !is_lookup && library::signatures(name).is_empty() {
            return Err(
                self.about(name, "is not a function of filters, or has the wrong arguments")
            );
        }
        let mut arguments = Vec::new();
        for argument in call.target.as_deref_mut().into_iter().chain(&mut call.args) {
            arguments.push(self.visit(argument, depth)?);
        }
        match &arguments[..] {
            [collection, key] if name == operators::INDEX => member_type(collection, key),
            [collection, key] if is_lookup => member_type(collection, key).map(|member| {
                if collection.name == "optional" { member } else { member.within("optional") }
            }),
            _ => self.result_type(call, &arguments),
        }
    }

    fn result_type(&self, call: &CallExpr, arguments: &[Type]) -> Result<Type, String> {
        let (name, is_method) = (&call.func_name, call.target.is_some());
        let signatures = library::signatures(name);
        let mut results = signatures.iter().filter_map(|it| it.result(is_method, arguments));
        let Some(first) = results.next() else {
            if let Some(operator) = operator_symbol(name) {
                let arguments = Vec::from_iter(arguments.iter().map(Type::to_string));
                return Err(format!("`{operator}` cannot take {}", arguments.join(" and ")));
            }
            let known =
                signatures.iter().map(|it| describe_call(name, it.is_method, &it.parameters));
            let known = Vec::from_iter(known).join(", ").replace("Pattern", "string");
            let given = describe_call(name, is_method, arguments);
            return Err(self.about(name, &format!("cannot be called as {given}, only as {known}")));
        };
        self.check_literal_arguments(call)?;
        let is_certain = !arguments.iter().any(|it| it.to_string().contains("dyn"));
        Ok(if is_certain { first } else { results.fold(first, Type::union) })
    }

    /// Runs a call such as `quantity('1GB')`, which would fail on every object if it fails now.
    fn check_literal_arguments(&self, call: &CallExpr) -> Result<(), String> {
        const BUDGET: usize = 10_000;
        let is_literal = |argument: &IdedExpr| matches!(argument.expr, Expr::Literal(_));
        // These parse their argument.
        let stand_in = match call.func_name.as_str() {
            "containsIP" => "ip",
            "containsCIDR" => "cidr",
            name if call.target.is_none() && operator_symbol(name).is_none() => name,
            _ => return Ok(()),
        };
        if stand_in == "matches" || !call.args.iter().all(is_literal) {
            return Ok(());
        }
        let alone = CallExpr { func_name: stand_in.into(), target: None, args: call.args.clone() };
        let alone = Metered::new(IdedExpr { id: 0, expr: Expr::Call(alone) })?;
        match alone.run(&cel::common::types::CelNull, BUDGET) {
            Some(Err(_)) => {
                Err(self.about(&call.func_name, "cannot take the value that it is given"))
            }
            _ => Ok(()),
        }
    }

    /// The tree has no positions, so this gives the name's first appearance as a word.
    fn about(&self, name: &str, problem: &str) -> String {
        let is_word = |c: char| c.is_alphanumeric() || c == '_';
        let stands_alone = |at: &usize| {
            let (before, after) = (&self.text[..*at], &self.text[at + name.len()..]);
            let is_field = before.ends_with('.') && !after.trim_start().starts_with('(');
            !before.ends_with(is_word) && !after.starts_with(is_word) && !is_field
        };
        let first = self.text.match_indices(name).map(|(at, _)| at).find(stands_alone);
        let before = &self.text[..first.unwrap_or(0)];
        let line = before.matches('\n').count() + 1;
        let column = before.chars().rev().take_while(|c| *c != '\n').count() + 1;
        format!("at line {line}, column {column}: {} {problem}", Quoted(name))
    }
}

const STRING: Type = Type::named("string");

/// `==` for `_==_`. `None` for a function.
fn operator_symbol(name: &str) -> Option<String> {
    (!name.starts_with(char::is_alphabetic)).then(|| name.replace(['_', '@', '#'], ""))
}

fn literal_type(value: &LiteralValue) -> Type {
    Type::named(match value {
        LiteralValue::Boolean(_) => "bool",
        LiteralValue::Bytes(_) => "bytes",
        LiteralValue::Double(_) => "double",
        LiteralValue::Int(_) => "int",
        LiteralValue::Null => "null",
        LiteralValue::String(_) => "string",
        LiteralValue::UInt(_) => "uint",
    })
}

fn member_type(collection: &Type, key: &Type) -> Result<Type, String> {
    match collection.name {
        "optional" => Ok(member_type(&collection.item(), key)?.within("optional")),
        "dyn" | "map" => Ok(collection.item()),
        "list" if key.may_be("int") || key.may_be("uint") => Ok(collection.item()),
        _ => Err(format!("cannot look up a field or index of type {key} in {collection}")),
    }
}

/// Every kind has the same metadata, so its types are known.
fn path_type(path: &ObjectPath<'_>) -> Result<Type, String> {
    let (known, rest) = match &path.names[..] {
        [] | ["metadata"] => ("map<dyn>", &[][..]),
        ["apiVersion" | "kind", rest @ ..] => ("string", rest),
        ["metadata", field, rest @ ..] => match *field {
            "labels" | "annotations" => ("map<string>", rest),
            "finalizers" => ("list<string>", rest),
            "ownerReferences" | "managedFields" => ("list<map<dyn>>", rest),
            "generation" | "deletionGracePeriodSeconds" => ("int", rest),
            "name" | "generateName" | "namespace" | "uid" | "resourceVersion" | "selfLink"
            | "creationTimestamp" | "deletionTimestamp" => ("string", rest),
            other => return Err(format!("{} is not a field of metadata", Quoted(other))),
        },
        _ => ("dyn", &[][..]),
    };
    let found = rest.iter().try_fold(Type::parse(known), |it, _| member_type(&it, &STRING))?;
    Ok(match path {
        ObjectPath { is_test: true, .. } => Type::BOOL,
        ObjectPath { is_optional: true, .. } => found.within("optional"),
        _ => found,
    })
}
