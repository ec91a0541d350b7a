//! Fetches every page of a gateway's subscribers and references.

use anyhow::Result;
use watchgate_client::Client;
use watchgate_proto::v1 as pb;

pub struct Streams {
    pub filter: pb::StreamFilter,
    pub object: Option<pb::Query>,
    /// Only references have one.
    pub observer: Option<pb::Observer>,
}

impl Streams {
    pub fn is_filtered(&self) -> bool {
        self.filter != pb::StreamFilter::default()
            || self.object.is_some()
            || self.observer.is_some()
    }

    /// `None` from a gateway that is too old to list them.
    pub async fn subscribers(&self, client: &Client) -> Result<Option<Vec<pb::SubscriberStatus>>> {
        let (mut rows, mut filter) = (Vec::new(), self.filter.clone());
        loop {
            let request = pb::ListSubscribersRequest {
                filter: Some(filter.clone()),
                object: self.object.clone(),
            };
            let Some(page) = client.list_subscribers(request).await? else { return Ok(None) };
            rows.extend(page.subscribers);
            filter.page_token = page.next_page_token;
            if filter.page_token.is_empty() {
                return Ok(Some(rows));
            }
        }
    }

    pub async fn references(&self, client: &Client) -> Result<Vec<pb::ReferenceStatus>> {
        let (mut rows, mut filter) = (Vec::new(), self.filter.clone());
        loop {
            let (observer, object) = (self.observer.clone(), self.object.clone());
            let request =
                pb::ListReferencesRequest { observer, object, filter: Some(filter.clone()) };
            let page = client.list_references(request).await?;
            rows.extend(page.references);
            filter.page_token = page.next_page_token;
            if filter.page_token.is_empty() {
                if page.truncated {
                    crate::output::warn("there is more than fits one answer");
                }
                return Ok(rows);
            }
        }
    }
}
