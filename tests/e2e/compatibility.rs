//! Dashboards and alerts that were written for the last release must still find their metrics.

#[path = "../../compatibility/released.rs"]
mod released;

use std::collections::BTreeSet;

use crate::support::*;

#[tokio::test]
async fn released_metrics_keep_their_names_types_and_labels() {
    let (gateway, kind) = setup(&[]).await;
    let _gives_the_informer_gauges_a_sample = gateway.synced(kind.wire()).await;
    let (_, text) = gateway.admin("/metrics").await;

    let mut lines = BTreeSet::new();
    for line in text.lines() {
        if let Some(name_and_type) = line.strip_prefix("# TYPE ") {
            lines.insert(name_and_type.to_owned());
        } else if let Some((name, labels)) = line.split_once('{') {
            let labels = labels.split_once('}').unwrap().0.replace(&kind.group, "GROUP");
            lines.extend(labels.split_terminator(',').map(|label| format!("{name}{{{label}}}")));
        }
    }
    released::assert_kept("metrics.txt", &lines);
}
