//! What Track and ReplaceWatches requests have in common: a mode, items, and an acknowledgement.

use prost::Message;
use watchgate_proto::v1 as pb;

use crate::{
    error::{Error, Reason},
    metrics::Metrics,
};

/// With `DETAILED_BYTES`, this keeps an Ack that rejects everything under 4 MiB.
const MAX_ITEMS: usize = 120_000;
const DETAILED_BYTES: usize = 512 * 1024;
/// The limit on ids, and on each field of an observer.
pub(super) const MAX_KEY_BYTES: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mode {
    Replace,
    Add,
    Remove,
}

/// A failure here ends the stream, as no Ack could say what became of the request.
pub(super) fn check_request(mode: i32, items: usize) -> Result<Mode, Error> {
    if items > MAX_ITEMS {
        let message = format!("a request lists at most {MAX_ITEMS} items; send several");
        return Err(Error::new(Reason::LimitExceeded, message));
    }
    match pb::Mode::try_from(mode) {
        Ok(pb::Mode::Unspecified | pb::Mode::Replace) => Ok(Mode::Replace),
        Ok(pb::Mode::Add) => Ok(Mode::Add),
        Ok(pb::Mode::Remove) => Ok(Mode::Remove),
        Err(_) => Err(Error::invalid("mode", format!("{mode} is unknown to this gateway"))),
    }
}

pub(super) struct AckBuilder {
    ack: pb::Ack,
    detailed_bytes: usize,
    reasons: Vec<Reason>,
}

impl AckBuilder {
    pub fn new(request_id: u32) -> Self {
        Self {
            ack: pb::Ack { request_id, rejections: Vec::new() },
            detailed_bytes: 0,
            reasons: Vec::new(),
        }
    }

    pub fn reject(&mut self, index: usize, id: String, query: Option<pb::Query>, error: Error) {
        self.reasons.push(error.reason);
        let brief = pb::Rejection {
            index: index as u32,
            reason: error.reason.as_str().into(),
            ..Default::default()
        };
        let detailed = [
            pb::Rejection { id, query, message: error.message.clone(), ..brief.clone() },
            pb::Rejection { message: error.message, ..brief.clone() },
        ];
        let fitting =
            detailed.into_iter().find(|r| self.detailed_bytes + r.encoded_len() <= DETAILED_BYTES);
        self.detailed_bytes += fitting.as_ref().map_or(0, Message::encoded_len);
        self.ack.rejections.push(fitting.unwrap_or(brief));
    }

    pub fn finish(self, metrics: &Metrics) -> pb::Ack {
        self.reasons.into_iter().for_each(|reason| metrics.count_refusal(reason));
        self.ack
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ack_that_rejects_everything_fits_a_message() {
        let mut builder = AckBuilder::new(1);
        for index in 0..MAX_ITEMS {
            builder.reject(
                index,
                "i".repeat(100),
                None,
                Error::new(Reason::GatewayForbidden, "no"),
            );
        }
        let ack = builder.finish(&Metrics::default());
        assert!(ack.encoded_len() < (4 << 20) - (128 << 10));
        assert_eq!((ack.rejections.len(), &*ack.rejections[0].message), (MAX_ITEMS, "no"));
    }
}
