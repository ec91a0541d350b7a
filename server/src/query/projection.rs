//! The part of each object that a query wants: a view, and paths within it.

use std::fmt;

use super::Path;
use crate::model::{Digest, FieldMask, Object, View};

pub(crate) struct Projection {
    view: View,
    /// `None` keeps the whole view.
    mask: Option<FieldMask>,
    text: String,
    pub(super) digest: Digest,
    /// About what it takes in memory.
    pub(super) size: usize,
}

impl Projection {
    /// `None` if it would keep everything.
    pub fn new(view: View, mut paths: Vec<Path>) -> Option<Self> {
        paths.sort();
        paths.dedup();
        let name = match view {
            View::Full if paths.is_empty() => return None,
            View::Full => "full",
            View::NoManagedFields => "no-managed-fields",
            View::Metadata => "metadata",
            View::PartialObjectMetadata => "partial-object-metadata",
        };
        let listed = Vec::from_iter(paths.iter().map(Path::to_string)).join(",");
        let text = format!("view[{name}] fields[{listed}]");
        let steps: usize = paths.iter().map(|path| path.0.len()).sum();
        let mask = (!paths.is_empty()).then(|| {
            let mut mask = FieldMask::identity();
            paths.into_iter().for_each(|path| mask.insert(path.0));
            mask
        });
        // Each step can be a node of a map.
        let size = text.len() + mask.as_ref().map_or(0, |_| (steps + 2) * 1100);
        Some(Self { view, mask, size, digest: Digest::of(&text), text })
    }

    pub(super) fn keeps_only_metadata(&self) -> bool {
        matches!(self.view, View::Metadata | View::PartialObjectMetadata)
            || self.mask.as_ref().is_some_and(FieldMask::is_within_metadata)
    }

    pub(super) fn ignores_version(&self) -> bool {
        self.view.ignores_version()
    }

    pub fn apply(&self, object: &Object) -> Object {
        // A client gets the same bytes, whether the informer holds whole objects or metadata.
        let metadata = self.keeps_only_metadata().then(|| object.metadata_only());
        metadata.as_ref().unwrap_or(object).project(self.view, self.mask.as_ref())
    }
}

impl fmt::Display for Projection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}
