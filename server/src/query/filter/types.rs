//! The types of expressions, as far as they can be known without a schema.

use std::fmt;

/// A list, a map or an optional has the type of its values as `item`. A map's keys have no type.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Type {
    pub name: &'static str,
    item: Option<Box<Type>>,
}

impl Type {
    /// Any type: only the object will tell.
    pub const DYN: Self = Self::named("dyn");
    pub const BOOL: Self = Self::named("bool");

    pub const fn named(name: &'static str) -> Self {
        Self { name, item: None }
    }

    /// From a text such as `map<list<string>>`.
    pub fn parse(text: &'static str) -> Self {
        match text.strip_suffix('>').and_then(|text| text.split_once('<')) {
            Some((name, item)) => Self::parse(item).within(name),
            None => Self::named(text),
        }
    }

    pub fn within(self, container: &'static str) -> Self {
        Self { name: container, item: Some(self.into()) }
    }

    pub fn item(&self) -> Self {
        self.item.as_deref().cloned().unwrap_or(Self::DYN)
    }

    pub fn may_be(&self, name: &str) -> bool {
        self.name == name || self.name == "dyn"
    }

    /// The narrowest type that covers both.
    pub fn union(self, other: Self) -> Self {
        match (self.name == other.name, self.item, other.item) {
            (true, Some(a), Some(b)) => a.union(*b).within(self.name),
            (true, ..) => Self::named(self.name),
            (false, ..) => Self::DYN,
        }
    }

    /// Whether it makes sense to ask if two values of these types are equal.
    fn is_comparable_to(&self, other: &Self) -> bool {
        let names = [self.name, other.name];
        names.iter().any(|name| matches!(*name, "dyn" | "null"))
            || names.iter().all(|name| matches!(*name, "int" | "uint" | "double"))
            || (self.name == other.name && self.item().is_comparable_to(&other.item()))
    }

    /// Whether a parameter of this type may take the argument. `variable` is what `T` stands for
    /// in the call so far.
    pub fn accepts(&self, argument: &Self, variable: &mut Option<Self>) -> bool {
        match self.name {
            "dyn" => true,
            "T" => {
                let known = variable.take().unwrap_or_else(|| argument.clone());
                let is_comparable = known.is_comparable_to(argument);
                *variable = Some(known.union(argument.clone()));
                is_comparable
            }
            // A filter gives a pattern as a text.
            "Pattern" => argument.may_be("string"),
            name => argument.may_be(name) && self.item().accepts(&argument.item(), variable),
        }
    }

    /// With `variable` in the place of `T`.
    pub fn substitute(&self, variable: &Self) -> Self {
        match &self.item {
            Some(item) => item.substitute(variable).within(self.name),
            None if self.name == "T" => variable.clone(),
            None => self.clone(),
        }
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)?;
        self.item.iter().try_for_each(|item| write!(f, "<{item}>"))
    }
}

/// One way to call a function or an operator.
pub(super) struct Signature {
    pub name: &'static str,
    /// Whether it is called on its first parameter, as in `text.size()`.
    pub is_method: bool,
    pub parameters: Vec<Type>,
    result: Type,
}

impl Signature {
    /// From a text such as `list<T>.min,max() T for int string`, which stands for four signatures.
    /// Without `for`, `T` is any type. A namespace is written `sets::contains`.
    pub fn parse(text: &'static str) -> Vec<Self> {
        let (text, choices) = text.split_once(" for ").unwrap_or((text, "T"));
        let (head, rest) = text.split_once('(').unwrap_or_default();
        let (parameters, result) = rest.split_once(") ").unwrap_or_default();
        let (receiver, names) = head.split_once('.').unwrap_or(("", head));
        let parameters = [receiver].into_iter().chain(parameters.split(", "));
        let parameters = Vec::from_iter(parameters.filter(|it| !it.is_empty()).map(Type::parse));
        let signature = |name, choice: Type| Self {
            name,
            is_method: !receiver.is_empty(),
            parameters: parameters.iter().map(|it| it.substitute(&choice)).collect(),
            result: Type::parse(result).substitute(&choice),
        };
        let for_name = |name| choices.split(' ').map(move |it| signature(name, Type::parse(it)));
        names.split(',').flat_map(for_name).collect()
    }

    /// `None` if it cannot take these arguments.
    pub fn result(&self, is_method: bool, arguments: &[Type]) -> Option<Type> {
        let mut variable = None;
        let fits = (is_method, arguments.len()) == (self.is_method, self.parameters.len())
            && self.parameters.iter().zip(arguments).all(|(it, a)| it.accepts(a, &mut variable));
        fits.then(|| self.result.substitute(&variable.unwrap_or(Type::DYN)))
    }
}

/// A call, with types in the place of its arguments.
pub(super) fn describe_call(name: &str, is_method: bool, arguments: &[Type]) -> String {
    let mut arguments = arguments.iter().map(Type::to_string);
    let receiver = if is_method { arguments.next().map(|it| it + ".") } else { None };
    format!("{}{name}({})", receiver.unwrap_or_default(), Vec::from_iter(arguments).join(", "))
}
