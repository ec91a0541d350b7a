//! What kubectl knows of kinds, beyond their names.

use std::time::Duration;

use watchgate_proto::v1 as pb;

use crate::{Client, Error, Query, transport::Stub};

/// The gateway may have to ask the apiserver first.
const TIMEOUT: Duration = Duration::from_secs(40);

impl Client {
    /// The resources of a category such as `all`, as [`Query::resource`] takes them. Empty if there
    /// is no such category.
    ///
    /// A gateway that is too old for this call fails it with [`Reason::Other`](crate::Reason::Other).
    pub async fn category(&self, name: &str) -> Result<Vec<String>, Error> {
        let request = pb::GetCategoryRequest { name: name.into() };
        let get = |mut stub: Stub, request| async move { stub.get_category(request).await };
        Ok(self.retrying(|| self.transport.call(request.clone(), TIMEOUT, get)).await?.0.resources)
    }

    /// The `additionalPrinterColumns` of a custom kind. The caller must be allowed to get, list or
    /// watch what the query selects.
    ///
    /// A gateway that is too old for this call fails it with [`Reason::Other`](crate::Reason::Other).
    pub async fn printer_columns(&self, query: Query) -> Result<Vec<pb::PrinterColumn>, Error> {
        let request = pb::GetPrinterColumnsRequest { query: Some(query.wire) };
        let get = |mut stub: Stub, request| async move { stub.get_printer_columns(request).await };
        Ok(self.retrying(|| self.transport.call(request.clone(), TIMEOUT, get)).await?.0.columns)
    }
}
