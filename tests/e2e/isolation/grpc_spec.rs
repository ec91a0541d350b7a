//! What gRPC's specification asks of a server, beyond what a default client uses.

use bytes::Bytes;
use prost::Message;
use tonic::Code;

use super::{http2::*, *};
use crate::{authorization::AUTH, streams::*};

const GZIP: &[(&str, &str)] = &[("grpc-encoding", "gzip")];

fn get_default() -> Vec<u8> {
    let query = Some(named("default", &resource("ns")));
    pb::GetRequest { query, ..Default::default() }.encode_to_vec()
}

#[tokio::test]
async fn gzip_is_accepted_up_to_the_limit_and_other_encodings_are_unimplemented() {
    let gateway = capped(&[]).await;
    let (connection, get) = (Connection::to(&gateway).await, get_default());
    for (method, body) in [
        (GET, gzipped(&get)),
        (GET, framed(&get)),
        (GET_STATUS, gzipped(b"")),
        (HEALTH, gzipped(b"")),
    ] {
        let reply = connection.call(method, GZIP, body).await;
        assert_eq!(
            (reply.status().code(), reply.header("grpc-accept-encoding")),
            (Code::Ok, "gzip")
        );
        assert!(reply.body.len() > 5 && reply.body[0] == 0, "{method}");
    }

    // A gzip stream may have many members. These come to far more than the memory cap.
    let member = gzipped(&vec![0; MIB / 2]).slice(5..);
    let members = member.repeat(2048.min(4 * MIB / member.len()));
    let bomb = [prefix(true, members.len()), members].concat();
    connection.call(TRACK, GZIP, bomb.into()).await.assert_over("--max-request-bytes");

    let other = connection.call(GET, &[("grpc-encoding", "snappy")], framed(&get)).await;
    assert_eq!(
        (other.status().code(), other.header("grpc-accept-encoding")),
        (Code::Unimplemented, "gzip")
    );
    let undeclared = connection.call(GET, &[], gzipped(&get)).await;
    let corrupt = connection.call(GET, GZIP, [prefix(true, 3), vec![1; 3]].concat().into()).await;
    assert_eq!([undeclared, corrupt].map(|reply| reply.status().code()), [Code::Internal; 2]);
    released(&gateway).await;
}

#[tokio::test]
async fn requests_that_are_not_grpc_get_an_http_error_and_errors_have_plain_trailers() {
    let gateway = Gateway::start(&[]).await;
    let connection = Connection::to(&gateway).await;
    for (header, http_status, code) in [
        (("content-type", "application/grpc+proto"), 200, Code::Ok),
        (("content-type", "application/json"), 415, Code::Internal),
        (("content-type", "application/grpc-web"), 415, Code::Internal),
        ((":method", "PUT"), 405, Code::Internal),
        (("grpc-timeout", "soon"), 400, Code::Internal),
        (("grpc-timeout", "99999999H"), 200, Code::Ok),
    ] {
        let reply = connection.call(GET, &[header], framed(&get_default())).await;
        assert_eq!((reply.http_status, reply.status().code()), (http_status, code), "{header:?}");
    }
    let unknown = connection.call("watchgate.v1.WatchService/Nothing", &[], framed(b"")).await;
    assert_eq!(unknown.status().code(), Code::Unimplemented);
    let unserved = watching(resource("unserved")).encode_to_vec();
    for (request, expected) in [(&b""[..], "INVALID_QUERY"), (&unserved, "UNKNOWN_KIND")] {
        let reply = connection.call(WATCH, &[], framed(request)).await;
        let trailers = ["watchgate-reason", "watchgate-retry-delay-ms"].map(|t| reply.header(t));
        assert_eq!(trailers, [expected, ""]);
    }
}

#[tokio::test]
async fn grpc_timeout_ends_a_call_at_any_stage() {
    let gateway = Gateway::start(&[]).await;
    let (connection, timeout) = (Connection::to(&gateway).await, [("grpc-timeout", "300m")]);
    let watch = framed(&watching(named("a", &resource("ns"))).encode_to_vec());
    for (method, body, is_whole) in [
        (WATCH, watch, true),
        (GET, Bytes::from(prefix(false, 10)), false),
        (TRACK, Bytes::new(), false),
        ("grpc.health.v1.Health/Watch", framed(b""), true),
    ] {
        let (sender, response) = connection.start(method, &timeout, body);
        let _sender = (!is_whole).then_some(sender);
        let reply = read(response.await).await.unwrap();
        assert_eq!(reply.status().code(), Code::DeadlineExceeded, "{method}");
    }
    released(&gateway).await;
}

#[tokio::test]
async fn a_token_of_many_kilobytes_is_accepted() {
    let (gateway, api) = (Gateway::start(&[AUTH, "--audience=gate"]).await, api());
    let (account, _) = api.new_account().await;
    let token = api.token(&account, &["gate", &"a".repeat(30_000)]).await;
    assert!(token.len() > 40_000);
    let refusal = Caller::of(&gateway, &token).watch_error(resource("ns")).await.unwrap();
    assert_eq!(reason(&refusal), "PermissionDenied FORBIDDEN");
    assert!(refusal.message().contains(&account));
}
