//! An HTTP proxy to the hosts that the user allows, and to no others.

use std::io;

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::{Method, Request, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

use crate::Notice;
use crate::server::{Door, Refusal, Response, whole};

/// An entry with no port allows the web's two.
fn allows(entry: &str, host: &str, port: u16) -> bool {
    let (pattern, port_matches) = match entry.rsplit_once(':') {
        Some((pattern, listed)) => (pattern, listed.parse() == Ok(port)),
        None => (entry, matches!(port, 80 | 443)),
    };
    let pattern = pattern.to_ascii_lowercase();
    let below = pattern.strip_prefix('*').is_some_and(|domain| domain.starts_with('.') && host.ends_with(domain));
    port_matches && (below || host == pattern)
}

pub(crate) async fn relay(door: &Door, mut request: Request<Incoming>) -> Result<Response, Refusal> {
    let host = request.uri().host().unwrap_or_default().to_ascii_lowercase();
    let port = request.uri().port_u16().unwrap_or(80);
    if !door.policy.hosts.iter().any(|entry| allows(entry, &host, port)) {
        let entry = if matches!(port, 80 | 443) { host } else { format!("{host}:{port}") };
        door.policy.ledger.notice(Notice::HostRefused(entry.clone()));
        return Err(Refusal(StatusCode::FORBIDDEN, format!("{entry} is not on the list of allowed hosts")));
    }
    let unreachable = |error: &dyn std::error::Error| Refusal(StatusCode::BAD_GATEWAY, format!("{host}: {error}"));
    let mut outside = TcpStream::connect((&*host, port)).await.map_err(|error| unreachable(&error))?;
    let closed = door.closed.clone();
    if request.method() == Method::CONNECT {
        tokio::spawn(closed.run_until_cancelled_owned(async move {
            let mut inside = TokioIo::new(hyper::upgrade::on(&mut request).await.ok()?);
            tokio::io::copy_bidirectional(&mut inside, &mut outside).await.ok()
        }));
        return Ok(whole(StatusCode::OK, String::new()));
    }
    let handshake = hyper::client::conn::http1::handshake(TokioIo::new(outside));
    let (mut sender, connection) = handshake.await.map_err(|error| unreachable(&error))?;
    tokio::spawn(closed.run_until_cancelled_owned(connection));
    *request.uri_mut() = request.uri().path_and_query().cloned().map(Into::into).unwrap_or_default();
    let response = sender.send_request(request).await.map_err(|error| unreachable(&error))?;
    Ok(response.map(|body| body.map_err(io::Error::other).boxed_unsync()))
}

#[cfg(test)]
mod tests {
    use super::allows;

    #[test]
    fn an_entry_allows_only_what_it_names() {
        assert!(allows("Example.com", "example.com", 443) && allows("example.com:8080", "example.com", 8080));
        assert!(allows("*.example.com", "a.b.example.com", 80));
        assert!(!allows("example.com", "example.com", 22) && !allows("example.com:8080", "example.com", 443));
        assert!(!allows("example.com", "a.example.com", 443) && !allows("*.example.com", "notexample.com", 443));
        assert!(!allows("*", "example.com", 443));
    }
}
