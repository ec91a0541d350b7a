//! What a client needs to know of kinds to take and print what kubectl does.

use std::sync::Arc;

use super::{
    Call,
    attachment::{ResolvedQuery, Resolver},
};
use crate::{
    auth::Verb,
    error::{Error, Reason, Violations},
    model::{Content, ResourceRef},
    query::RawQuery,
    upstream::{PrinterColumn, Scope},
};

/// Empty if there is no such category.
pub(crate) async fn category(call: &Call, name: &str) -> Result<Vec<String>, Error> {
    if name.is_empty() {
        return Err(Error::invalid("name", "is required"));
    }
    let discovery = &call.gateway.discovery;
    let latest = discovery.latest();
    // Clients ask about every name that a user types. Most are kinds, and those need not wait.
    let is_kind = latest.find(&ResourceRef::Kubectl(name.into())).is_some();
    if is_kind && !latest.category(name).is_ok_and(|members| !members.is_empty()) {
        return Ok(Vec::new());
    }
    discovery.fresh().await.category(name)
}

/// Like the apiserver, it shows the columns to whoever may read the objects in any way.
pub(crate) async fn printer_columns(
    call: &Call,
    query: Option<RawQuery>,
) -> Result<Arc<[PrinterColumn]>, Error> {
    let mut violations = Violations::default();
    let query = call.parse(query.as_ref(), &mut violations);
    let query = violations.finish(query)?;
    let resolve = async |verb| Resolver::with_verb(call, verb).resolve(&query).await;
    let mut resolved = resolve(Verb::List).await;
    for verb in [Verb::Watch, Verb::Get] {
        if resolved.as_ref().is_err_and(|error| error.reason == Reason::Forbidden) {
            resolved = resolve(verb).await;
        }
    }
    let ResolvedQuery { resource, selection, .. } = resolved?;
    let scope = Scope::of(&resource, &selection, Content::Metadata);
    call.gateway.printer_columns.get(scope, call.user.clone()).await
}
