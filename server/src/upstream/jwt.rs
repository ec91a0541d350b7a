//! Reads a JWT's claims without verifying them, so they must never be a reason to accept it.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use jiff::Timestamp;
use serde_json::Value;

pub(super) fn expiry(token: &str) -> Option<Timestamp> {
    Timestamp::from_second(claim(token, "exp")?.as_f64()? as i64).ok()
}

pub(super) fn has_audience(token: &str, audiences: &[String]) -> bool {
    let is_listed = |claimed: &Value| audiences.iter().any(|audience| claimed == audience);
    match claim(token, "aud") {
        Some(Value::Array(claimed)) => claimed.iter().any(is_listed),
        claimed => claimed.as_ref().is_some_and(is_listed),
    }
}

fn claim(token: &str, name: &str) -> Option<Value> {
    let payload = URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?;
    serde_json::from_slice::<Value>(&payload).ok()?.get_mut(name).map(Value::take)
}
