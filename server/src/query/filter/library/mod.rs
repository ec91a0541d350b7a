//! The functions and operators that a filter may use: CEL's own, and Kubernetes' libraries.
//!
//! Each is declared by a [`Signature`], which `check` holds calls against. Its arguments have been
//! charged for their size, so a function charges only if its work is more than linear.

/// A table of signatures, each with the closure that implements it. One that returns `None` fails.
macro_rules! functions {
    ($($signature:literal => |$($name:ident: $type:ty),*| $body:expr,)*) => {
        &[$(($signature, {
            fn call<'b, 'v>(arguments: super::Arguments<'b, 'v>) -> super::Outcome<'b, 'v> {
                let mut arguments = arguments.iter();
                let mut run = || {
                    $(let $name: $type = super::Argument::from_val(arguments.next()?.as_ref())?;)*
                    super::Output::into_val($body)
                };
                run().map(Into::into).ok_or_else(|| super::failure($signature))
            }
            call
        }),)*]
    };
}

mod lists;
mod network;
mod quantity;
mod regex;
mod semver;
mod url;
mod value;

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock},
};

use cel::{
    Env, ExecutionError,
    common::{
        functions::Function,
        types::{self, Type as RuntimeType},
        value::CowVal,
    },
};

use self::value::{Argument, Items, Output};
pub(super) use self::{regex::Pattern, value::Opaque};
use super::{meter, types::Signature};

pub(super) type Arguments<'b, 'v> = Vec<CowVal<'b, 'v>>;
pub(super) type Outcome<'b, 'v> = Result<CowVal<'b, 'v>, ExecutionError>;
type Library = &'static [(&'static str, Function)];

const LIBRARIES: [Library; 6] = [
    lists::FUNCTIONS,
    network::FUNCTIONS,
    quantity::FUNCTIONS,
    regex::FUNCTIONS,
    semver::FUNCTIONS,
    url::FUNCTIONS,
];

/// What the `cel` crate implements. `format` is left out, as its cost cannot be told from its
/// arguments' sizes. Where several signatures fit, the first counts.
const BUILT_IN: &[&str] = &[
    "_==_,_!=_(T, T) bool",
    "_<_,_<=_,_>_,_>=_(T, T) bool for bool string bytes duration timestamp",
    "_<_,_<=_,_>_,_>=_(int, T) bool for int uint double",
    "_<_,_<=_,_>_,_>=_(uint, T) bool for int uint double",
    "_<_,_<=_,_>_,_>=_(double, T) bool for int uint double",
    "_&&_,_||_(bool, bool) bool",
    "!_,@not_strictly_false(bool) bool",
    "_?_:_(bool, T, T) T",
    "_?_:_(bool, dyn, dyn) dyn",
    "@in(T, list<T>) bool",
    "@in(T, map<dyn>) bool for bool int uint double string",
    "_+_,_-_,_*_,_/_(T, T) T for int uint double",
    "_%_(T, T) T for int uint",
    "-_(T) T for int double duration",
    "_+_(T, T) T for string bytes duration list<dyn>",
    "_+_,_-_(timestamp, duration) timestamp",
    "_+_(duration, timestamp) timestamp",
    "_-_(T, T) duration for duration timestamp",
    "size(T) int for string bytes list<dyn> map<dyn>",
    "T.size() int for string bytes list<dyn> map<dyn>",
    "dyn(dyn) dyn",
    "type(dyn) type",
    "bool(T) bool for bool string",
    "bytes(T) bytes for bytes string",
    "int(T) int for int uint double string timestamp",
    "uint(T) uint for int uint double string",
    "double(T) double for int uint double string",
    "string(T) string for bool int uint double string bytes duration timestamp",
    "duration(T) duration for duration string",
    "timestamp(T) timestamp for timestamp string int",
    "timestamp.getFullYear,getMonth,getDate,getDayOfYear,getDayOfMonth,getDayOfWeek() int",
    "timestamp.getFullYear,getMonth,getDate,getDayOfYear,getDayOfMonth,getDayOfWeek(string) int",
    "T.getHours,getMinutes,getSeconds,getMilliseconds() int for duration timestamp",
    "timestamp.getHours,getMinutes,getSeconds,getMilliseconds(string) int",
    "string.contains,startsWith,endsWith(string) bool",
    "string.indexOf,lastIndexOf(string) int",
    "string.indexOf,lastIndexOf(string, int) int",
    "string.lowerAscii,upperAscii,trim,reverse() string",
    "string.charAt,substring(int) string",
    "string.substring(int, int) string",
    "string.replace(string, string) string",
    "string.replace(string, string, int) string",
    "string.split(string) list<string>",
    "string.split(string, int) list<string>",
    "strings::quote(string) string",
    "list<string>.join() string",
    "list<string>.join(string) string",
    "optional::of,optional::ofNonZeroValue(T) optional<T>",
    "optional::none() optional<dyn>",
    "optional<T>.hasValue() bool",
    "optional<T>.value() T",
    "optional<dyn>.or(optional<dyn>) optional<dyn>",
    "optional<T>.orValue(T) T",
    "optional<dyn>.orValue(dyn) dyn",
];

/// By the name that a filter calls them by.
static SIGNATURES: LazyLock<HashMap<String, Vec<Signature>>> = LazyLock::new(|| {
    let texts = BUILT_IN.iter().copied().chain(LIBRARIES.into_iter().flatten().map(|it| it.0));
    let mut by_name = HashMap::<_, Vec<_>>::new();
    for signature in texts.flat_map(Signature::parse) {
        by_name.entry(signature.name.replace("::", ".")).or_default().push(signature);
    }
    by_name
});

/// Adding a function fails only if it is there already.
pub(super) static ENV: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut env = Env::stdlib();
    env.add_extension(cel::extensions::strings).ok();
    meter::install(&mut env);
    for &(text, function) in LIBRARIES.into_iter().flatten() {
        for (index, signature) in Signature::parse(text).into_iter().enumerate() {
            let (name, id) = (signature.name.replace("::", "."), format!("{text} {index}"));
            let mut types = signature.parameters.iter().map(|it| runtime_type(it.name));
            let added = match signature.is_method.then(|| types.next()).flatten() {
                Some(on) => env.add_member_overload(&name, &id, on, types.collect(), function),
                None => env.add_overload(&name, &id, types.collect(), function),
            };
            added.ok();
        }
    }
    Arc::new(env)
});

/// Empty if there is no such function.
pub(super) fn signatures(name: &str) -> &'static [Signature] {
    SIGNATURES.get(name).map_or(&[], Vec::as_slice)
}

fn runtime_type(name: &'static str) -> RuntimeType {
    match name {
        "T" | "dyn" => types::DYN_TYPE,
        "bool" => types::BOOL_TYPE,
        "int" => types::INT_TYPE,
        "string" => types::STRING_TYPE,
        "list" => types::LIST_TYPE,
        "map" => types::MAP_TYPE,
        opaque => RuntimeType::simple_type(types::Kind::Opaque, opaque),
    }
}

fn failure(signature: &str) -> ExecutionError {
    let name = signature.split('(').next().and_then(|head| head.rsplit(['.', ':']).next());
    ExecutionError::function_error(name.unwrap_or_default(), "")
}
