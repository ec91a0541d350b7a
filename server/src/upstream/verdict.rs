//! Tells a review's verdict from the failure of an authenticator or authorizer.
//!
//! The apiserver answers 201 either way, and reports a bad token in the same field as a webhook that
//! is down, so only the text tells them apart. An unknown text is no verdict: that serves no data
//! either, and ends no stream.

use k8s_openapi::api::{
    authentication::v1::{TokenReviewStatus, UserInfo},
    authorization::v1::SubjectAccessReviewStatus,
};

/// The whole error when no authenticator failed, and none knew the token.
const UNKNOWN_TOKEN: &str = "invalid bearer token";

/// What authenticators say, in lower case, of a token that they checked and found bad.
const BAD_TOKEN: [&str; 21] = [
    // Service accounts.
    "service account token",
    "is invalid for the target audiences",
    "has been invalidated",
    "has been deleted",
    "has been marked invalid",
    "does not match",
    "serviceaccounts \"",
    "go-jose",
    "invalid signature",
    "token issuer",
    // OIDC.
    "claim",
    "failed to verify id token signature",
    "oidc: expected audience",
    "oidc: malformed jwt",
    "oidc: id token",
    "oidc: current time",
    "oidc: email not verified",
    // OIDC and webhooks.
    "token is expired",
    "token expired",
    "invalid token",
    // A webhook that denies with HTTP 403, as aws-iam-authenticator does.
    ", unknown]",
];

/// A request for an OIDC issuer's keys or claims failed.
const FAILED_ISSUER: [&str; 2] = ["get \"http", "fetching keys"];

/// A request to the webhook failed. It is the last authenticator, so the rest of the error is its
/// URL or its response, which may hold any words.
const FAILED_WEBHOOK: [&str; 2] = ["post \"http", "an error on the server"];

/// `Ok(None)` is a bad token. `audiences` are those that the review asked for.
pub(super) fn of_token(
    status: TokenReviewStatus,
    audiences: Option<&[String]>,
) -> Result<Option<UserInfo>, String> {
    if status.authenticated == Some(true) {
        let actual = status.audiences.unwrap_or_default();
        let is_for_us = audiences.is_none_or(|ours| ours.iter().any(|a| actual.contains(a)));
        return Ok(is_for_us.then(|| status.user.unwrap_or_default()));
    }
    let error = status.error.unwrap_or_default();
    let lower = error.to_lowercase();
    let end = FAILED_WEBHOOK.iter().filter_map(|start| lower.find(start)).min();
    let lower = &lower[..end.unwrap_or(lower.len())];
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| lower.contains(phrase));
    let is_bad =
        ["", UNKNOWN_TOKEN].contains(&&*error) || says(&BAD_TOKEN) && !says(&FAILED_ISSUER);
    if is_bad { Ok(None) } else { Err(error) }
}

/// `Ok(None)` is a denial.
pub(super) fn of_access(status: SubjectAccessReviewStatus) -> Result<Option<()>, String> {
    // A binding to a missing role, or a selector that was ignored, is as true at the next review.
    let is_permanent = |error: &str| {
        error.is_empty()
            || error.contains("role.rbac.authorization.k8s.io") && error.ends_with("not found")
            || error.ends_with("ignored due to parse error")
    };
    let errors = status.evaluation_error.unwrap_or_default();
    match status.allowed {
        true => Ok(Some(())),
        false if errors.trim_matches(['[', ']']).split([',', ';']).all(is_permanent) => Ok(None),
        false => Err(errors),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_token_is_a_verdict_and_a_failed_authenticator_is_not() {
        let is_verdict = |error: &str| {
            let error = Some(format!("[invalid bearer token, {error}]"));
            of_token(TokenReviewStatus { error, ..Default::default() }, None).is_ok()
        };
        for bad in [
            "service account token has expired",
            "service account UID (1) does not match claim (2)",
            r#"serviceaccounts "a" not found"#,
            r#"token audiences ["a"] is invalid for the target audiences ["b"], Post "https://a": EOF"#,
            "unknown",
            "oidc: verify token: oidc: token is expired (Token Expiry: 1970-01-01)",
        ] {
            assert!(is_verdict(bad), "{bad}");
        }
        for failed in [
            r#"Post "https://hook": x509: certificate has expired or is not yet valid"#,
            "the server is currently unable to handle the request",
            r#"an error on the server ("cannot load claims") has prevented the request"#,
            "oidc: authenticator not initialized",
            r#"oidc: could not expand distributed claims: Get "https://issuer": EOF"#,
        ] {
            assert!(!is_verdict(failed), "{failed}");
        }
    }

    #[test]
    fn only_an_error_that_may_pass_keeps_a_denial_from_counting() {
        let is_verdict = |error: &str| {
            let evaluation_error = Some(error.into());
            of_access(SubjectAccessReviewStatus { evaluation_error, ..Default::default() }).is_ok()
        };
        let missing = r#"clusterrole.rbac.authorization.k8s.io "a" not found"#;
        assert!(is_verdict("") && is_verdict(missing));
        assert!(is_verdict(&format!("[{missing}, {missing}]")));
        assert!(is_verdict("spec.resourceAttributes.labelSelector ignored due to parse error"));
        assert!(!is_verdict(&format!(r#"[{missing}, Post "https://hook": EOF]"#)));
    }
}
