//! An object's JSON, for many readers that each want a few fields.

use std::{collections::HashMap, ops::Range, sync::OnceLock};

use serde_json::Value;
use smol_str::SmolStr;

use super::{
    Body, Digest, FieldMask,
    json::{self, Members},
};

/// [`Document::scalar`] is for names and numbers, and parses its value anew each time.
const MAX_SCALAR_BYTES: usize = 512;

/// Each JSON object in it is split into its members once, when a reader first looks inside.
pub(crate) struct Document {
    text: Box<str>,
    root: Node,
}

#[derive(Default)]
struct Node {
    span: Range<usize>,
    /// `None` unless it is a JSON object.
    members: OnceLock<Option<HashMap<SmolStr, Node>>>,
    digest: OnceLock<Digest>,
}

impl Document {
    pub fn new(body: &Body) -> Self {
        Self {
            text: body.json().into(),
            root: Node { span: 0..body.json().len(), ..Node::default() },
        }
    }

    /// About what it takes in memory, once it has been read.
    pub fn size(&self) -> usize {
        4096 + 3 * self.text.len()
    }

    /// The value at a path, unless that is missing, long, a list or an object.
    pub fn scalar(&self, path: &[String]) -> Option<Value> {
        let node =
            path.iter().try_fold(&self.root, |node, name| self.members(node)?.get(&**name))?;
        let text = self.text_of(node);
        let is_scalar = text.len() <= MAX_SCALAR_BYTES && !text.starts_with(['{', '[']);
        is_scalar.then(|| serde_json::from_str(text).ok())?
    }

    /// The parts under the mask's named members, as a tree. Lists are taken whole. `None` if they
    /// are nested too deeply.
    pub fn select(&self, mask: &FieldMask) -> Option<Value> {
        self.decode(&self.root, mask)
    }

    /// A digest of what [`Document::select`] returns, and the length of that as JSON.
    pub fn summarize(&self, mask: &FieldMask) -> (Digest, usize) {
        let mut outline = Vec::with_capacity(128);
        let bytes = self.outline(&self.root, mask, &mut outline);
        (Digest::of(outline), bytes)
    }

    fn decode(&self, node: &Node, mask: &FieldMask) -> Option<Value> {
        match self.selected(node, mask) {
            Some(members) => {
                members.map(|(name, node, mask)| Some((name, self.decode(node, mask)?))).collect()
            }
            None => serde_json::from_str(self.text_of(node)).ok(),
        }
    }

    fn outline(&self, node: &Node, mask: &FieldMask, out: &mut Vec<u8>) -> usize {
        let Some(members) = self.selected(node, mask) else {
            out.push(b'=');
            out.extend(node.digest.get_or_init(|| Digest::of(self.text_of(node))).0.to_le_bytes());
            return node.span.len();
        };
        let mut bytes = 0;
        for (name, node, mask) in members {
            out.push(b'.');
            out.extend(name.len().to_le_bytes());
            out.extend(name.as_bytes());
            bytes += name.len() + self.outline(node, mask, out);
        }
        out.push(b'}');
        bytes
    }

    /// The members that the mask names. `None` if the node is to be taken whole.
    fn selected<'a>(
        &'a self,
        node: &'a Node,
        mask: &'a FieldMask,
    ) -> Option<impl Iterator<Item = (&'a str, &'a Node, &'a FieldMask)>> {
        let (named, members) = (mask.named_members()?, self.members(node)?);
        Some(named.filter_map(|(name, mask)| Some((name, members.get(name)?, mask))))
    }

    fn members<'a>(&self, node: &'a Node) -> Option<&'a HashMap<SmolStr, Node>> {
        let split = || {
            let Members(members) = serde_json::from_str(self.text_of(node)).ok()?;
            let node = |value| Node { span: json::span(&self.text, value), ..Node::default() };
            Some(members.into_iter().map(|(name, value)| (name.into(), node(value))).collect())
        };
        node.members.get_or_init(split).as_ref()
    }

    fn text_of(&self, node: &Node) -> &str {
        &self.text[node.span.clone()]
    }
}
