//! `--metrics ADDR`.

use std::net::{SocketAddr, ToSocketAddrs};

use metrics_exporter_prometheus::PrometheusBuilder;

use crate::exit::Failure;

/// In seconds. Without buckets the exporter makes summaries, which cannot be added across replicas.
const BUCKETS: [f64; 12] = [
    0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.5, 2.5, 10.0,
];

#[derive(clap::Args)]
pub struct Exporter {
    /// Serve Prometheus metrics over HTTP at this address, such as 127.0.0.1:9464
    #[arg(long, value_name = "ADDR", value_parser = address)]
    metrics: Option<SocketAddr>,
}

impl Exporter {
    pub fn start(&self) -> Result<(), Failure> {
        let Some(address) = self.metrics else {
            return Ok(());
        };
        let builder = PrometheusBuilder::new().with_http_listener(address);
        (builder
            .set_buckets(&BUCKETS)
            .and_then(PrometheusBuilder::install))
        .map_err(|error| Failure::usage(format!("cannot serve metrics at {address}: {error}")))
    }
}

fn address(text: &str) -> Result<SocketAddr, String> {
    let mut found = text
        .to_socket_addrs()
        .map_err(|error| format!("{error}; expected HOST:PORT"))?;
    found.next().ok_or_else(|| "the host has no address".into())
}
