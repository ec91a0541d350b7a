//! Prints a crate's public API, such that a line disappears only if the change can break a user.
//!
//! This is the library behind cargo-public-api, which takes minutes longer to build.

use std::{collections::BTreeSet, env, error::Error, fs};

use public_api::PublicItem;
use rustdoc_types::{Attribute, Crate, Id, Item, ItemEnum, StructKind};

/// Stable Rust cannot name these traits.
const UNSTABLE_TRAITS: [&str; 3] = ["::Freeze ", "::StructuralPartialEq ", "::UnsafeUnpin "];

fn main() -> Result<(), Box<dyn Error>> {
    let path = env::args().nth(1).ok_or("usage: rust-api RUSTDOC_JSON")?;
    let docs: Crate = serde_json::from_slice(&fs::read(&path)?)?;
    let api = public_api::Builder::from_rustdoc_json(&path).omit_blanket_impls(true).build()?;
    let lines: BTreeSet<_> = api.items().filter_map(|item| line(&docs, item)).collect();
    lines.iter().for_each(|line| println!("{line}"));
    Ok(())
}

fn line(docs: &Crate, public: &PublicItem) -> Option<String> {
    let text = public.to_string();
    let Some(item) = docs.index.get(&public.id()) else { return Some(text) };
    let parent = public.parent_id().and_then(|id| docs.index.get(&id));
    let is_implied = match (&item.inner, parent.map(|parent| &parent.inner)) {
        (ItemEnum::Function(_), Some(ItemEnum::Impl(block))) => block.trait_.is_some(),
        (ItemEnum::Impl(block), _) => {
            block.trait_.is_none()
                || block.is_negative
                || UNSTABLE_TRAITS.iter().any(|name| text.contains(name))
        }
        _ => false,
    };
    // Generated types grow with the protos, and buf judges those.
    let is_generated = text.contains(" watchgate_proto::");
    match closed_members(docs, item).filter(|_| !is_generated) {
        _ if is_implied => None,
        Some(members) => Some(format!("{text} {{ {} }}", names(docs, &members))),
        None => Some(text),
    }
}

/// The members that a user may have spelled out in full, so that one more would break their code.
fn closed_members(docs: &Crate, item: &Item) -> Option<Vec<Id>> {
    let is_required = |id: &&Id| match &docs.index[*id].inner {
        ItemEnum::Function(function) => !function.has_body,
        ItemEnum::AssocConst { value, .. } => value.is_none(),
        _ => true,
    };
    match &item.inner {
        _ if item.attrs.contains(&Attribute::NonExhaustive) => None,
        ItemEnum::Enum(enumeration) => Some(enumeration.variants.clone()),
        ItemEnum::Struct(structure) => match &structure.kind {
            StructKind::Plain { fields, has_stripped_fields: false } => Some(fields.clone()),
            _ => None,
        },
        ItemEnum::Trait(interface) => {
            Some(interface.items.iter().filter(is_required).copied().collect())
        }
        _ => None,
    }
}

fn names(docs: &Crate, members: &[Id]) -> String {
    let names = members.iter().filter_map(|id| docs.index[id].name.as_deref());
    Vec::from_iter(BTreeSet::from_iter(names)).join(", ")
}
