//! The macros that the `cel` crate's parser lacks, written with those that it has. So they are
//! checked and metered like any other expression.

use cel::{
    IdedExpr,
    common::ast::{CallExpr, Expr},
};

use crate::error::Quoted;

/// A macro's name, its number of arguments, and what it stands for. `_0` is its target, and `_1` its
/// first argument. Other names that start with `_` get a `#` there, which hides them from filters.
const MACROS: &[(&str, usize, &str)] = &[
    ("optMap", 2, "[?_0].map(_1, _2)[?0]"),
    ("optFlatMap", 2, "[?_0].map(_1, [?_2][?0])[?0].orValue(optional.none())"),
    ("all", 3, "[_0].all(_of, _keys(_of).all(_1, [_of[_1]].all(_2, _3)))"),
    ("exists", 3, "[_0].all(_of, _keys(_of).exists(_1, [_of[_1]].all(_2, _3)))"),
    ("existsOne", 3, "[_0].all(_of, _keys(_of).existsOne(_1, [_of[_1]].all(_2, _3)))"),
    ("exists_one", 3, "[_0].all(_of, _keys(_of).existsOne(_1, [_of[_1]].all(_2, _3)))"),
    ("transformList", 3, "[_0].map(_of, _keys(_of).map(_1, [_of[_1]].map(_2, _3)[0]))[0]"),
];

/// `None` if the call is no macro. Otherwise this takes the call's arguments.
pub(super) fn expand(call: &mut CallExpr) -> Result<Option<IdedExpr>, String> {
    let is_called = |it: &&(&str, usize, _)| (it.0, it.1) == (&*call.func_name, call.args.len());
    let (Some((name, count, text)), Some(target)) =
        (MACROS.iter().find(is_called), &mut call.target)
    else {
        return Ok(None);
    };
    if !call.args[..count - 1].iter().all(|variable| matches!(variable.expr, Expr::Ident(_))) {
        return Err(format!("{} needs a variable's name before its last argument", Quoted(name)));
    }
    let mut arguments = vec![std::mem::take(&mut **target)];
    arguments.append(&mut call.args);
    let mut expansion = super::parse(text)?;
    fill(&mut expansion, &mut arguments);
    Ok(Some(expansion))
}

fn fill(template: &mut IdedExpr, arguments: &mut [IdedExpr]) {
    let position = |name: &str| name.strip_prefix('_')?.parse::<usize>().ok();
    let rename = |name: &mut String, arguments: &[IdedExpr]| {
        match position(name).map(|position| &arguments[position].expr) {
            Some(Expr::Ident(given)) => name.clone_from(given),
            _ if name.starts_with('_') && !name.ends_with(['_', ']']) => {
                name.replace_range(..1, "#")
            }
            _ => {}
        };
    };
    let children: Vec<&mut IdedExpr> = match &mut template.expr {
        Expr::Ident(name) => {
            // A variable may be used again, and anything else is used once.
            match position(name).filter(|at| !matches!(arguments[*at].expr, Expr::Ident(_))) {
                Some(position) => *template = std::mem::take(&mut arguments[position]),
                None => rename(name, arguments),
            }
            return;
        }
        Expr::List(list) => list.elements.iter_mut().collect(),
        Expr::Call(call) => {
            rename(&mut call.func_name, arguments);
            call.target.as_deref_mut().into_iter().chain(&mut call.args).collect()
        }
        Expr::Comprehension(each) => {
            rename(&mut each.iter_var, arguments);
            vec![&mut each.iter_range, &mut each.loop_step]
        }
        _ => return,
    };
    children.into_iter().for_each(|child| fill(child, arguments));
}
