//! Names the answer to a read, so that a reference can tell whether that is still the answer.

use std::{fmt, str::FromStr};

use super::Selection;
use crate::model::{Digest, Object};

/// It changes whenever a watch of the same query would get an event, and is the same whether an
/// informer holds whole objects or their metadata.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Etag(Digest);

impl Etag {
    /// `view` is what [`Selection::view`] gave for an object.
    pub fn add(&mut self, selection: &Selection, view: &Object) {
        self.0.add(match selection.ignores_version() {
            true => view.digest(),
            false => {
                let (namespace, name) = (view.namespace(), view.name());
                Digest::of(format!("{namespace}/{name}/{}/{}", view.uid(), view.version()))
            }
        });
    }
}

impl fmt::Display for Etag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0.0)
    }
}

impl FromStr for Etag {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = u128::from_str_radix(text, 16).ok().filter(|_| text.len() == 32);
        number.map(|it| Self(Digest(it))).ok_or("is not the etag of a Get or a List".into())
    }
}
