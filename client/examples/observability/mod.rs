//! What the examples show an operator: logs, and a readiness probe.

use std::{env, io};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    time::{Duration, timeout},
};
use watchgate_client::Client;

/// Logs to standard error and, if `PROBE_ADDRESS` is set, serves the client's health there by HTTP.
pub async fn start(gateway: &Client) -> io::Result<()> {
    tracing_subscriber::fmt().with_writer(io::stderr).init();
    if let Ok(address) = env::var("PROBE_ADDRESS") {
        let (listener, gateway) = (TcpListener::bind(address).await?, gateway.clone());
        tokio::spawn(async move {
            while let Ok((connection, _)) = listener.accept().await {
                timeout(Duration::from_secs(1), answer(connection, &gateway)).await.ok();
            }
        });
    }
    Ok(())
}

async fn answer(mut connection: TcpStream, gateway: &Client) -> io::Result<()> {
    let _request = connection.read(&mut [0; 4096]).await?;
    let response = match gateway.health() {
        Ok(()) => "HTTP/1.0 200 OK\r\n\r\nok".to_owned(),
        Err(error) => format!("HTTP/1.0 503 Service Unavailable\r\n\r\n{error}"),
    };
    connection.write_all(response.as_bytes()).await
}
