//! Converts between CEL's values and those that the libraries' functions take and return.

use std::{any::Any, cmp::Ordering, net::IpAddr, sync::Arc};

use cel::common::{
    types::{self, CelBool, CelDouble, CelInt, CelList, CelString, Kind, Type},
    value::{StaticVal, Val},
};
use ipnet::IpNet;
use semver::Version;

use super::{Pattern, quantity::Quantity, url::Url};

pub(super) type Items<'a, 'v> = &'a [Box<dyn Val + 'v>];

pub(super) trait Argument<'a, 'v>: Sized {
    fn from_val(value: &'a (dyn Val + 'v)) -> Option<Self>;
}

pub(super) trait Output<'v> {
    fn into_val(self) -> Option<Box<dyn Val + 'v>>;
}

/// Each variant's name is that of its type in signatures.
macro_rules! opaque_types {
    ($($name:ident($type:ty),)*) => {
        /// A value of a type that only functions can look into.
        #[derive(Clone, Debug, PartialEq)]
        #[allow(clippy::upper_case_acronyms, reason = "these are Kubernetes' names")]
        pub(in crate::query::filter) enum Opaque {
            $($name($type),)*
        }

        impl Opaque {
            fn runtime_type(&self) -> &'static Type {
                match self {
                    $(Self::$name(_) => {
                        static TYPE: Type = Type::simple_type(Kind::Opaque, stringify!($name));
                        &TYPE
                    })*
                }
            }
        }

        $(impl<'a, 'v> Argument<'a, 'v> for &'a $type {
            fn from_val(value: &'a (dyn Val + 'v)) -> Option<Self> {
                if let Opaque::$name(it) = value.downcast_ref::<Opaque>()? { Some(it) } else { None }
            }
        }

        impl<'v> Output<'v> for $type {
            fn into_val(self) -> Option<Box<dyn Val + 'v>> {
                Some(Box::new(Opaque::$name(self)))
            }
        })*
    };
}

opaque_types! {
    CIDR(IpNet),
    IP(IpAddr),
    Pattern(Arc<Pattern>),
    Quantity(Quantity),
    Semver(Version),
    URL(Url),
}

impl Opaque {
    /// What copying or comparing it has to go through.
    pub fn bytes(&self) -> usize {
        match self {
            Self::CIDR(_) | Self::IP(_) | Self::Pattern(_) => 0,
            Self::Quantity(quantity) => quantity.bytes(),
            Self::Semver(version) => version.pre.len(),
            Self::URL(url) => url.bytes(),
        }
    }
}

impl Val for Opaque {
    fn get_type(&self) -> &Type {
        self.runtime_type()
    }

    fn cel_type() -> &'static Type {
        static TYPE: Type = types::DYN_TYPE;
        &TYPE
    }

    fn equals(&self, other: &dyn Val) -> bool {
        other.downcast_ref::<Self>() == Some(self)
    }

    fn clone_as_boxed<'v>(&self) -> Box<dyn Val + 'v>
    where
        Self: 'v,
    {
        Box::new(self.clone())
    }

    fn as_any(&self) -> Option<&dyn Any> {
        Some(self)
    }
}

impl StaticVal for Opaque {}

impl<'a, 'v> Argument<'a, 'v> for &'a (dyn Val + 'v) {
    fn from_val(value: Self) -> Option<Self> {
        Some(value)
    }
}

impl<'a, 'v> Argument<'a, 'v> for &'a str {
    fn from_val(value: &'a (dyn Val + 'v)) -> Option<Self> {
        value.downcast_ref::<CelString>().map(CelString::inner)
    }
}

impl<'a, 'v> Argument<'a, 'v> for Items<'a, 'v> {
    fn from_val(value: &'a (dyn Val + 'v)) -> Option<Self> {
        value.downcast_ref::<CelList>().map(CelList::inner)
    }
}

impl<'a, 'v> Argument<'a, 'v> for i64 {
    fn from_val(value: &'a (dyn Val + 'v)) -> Option<Self> {
        value.downcast_ref::<CelInt>().map(|it| *it.inner())
    }
}

impl<'a, 'v> Argument<'a, 'v> for bool {
    fn from_val(value: &'a (dyn Val + 'v)) -> Option<Self> {
        value.downcast_ref::<CelBool>().map(|it| *it.inner())
    }
}

macro_rules! outputs {
    ($($type:ty => $convert:expr,)*) => {
        $(impl<'v> Output<'v> for $type {
            fn into_val(self) -> Option<Box<dyn Val + 'v>> {
                Some(Box::new($convert(self)))
            }
        })*
    };
}

outputs! {
    bool => CelBool::from,
    i64 => CelInt::from,
    f64 => CelDouble::from,
    String => CelString::from,
    &str => |text: &str| CelString::from(text.to_owned()),
    Ordering => |ordering| CelInt::from(ordering as i64),
}

impl<'v> Output<'v> for Box<dyn Val + 'v> {
    fn into_val(self) -> Option<Self> {
        Some(self)
    }
}

impl<'v, T: Output<'v>> Output<'v> for Option<T> {
    fn into_val(self) -> Option<Box<dyn Val + 'v>> {
        self?.into_val()
    }
}

impl<'v, T: Output<'v>> Output<'v> for Vec<T> {
    fn into_val(self) -> Option<Box<dyn Val + 'v>> {
        let items: Option<Vec<_>> = self.into_iter().map(T::into_val).collect();
        Some(Box::new(CelList::from(items?)))
    }
}
